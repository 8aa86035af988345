"""causal_conv1d and its gradients against fp64."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gdn_ops
from tests.conv.oracle import ONE_ROUNDING, convolve
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import INTERPRETER, REFERENCE, on

C = 24
NAN = float("nan")


def draw(
    target, batch, length, sequences=None, channels=C, width=4, columns=3, dtype=torch.float32
):
    shapes = {
        "x": (batch, length, channels),
        "weight": (channels, width),
        "bias": (channels,),
        "initial_state": (batch if sequences is None else sequences, channels, columns),
    }
    return {name: torch.randn(shape).to(target.device, dtype) for name, shape in shapes.items()}


def run(target, inputs, edges=None, **options):
    cu_seqlens = None if edges is None else torch.tensor(edges, device=target.device).int()
    options = {"cu_seqlens": cu_seqlens, "output_final_state": True} | options
    return gdn_ops.causal_conv1d(**inputs, **options, backend=target.backend)


def leaves_of(inputs, dtype=None):
    return {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}


def gradients_of(results, leaves, incoming):
    gradients = torch.autograd.grad(results, list(leaves.values()), incoming)
    return dict(zip(leaves, gradients, strict=True))


def assert_matches_fp64(target, inputs, edges=None, activation="silu", **options):
    """Both results and every gradient."""
    leaves, exact_leaves = leaves_of(inputs), leaves_of(inputs, torch.float64)
    y, final = run(target, leaves, edges, activation=activation, **options)
    exact_y, exact_final = convolve(**exact_leaves, edges=edges, activation=activation)
    exact_final = exact_final[..., -final.shape[2] :]
    assert (y.dtype, final.dtype) == (inputs["x"].dtype, inputs.get("initial_state", y).dtype)
    assert_within(y, exact_y, ONE_ROUNDING[y.dtype], name="y")
    assert_same_bits(final, exact_final.to(final.dtype))
    incoming = [torch.randn_like(y), torch.randn_like(final)]
    exact = gradients_of([exact_y, exact_final], exact_leaves, incoming)
    for name, gradient in gradients_of([y, final], leaves, incoming).items():
        assert_within(gradient, exact[name], ONE_ROUNDING[gradient.dtype], name=f"d {name}")
    return final


@pytest.mark.parametrize("dtype", ONE_ROUNDING, ids=str)
def test_dense(target, dtype):
    assert_matches_fp64(target, draw(target, 2, 37, dtype=dtype))


@pytest.mark.parametrize("width", [2, 3])
def test_narrow_filters_across_chunks(target, width):
    assert_matches_fp64(target, draw(target, 1, 130, width=width, columns=width - 1))


@pytest.mark.parametrize("widths", [(16, 136, 8), (128, 256), (3, 5, 16)], ids=str)
@pytest.mark.parametrize("edges", [None, (1, 3, 9)], ids=["dense", "packed"])
def test_a_gradient_in_parts_gives_the_bits_of_a_whole_one(target, widths, edges):
    inputs = draw(target, 1 if edges else 2, 10, 2, sum(widths)) | {"backend": target.backend}
    inputs["cu_seqlens"] = edges and torch.tensor(edges, device=target.device)
    backward, dy = torch.ops.gdn._causal_conv1d_gradients, torch.randn_like(inputs["x"])
    first, *later = dy.split(widths, -1)  # the first keeps the strides of the whole
    parts = [first, *(x.contiguous() for x in later), None][:3]
    assert_same_bits(backward(*parts, None, **inputs), backward(dy, None, None, None, **inputs))


def test_packed_with_ends_on_every_side_of_a_chunk_edge(target):
    edges = [0, *itertools.accumulate([127, 1, 128, 0, 129, 2, 131, 133, 3, 4, 5])]
    assert_matches_fp64(target, draw(target, 1, edges[-1], len(edges) - 1), edges)


@pytest.mark.parametrize(
    "width, columns, state_width, activation",
    [
        (2, 1, None, "silu"),
        (2, 2, 1, "none"),
        (3, 2, 3, "silu"),
        (3, 3, None, "none"),
        (4, 4, None, "silu"),
        (4, 3, 4, "silu"),
        (4, 4, 3, "none"),
    ],
)
def test_widths_of_filter_and_states(target, width, columns, state_width, activation):
    edges = [0, 0, 1, 3, 6, 12]
    inputs = draw(target, 1, 12, 5, width=width, columns=columns)
    final = assert_matches_fp64(target, inputs, edges, activation, state_width=state_width)
    assert final.shape == (5, C, state_width or columns)


@pytest.mark.parametrize("channels", [1, 13, 1032])
def test_any_number_of_channels(target, channels):
    assert_matches_fp64(target, draw(target, 2, 9, channels=channels, dtype=torch.bfloat16))


def test_defaults(target):
    inputs = draw(target, 2, 9)
    del inputs["bias"], inputs["initial_state"]
    assert assert_matches_fp64(target, inputs).shape == (2, C, 3)
    leaves, exact_leaves = leaves_of(inputs), leaves_of(inputs, torch.float64)
    y, final = gdn_ops.causal_conv1d(**leaves, backend=target.backend)
    assert final is None
    y.sum().backward()  # its gradient has strides of 0
    convolve(**exact_leaves)[0].sum().backward()
    for name, leaf in leaves.items():
        assert_within(leaf.grad, exact_leaves[name].grad, ONE_ROUNDING[torch.float32], name=name)


def test_parameters_and_state_in_other_dtypes_under_autocast(target):
    inputs = draw(target, 2, 9)
    inputs |= {"x": inputs["x"].bfloat16(), "bias": inputs["bias"].half()}
    with torch.autocast(target.device, torch.bfloat16):
        assert_matches_fp64(target, inputs)


def within_nan(x, before, after):
    """The same values, with NaN on both sides of each row."""
    wide = torch.nn.functional.pad(x, (before, after), value=NAN)
    return wide[..., before : before + x.shape[-1]]


LAYOUTS = {
    "slice of a projection": lambda x: within_nan(x, 8, 16),
    "unaligned slice": lambda x: within_nan(x, 3, 2),
    "every other element": lambda x: torch.stack([x, x * NAN], -1)[..., 0],
    "reversed dimensions": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "swapped outer dimensions": lambda x: (
        x.transpose(0, x.dim() // 2).contiguous().transpose(0, x.dim() // 2)
    ),
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_and_gradients_equal_dense_ones(target, layout):
    def everything(arrange):
        torch.manual_seed(0)
        leaves = leaves_of({name: arrange(x) for name, x in draw(target, 2, 11).items()})
        results = run(target, leaves)
        incoming = [arrange(torch.randn_like(result)) for result in results]
        return results, gradients_of(results, leaves, incoming)

    dense = everything(lambda x: LAYOUTS[layout](x).contiguous())
    torch.testing.assert_close(everything(LAYOUTS[layout]), dense, rtol=1e-5, atol=1e-5)


def test_boundaries_may_be_int64_and_strided(target):
    inputs, edges = draw(target, 1, 9, 2), [0, 4, 9]
    cu_seqlens = torch.tensor([0, -1, 4, -1, 9], device=target.device)[::2]
    assert_same_bits(run(target, inputs, cu_seqlens=cu_seqlens), run(target, inputs, edges))


def running_sum(target, values, edges=None, state=None):
    """One channel, four weights of 1 and no activation."""
    inputs = {"x": torch.tensor(values).view(1, -1, 1), "weight": torch.ones(1, 4)}
    if state is not None:
        inputs["initial_state"] = torch.tensor([[state]])
    leaves = leaves_of({name: x.to(target.device) for name, x in inputs.items()})
    y, final = run(target, leaves, edges, activation="none")
    return leaves["x"], y.flatten(), final.flatten()


def test_input_shorter_than_the_window(target):
    _, y, final = running_sum(target, [10.0], state=[1.0, 2.0, 3.0])
    assert (y.tolist(), final.tolist()) == ([16], [2, 3, 10])


def test_packed_samples_do_not_leak(target):
    x, y, _ = running_sum(target, [1.0, 2.0, 3.0, 10.0, 20.0], [0, 3, 5])
    assert y.tolist() == [1, 3, 6, 10, 30]
    y[3:].sum().backward()
    assert x.grad.flatten().tolist() == [0, 0, 0, 2, 1]


@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_stays_in_its_sequence(target, poisoned):
    edges, clean = [0, 7, 16], 1 - poisoned
    inputs, incoming = draw(target, 1, 16, 2), draw(target, 1, 16, 2)
    kept = slice(*edges[clean : clean + 2])

    def of_clean_sequence():
        leaves = leaves_of(inputs)
        y, final = run(target, leaves, edges)
        got = gradients_of([y, final], leaves, [incoming["x"], incoming["initial_state"]])
        return y[:, kept], final[clean], got["x"][:, kept], got["initial_state"][clean]

    before = of_clean_sequence()
    for tensors in (inputs, incoming):
        tensors["x"][:, slice(*edges[poisoned : poisoned + 2])] = NAN
        tensors["initial_state"][poisoned] = NAN
    assert_same_bits(of_clean_sequence(), before)


def test_rows_that_no_sequence_owns_are_zero(target):
    edges, inputs = [70, 75, 90], draw(target, 1, 200, 2)
    unowned = (torch.arange(200) < 70) | (torch.arange(200) >= 90)
    inputs["x"][:, unowned] = NAN
    assert_matches_fp64(target, inputs, edges)
    leaves = leaves_of(inputs)
    y, _ = run(target, leaves, edges)
    gradients = gradients_of(y, leaves, inputs["x"])
    assert not y[:, unowned].any() and not gradients["x"][:, unowned].any()
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize(
    "batch, length, edges", [(2, 0, None), (1, 0, [0, 0, 0]), (1, 5, [2, 2, 2])]
)
def test_empty_sequences_pass_their_state_and_its_gradient_through(target, batch, length, edges):
    leaves = leaves_of(draw(target, batch, length, 2))
    y, final = run(target, leaves, edges)
    assert_same_bits(final, leaves["initial_state"])
    incoming = [torch.ones_like(y), torch.randn_like(final)]
    gradients = gradients_of([y, final], leaves, incoming)
    assert_same_bits(gradients.pop("initial_state"), incoming[1])
    assert not any(x.any() for x in (y, *gradients.values()))


@pytest.mark.parametrize(
    "batch, sequences, channels, edges", [(0, 0, C, None), (1, 0, C, [0]), (2, 2, 0, None)]
)
def test_no_sequences_or_no_channels(target, batch, sequences, channels, edges):
    leaves = leaves_of(draw(target, batch, 5, sequences, channels))
    y, final = run(target, leaves, edges)
    assert (y.shape, final.shape) == ((batch, 5, channels), (sequences, channels, 3))
    gradients = gradients_of(y, leaves, torch.ones_like(y))
    assert not any(x.any() for x in (y, *gradients.values()))


@on(INTERPRETER)
@pytest.mark.usefixtures("past_assertions")
def test_boundaries_beyond_the_tensor_are_clamped(target):
    inputs = draw(target, 1, 9, 2)
    assert_same_bits(run(target, inputs, [-3, 4, 500]), run(target, inputs, [0, 4, 9]))


def test_silu_and_its_gradient_keep_their_accuracy_in_the_tails(target):
    inputs = draw(target, 1, 1)
    tails = [-3e38, -1e4, -200, -80, -40, -20, -8, -1e-20, 0, 1e-20, 8, 20, 100, 1e4, 1e9, 3e38]
    inputs["x"][0, 0, : len(tails)] = torch.tensor(tails)
    inputs["weight"][:] = torch.tensor([0, 0, 0, 1])
    inputs["bias"].zero_()
    leaves, exact_leaves = leaves_of(inputs), leaves_of(inputs, torch.float64)
    y, exact_y = run(target, leaves)[0], convolve(**exact_leaves)[0]
    y.sum().backward()
    exact_y.sum().backward()
    torch.testing.assert_close(y, exact_y.float(), rtol=2e-5, atol=1e-37)
    torch.testing.assert_close(leaves["x"].grad, exact_leaves["x"].grad.float())


def test_a_sequence_fed_in_pieces_equals_the_whole(target):
    inputs = draw(target, 2, 40)
    whole, pieces, state = run(target, inputs), [], inputs["initial_state"]
    for x in inputs["x"].split([1, 2, 0, 37], 1):
        y, state = run(target, inputs | {"x": x, "initial_state": state})
        pieces.append(y)
    torch.testing.assert_close((torch.cat(pieces, 1), state), whole)


@settings(max_examples=6)
@given(
    lengths=st.lists(st.integers(0, 6) | st.integers(30, 70), min_size=1, max_size=3),
    margins=st.tuples(st.integers(0, 3), st.integers(0, 70)),
    padding=st.sampled_from([0, 5, 8]),
)
def test_random_packings(target, lengths, margins, padding):
    edges = list(itertools.accumulate(lengths, initial=margins[0]))
    inputs = draw(target, 1, edges[-1] + margins[1], len(lengths))
    assert_matches_fp64(target, inputs | {"x": within_nan(inputs["x"], 0, padding)}, edges)


@on(REFERENCE, INTERPRETER)
@settings(max_examples=6)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 12)),
    channels=st.integers(1, 300),
    width=st.integers(2, 4),
    narrower=st.tuples(st.integers(0, 1), st.integers(0, 1)),
)
def test_random_shapes(target, shape, channels, width, narrower):
    inputs = draw(target, *shape, channels=channels, width=width, columns=width - narrower[0])
    assert_matches_fp64(target, inputs, state_width=width - narrower[1])
