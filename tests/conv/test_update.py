"""causal_conv1d_update against fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gdn_ops
from tests.conv.oracle import ONE_ROUNDING, convolve
from tests.harness.compare import assert_same_bits, assert_within

C, SLOTS = 24, 5


def draw(target, indices, tokens=1, channels=C, width=4, columns=3, dtype=torch.float32):
    shapes = {
        "x": (len(indices), tokens, channels),
        "pool": (SLOTS, channels, columns),
        "weight": (channels, width),
        "bias": (channels,),
    }
    inputs = {name: torch.randn(shape).to(target.device, dtype) for name, shape in shapes.items()}
    return inputs | {"indices": torch.tensor(indices, dtype=torch.int64, device=target.device)}


def assert_matches_fp64(target, inputs, activation="silu"):
    """The output, the slots that step, and the bits of the others."""
    x, pool, indices = inputs["x"], inputs["pool"], inputs["indices"]
    live = (indices >= 0) & (indices < len(pool))
    tokens = x.reshape(len(indices), -1, x.shape[-1])
    states = pool[indices.clamp(0, len(pool) - 1)]
    want, final = convolve(tokens, inputs["weight"], inputs["bias"], states, None, activation)
    want_pool = pool.clone()
    want_pool[indices[live]] = final[live, :, -pool.shape[2] :].to(pool.dtype)

    y = gdn_ops.causal_conv1d_update(**inputs, activation=activation, backend=target.backend)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert_within(y.view_as(want)[live], want[live], ONE_ROUNDING[y.dtype])
    assert not y.view_as(want)[~live].any()
    assert_same_bits(pool, want_pool)


@pytest.mark.parametrize("dtype", ONE_ROUNDING, ids=str)
@pytest.mark.parametrize("shape", [(3, C), (3, 1, C), (1, 3, C)], ids=str)
def test_one_token(target, shape, dtype):
    inputs = draw(target, [4, 0, 2], dtype=dtype)
    assert_matches_fp64(target, inputs | {"x": inputs["x"].view(shape)})


@pytest.mark.parametrize("width, columns", [(2, 1), (2, 2), (3, 2), (3, 3), (4, 3), (4, 4)])
def test_widths_and_several_tokens(target, width, columns):
    for indices, tokens in (([3, -1, 1], 1), ([3, -1, 1], 2), ([2], 7)):
        inputs = draw(target, indices, tokens, width=width, columns=columns)
        assert_matches_fp64(target, inputs)


@pytest.mark.parametrize("channels", [1, 13, 1032])
def test_any_number_of_channels(target, channels):
    assert_matches_fp64(target, draw(target, [1, 0], channels=channels, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", ["x", "pool"])
def test_mixed_dtypes_without_bias_or_activation(target, name):
    inputs = draw(target, [1, 0])
    inputs |= {name: inputs[name].bfloat16(), "bias": None, "indices": inputs["indices"].int()}
    assert_matches_fp64(target, inputs, "none")


def test_padding_rows_touch_no_slot(target):
    inputs = draw(target, [0, -1, 3, -1, -2, 1 - 2**32, -SLOTS, -(2**40)])
    inputs["x"][[1, 3, 4, 5, 6, 7]] = float("nan")
    assert_matches_fp64(target, inputs)


POOLS = {
    "one layer of many": ((3, SLOTS, C, 3), lambda buffer: buffer[1]),
    "layers inside slots": ((SLOTS, 3, C, 3), lambda buffer: buffer[:, 1]),
    "padded slots": ((SLOTS, C * 3 + 5), lambda buffer: buffer[:, 5:].unflatten(1, (C, 3))),
    "channels contiguous": ((SLOTS, 3, C), lambda buffer: buffer.mT),
    "slots contiguous": ((3, C, SLOTS), lambda buffer: buffer.permute(2, 1, 0)),
    "padded everywhere": ((SLOTS + 1, C + 3, 7), lambda buffer: buffer[1:, 2:-1, 1::2]),
    "odd offset": ((SLOTS * C * 3 + 9,), lambda buffer: buffer[1:-8].view(SLOTS, C, 3)),
}


@pytest.mark.parametrize("layout", POOLS)
def test_pools_of_any_strides_are_updated_in_place(target, layout):
    shape, view = POOLS[layout]
    buffer = torch.randn(shape, device=target.device)
    want = buffer.clone()
    assert_matches_fp64(target, draw(target, [4, 0]) | {"pool": view(buffer)})
    view(want).copy_(view(buffer))
    assert_same_bits(buffer, want)


def test_strided_inputs(target):
    inputs = draw(target, [4, 0, 1], tokens=2)
    for name in ("x", "indices", "weight", "bias"):
        inputs[name] = torch.stack([-inputs[name], inputs[name]], -1)[..., 1]
    assert_matches_fp64(target, inputs)


@pytest.mark.parametrize(
    "indices, tokens, slots", [([], 1, SLOTS), ([1, 2], 0, SLOTS), ([-1], 1, 0)]
)
def test_nothing_to_do(target, indices, tokens, slots):
    inputs = draw(target, indices, tokens)
    before = inputs["pool"].clone()
    arguments = inputs | {"pool": inputs["pool"][:slots]}
    y = gdn_ops.causal_conv1d_update(**arguments, backend=target.backend)
    assert y.shape == inputs["x"].shape and not y.any()
    assert_same_bits(inputs["pool"], before)


def test_decoding_continues_a_prefill(target):
    x, pool, weight, bias, indices = draw(target, [3, 1], tokens=9).values()
    options = {"output_final_state": True, "backend": target.backend}
    whole, last_state = gdn_ops.causal_conv1d(x, weight, bias, **options)
    pool[indices] = gdn_ops.causal_conv1d(x[:, :2], weight, bias, **options)[1]
    steps = [
        gdn_ops.causal_conv1d_update(token, pool, indices, weight, bias, backend=target.backend)
        for token in x[:, 2:].unbind(1)
    ]
    torch.testing.assert_close(torch.stack(steps, 1), whole[:, 2:])
    assert_same_bits(pool[indices], last_state)


@given(
    indices=st.lists(st.integers(-3, SLOTS - 1), min_size=1, max_size=6, unique=True),
    tokens=st.integers(1, 5),
    order=st.permutations([0, 1, 2]),
)
def test_random_batches_and_strides(target, indices, tokens, order):
    inputs = draw(target, indices, tokens)
    for name in ("x", "pool"):
        shuffled = inputs[name].permute(order).contiguous()
        inputs[name] = shuffled.movedim((0, 1, 2), order)
    assert_matches_fp64(target, inputs)
