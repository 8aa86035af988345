"""gqa_attention against fp64. Wherever no sequence has a token, its inputs hold NaN."""

import functools
import math

import pytest
import torch

import gdn_ops
from tests.attention.support import (
    LAYOUTS,
    assert_attention,
    checked,
    gradients_of,
    in_fp64,
    make_attention,
)
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import (
    CUTE,
    INTERPRETER,
    REFERENCE,
    SLOWLY_EMULATED,
    SLOWLY_INTERPRETED,
    TRITON,
    on,
)

MORE_TARGETS = (SLOWLY_EMULATED, CUTE)
on_all_but_slowly = on(REFERENCE, SLOWLY_INTERPRETED, TRITON, *MORE_TARGETS)

# Most tests share these heads, and so share their kernels.
make = functools.partial(make_attention, heads=(12, 2), dim=256, gated=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_prefill(target, layout):
    checked(target, make(target.device, layout, (43, 0, 22), (170, 5, 0)))


@on_all_but_slowly
@pytest.mark.parametrize("layout", LAYOUTS)
def test_decode(target, layout):
    checked(target, make(target.device, layout, (1, 1, 1), (700, 3, 0)))


def test_split_keys(target):
    checked(target, make(target.device, "cache", (1, 1), (520, 0), heads=(6, 1), dim=96))


@on_all_but_slowly
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "queries",
    # Times 6, they lie around the tiles' 64 and 128 rows.
    [(10, 11, 21, 22, 32, 43, 1, 64, 65, 2), (1, 2, 10, 11, 1, 1, 3, 1, 1, 4)],
    ids=["long", "short"],
)
def test_lengths_around_the_edges_of_tiles(target, queries, causal):
    keys = (63, 64, 65, 79, 80, 81, 160, 1, 129, 128)
    checked(target, make(target.device, "packed", queries, keys, causal=causal))


@on_all_but_slowly
@pytest.mark.parametrize("queries", [1, 4, 129])
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [
        ((2, 2), 64, torch.float16),
        ((16, 1), 96, torch.bfloat16),
        ((4, 1), 128, torch.bfloat16),
        ((8, 1), 256, torch.float16),
    ],
    ids=str,
)
def test_head_sizes_and_groups(target, heads, dim, dtype, queries):
    arguments = make_attention(
        target.device, "cache", (queries,) * 2, (257, 127), heads, dim, dtype
    )
    checked(target, arguments | {"scale": 0.11})


@on(REFERENCE, SLOWLY_INTERPRETED, SLOWLY_EMULATED)
@pytest.mark.parametrize("group", [3, 5, 7, 13])
def test_odd_groups_and_head_sizes(target, group):
    checked(
        target, make(target.device, "packed", (50, 9), (50, 9), heads=(group, 1), dim=16 * group)
    )


@on_all_but_slowly
@pytest.mark.parametrize("page_size", [8, 48, 256, 333])
def test_page_sizes(target, page_size):
    """With the last, each sequence has one page."""
    checked(target, make(target.device, "paged", (2, 2), (300, 49), page_size=page_size))


@on_all_but_slowly
def test_packed_self_attention_keeps_its_neighbours_out(target):
    arguments = make(target.device, "packed", (30, 7, 90), (30, 7, 90))
    output, lse = checked(target, arguments)
    for name in ("q", "k", "v", "gate"):
        arguments[name][:, 32:39] = math.nan
    poisoned, poisoned_lse = gdn_ops.gqa_attention(**arguments, backend=target.backend)
    others = [*range(32), *range(39, 132)]
    assert poisoned[:, 32:39].isnan().all() and poisoned_lse[..., 32:39].isnan().all()
    assert_same_bits(poisoned[:, others], output[:, others])
    assert_same_bits(poisoned_lse[..., others], lse[..., others])


@on_all_but_slowly
@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_that_span_hundreds(target, slope, queries):
    """Each tile's highest score dwarfs the last one's, or is dwarfed by it."""
    arguments = make(target.device, "dense", (queries,), (600,))
    arguments["q"][..., 0] = 16
    arguments["k"][..., 0] = slope * torch.linspace(-300, 300, 600)[:, None]
    arguments["gate"][..., :2] = torch.tensor([-math.inf, math.inf])
    checked(target, arguments)


@on_all_but_slowly
def test_strided_offset_and_expanded_input(target):
    arguments = make(target.device, "left-padded", (30, 30), (90, 41))
    want = checked(target, arguments)
    q, k, v, gate = (arguments[name] for name in ("q", "k", "v", "gate"))
    views = {"k": k.transpose(1, 2).contiguous().transpose(1, 2)}
    views["q"], views["gate"] = torch.stack([q, gate], 3).unbind(3)
    views["v"] = torch.cat([v[..., :1], v], 3)[..., 1:]
    views["key_starts"] = torch.stack([arguments["key_starts"]] * 2, 1)[:, 1]
    views["key_lengths"] = arguments["key_lengths"][:1].expand(2)
    assert_same_bits(gdn_ops.gqa_attention(**arguments | views, backend=target.backend), want)
    checked(target, arguments | {"k": k[:1].expand_as(k), "v": v[:, :, :1].expand_as(v)})


@on(INTERPRETER, SLOWLY_EMULATED)
@pytest.mark.usefixtures("past_assertions")
def test_indices_out_of_range_are_clamped(target):
    arguments = make(target.device, "packed-paged", (40, 30), (20, 9), spare=0.5)
    pages, tokens = arguments["k"].shape[0], arguments["q"].shape[1]

    def indices(edges, lengths, table):
        values = {"cu_seqlens": edges, "key_lengths": lengths, "page_table": table}
        return {name: torch.tensor(x, device=target.device) for name, x in values.items()}

    wild = indices([-5, 40, 2**40], [2**33, -7], [[-3, 2**32 + 1], [1, 1]])
    tame = indices([0, 40, tokens], [32, 0], [[0, pages - 1], [1, 1]])
    results = gdn_ops.gqa_attention(**arguments | wild, backend=target.backend)
    assert_attention(results, arguments | tame)


@pytest.mark.parametrize(
    ("layout", "queries", "keys"),
    [("dense", (0,), (5,)), ("dense", (5,), (0,)), ("packed", (), ())],
)
def test_nothing_to_attend_to(target, layout, queries, keys):
    arguments = make(target.device, layout, queries or (0,), keys or (0,))
    if not queries:
        arguments["cu_seqlens"] = arguments["cu_seqlens"][:1]
    output, lse = checked(target, arguments)
    assert not output.any() and lse.isneginf().all()


def test_the_reference_is_exact_in_fp32_and_the_log_sum_exp_takes_no_gradient():
    arguments = make("cpu", "paged", (9, 9), (40, 20), dtype=torch.float32, dim=32)
    arguments["page_table"][1, 0] = arguments["page_table"][0, 0]
    d_output = torch.randn_like(arguments["q"])
    got = gradients_of(gdn_ops.gqa_attention, arguments, d_output)
    for name, want in gradients_of(in_fp64, arguments, d_output, torch.float64).items():
        assert_within(got[name], want, 2e-6, name=name)
    arguments["q"].requires_grad_()
    assert not gdn_ops.gqa_attention(**arguments)[1].requires_grad
