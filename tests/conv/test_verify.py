"""causal_conv1d_verify against fp64, which takes each draft's branch as a sequence of its own."""

import itertools
import random

import pytest
import torch

import gdn_ops
from tests.conv.oracle import ONE_ROUNDING, convolve
from tests.delta_rule.prefill_support import as_routing
from tests.harness.compare import assert_same_bits, assert_within

C, SLOTS = 24, 5
BF16 = torch.bfloat16


def draw(device, rows, columns, source=None, width=4, channels=C, dtype=BF16, **lists):
    """The pool has so many columns, or for `(drafts,)` windows apart. `source` is source_pool's."""
    is_apart = isinstance(columns, tuple)
    shapes = {
        "x": (*rows, channels),
        "pool": (SLOTS, *columns, channels, width - 1) if is_apart else (SLOTS, channels, columns),
        "weight": (channels, width),
        "bias": (channels,),
    }
    if source is not None:
        shapes["source_pool"] = (SLOTS + 1, channels, source)
    inputs = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    return inputs | as_routing(device, **lists)


def channels_last(states):
    """vLLM's layout: a part of each page, with the columns outermost."""
    *outer, channels, columns = states.shape
    pages = states.new_zeros(*outer, columns * channels + 32)
    return pages[..., 16:-16].unflatten(-1, (columns, channels)).mT.copy_(states)


def expected(x, pool, indices, weight, bias, activation="silu", **more):
    (B, T, _), window = x.shape, weight.shape[1] - 1
    edges = more["cu_seqlens"].tolist() if "cu_seqlens" in more else range(0, B * T + 1, T)
    y, target = torch.zeros(B * T, x.shape[2]).double(), pool.clone()
    for n, (start, end) in enumerate(itertools.pairwise(edges)):
        for t in range(end - start if indices[n] >= 0 else 0):
            branch, offset = [t], more["offsets"][n] if "offsets" in more else 0
            while branch[0] >= 0:
                parent = more["parents"][n, branch[0]] if "parents" in more else branch[0] - 1
                branch.insert(0, int(parent))
            tokens = x.flatten(0, 1)[start:end][None, branch[1:]]
            source = more.get("sources", indices)[n]
            state = more.get("source_pool", pool)[None, source, :, offset : offset + window]
            state = state if source >= 0 else None
            outputs, (final,) = convolve(tokens, weight, bias, state, None, activation)
            y[start + t] = outputs[0, -1]
            where = (t,) if target.dim() == 4 else (..., slice(t, t + window))
            target[indices[n]][where] = final[:, 1:].to(target.dtype)
    return y.view(x.shape), target


def assert_matches_fp64(target, inputs):
    on_cpu = {k: x.cpu().clone() if torch.is_tensor(x) else x for k, x in inputs.items()}
    want, want_target = expected(**on_cpu)
    y = gdn_ops.causal_conv1d_verify(**inputs, backend=target.backend).cpu()
    assert (y.shape, y.dtype) == (want.shape, inputs["x"].dtype)
    assert_within(y, want, ONE_ROUNDING[y.dtype])
    assert not y[want == 0].any()
    assert_same_bits(inputs["pool"].cpu(), want_target)


@pytest.mark.parametrize("layout", [channels_last, torch.clone])
def test_ragged_chains_in_place(target, layout):
    """With an empty sequence, padding whose offset is garbage, and tokens outside all sequences."""
    lists = {"indices": [3, 3, 0, -1, 4], "offsets": [3, -7, 0, 99, 1]}
    inputs = draw(target.device, (1, 14), 6, cu_seqlens=[1, 5, 5, 6, 8, 11], **lists)
    inputs["x"][0, [0, 6, 7, 11, 12, 13]] = torch.nan
    assert_matches_fp64(target, inputs | {"pool": layout(inputs["pool"])})


@pytest.mark.parametrize("columns", [6, 7, (4,)], ids=str)
def test_chains_from_another_pool(target, columns):
    """Two sequences may read one slot, and the last starts from zeros."""
    lists = {"sources": [5, 77, 5, -1], "indices": [0, -1, 3, 1]}
    assert_matches_fp64(target, draw(target.device, (4, 4), columns, 3, **lists))


@pytest.mark.parametrize("width", [4, 3, 2])
def test_ragged_trees(target, width):
    parents = [[-1, 0, 0, -5, 2, 3, 4], [-1, -1, 1, 9, 9, 9, 9], [9] * 7]
    lists = {"sources": [2, 0, -1], "indices": [3, 0, -1], "offsets": [0, 1, 0]}
    lists |= {"parents": parents, "cu_seqlens": [0, 7, 10, 12]}
    assert_matches_fp64(target, draw(target.device, (1, 13), (7,), width, width, **lists))


@pytest.mark.parametrize(
    "width, drafts, channels, dtype",
    [(2, 1, 13, torch.float32), (3, 2, 1, torch.float16), (4, 17, 8, BF16), (2, 3, 520, BF16)],
    ids=str,
)
def test_widths_drafts_channels_and_dtypes(target, width, drafts, channels, dtype):
    sizes = ((2, drafts), width - 2 + drafts, None, width, channels, dtype)
    assert_matches_fp64(
        target, draw(target.device, *sizes, indices=[1, 0], offsets=[drafts - 1, 0])
    )


def test_strided_arguments_of_mixed_dtypes_without_bias_or_activation(target):
    lists = {"sources": [1, 0], "indices": [2, 1], "parents": [[-1, 0, 0], [-1, 0, 1]]}
    inputs = draw(target.device, (2, 3), (3,), 3, dtype=torch.float32, **lists)
    inputs = {name: torch.stack([x, x], -1)[..., 1] for name, x in inputs.items()}
    inputs |= {"pool": channels_last(inputs["pool"].half()), "parents": inputs["parents"].long()}
    assert_matches_fp64(target, inputs | {"bias": None, "activation": "none"})


def test_accepted_drafts_continue_a_prefill_on_the_first_columns(target):
    """vLLM's use of one pool. Rejected drafts are NaN, and must reach no later output."""
    inputs, chance = draw(target.device, (1, 14), 6, indices=[2]), random.Random(0)
    x, pool, common = inputs.pop("x"), channels_last(inputs.pop("pool").zero_()), inputs
    common |= {"backend": target.backend}
    outputs = [gdn_ops.causal_conv1d_prefill(x[:, :2], pool[..., :3], **common)]
    offsets, done = torch.zeros_like(inputs["indices"]), 2
    while done < 10:
        accepted, drafts = chance.randint(1, 4), x[:, done : done + 4].clone()
        drafts[:, accepted:] = torch.nan
        y = gdn_ops.causal_conv1d_verify(drafts, pool, offsets=offsets, **common)
        outputs.append(y[:, :accepted])
        offsets, done = torch.full_like(offsets, accepted - 1), done + accepted
    want, _ = convolve(x[:, :done], inputs["weight"], inputs["bias"])
    assert_within(torch.cat(outputs, 1), want, ONE_ROUNDING[BF16])


@pytest.mark.parametrize("rows", [(0, 2), (2, 0)], ids=str)
def test_no_tokens(target, rows):
    inputs = draw(target.device, rows, 6, 3, indices=[1, 0], sources=[0, 1])
    inputs |= {name: inputs[name][: rows[0]] for name in ("indices", "sources")}
    before = inputs["pool"].clone()
    assert gdn_ops.causal_conv1d_verify(**inputs, backend=target.backend).shape == (*rows, C)
    assert_same_bits(inputs["pool"], before)


def ints(*values):
    return torch.tensor(values)


@pytest.mark.parametrize(
    "change, message",
    [
        (
            {"source_pool": torch.zeros(5, C, 2)},
            r"source_pool must have shape .* \[slots, 24, 3 or more\]",
        ),
        ({"source_pool": torch.zeros(5, C, 4)}, "offsets must say where the windows begin"),
        ({"sources": None}, "given together, got None for sources"),
        ({"pool": torch.zeros(4, 2, C, 4)}, r"pool must have shape \[P, D, C, W - 1\]"),
        ({"pool": torch.zeros(4, C, 67)}, "pool must have columns for at most 64 drafts"),
        ({"pool": torch.zeros(4, C, 4).unfold(2, 3, 1).transpose(1, 2)}, "overlap itself"),
        ({"pool": torch.zeros(4, C, 4), "parents": ints([-1, 0])}, "parents needs a pool"),
        ({"parents": ints([-1, 0])}, r"parents must have shape \[N, D\] = \[2, 2\]"),
        ({"x": torch.zeros(2, 3, C)}, "x must have at most the 2 drafts"),
        ({"offsets": ints(0)}, r"offsets must have shape \[N\] = \[2\]"),
        ({"offsets": ints(0, 1)}, r"offsets\[1\] must be from 0 to 0, got 1"),
        ({"indices": ints(0, 5)}, r"indices\[1\] must be one of the pool's 5 slots"),
        ({"sources": ints(0, 6)}, r"sources\[1\] must be one of the pool's 6 slots"),
        ({"indices": ints(1, 1)}, r"indices\[0\] and indices\[1\] must differ"),
        ({"parents": ints([-1, 0], [-1, 1])}, r"parents\[1, 1\] must be an earlier draft"),
        ({"x": torch.zeros(1, 4, C), "cu_seqlens": ints(0, 3, 4)}, "sequence 0 at most the 2"),
    ],
)
def test_errors_come_before_any_write(change, message):
    inputs = draw("cpu", (2, 2), (2,), 3, indices=[1, 0], sources=[0, 1]) | change
    before = inputs["pool"].clone()
    with pytest.raises(ValueError, match=message):
        gdn_ops.causal_conv1d_verify(**inputs)
    assert_same_bits(inputs["pool"], before)
