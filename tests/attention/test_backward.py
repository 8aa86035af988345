"""gqa_attention's gradients against fp64. Wherever no sequence has a token, inputs hold NaN."""

import contextlib
import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gdn_ops
from gdn_ops._runtime import replay
from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.attention.arguments import Attention, AttentionBackward
from gdn_ops.attention.backward import gradients_triton
from gdn_ops.attention.ops import attention_backward_op
from gdn_ops.attention.sm90.backward import launch
from tests.attention.support import LAYOUTS, gradients_of, in_fp64, make_attention
from tests.harness.compare import assert_same_bits, assert_within, relative_error
from tests.harness.cuda import capture, no_host_sync
from tests.harness.emulator import emulate
from tests.harness.interpreter import interpreted
from tests.harness.targets import (
    CUTE,
    INTERPRETER,
    REFERENCE,
    SLOWLY_EMULATED,
    SLOWLY_INTERPRETED,
    TRITON,
    card_of,
    on,
)

on_kernels = on(SLOWLY_INTERPRETED, TRITON, SLOWLY_EMULATED, CUTE)
on_hopper = on(SLOWLY_EMULATED, CUTE)
for_both_sizes = pytest.mark.parametrize("dim", [128, 256])
# The Hopper kernel's three kinds.
for_each_kind = pytest.mark.parametrize(
    ("dim", "deterministic"), [(128, False), (128, True), (256, False)]
)
LIMITS = {torch.bfloat16: 6e-3, torch.float16: 8e-4}


@pytest.fixture(autouse=True)
def short_sequences_add_to_dq(monkeypatch):
    """Recordings know nothing of what a test patches."""
    monkeypatch.setattr(launch, "FEWEST_KEYS_TO_ADD", 0)
    replay.forget()
    yield
    replay.forget()


def make(target, layout, queries, keys=None, **options):
    """On a GPU most tests share their heads, and so their kernels. The CPU has time for fewer."""
    defaults = {"heads": (12, 2) if target.device == "cuda" else (2, 1), "gated": True}
    return make_attention(target.device, layout, queries, keys or queries, **defaults | options)


def backward(arguments, d_output, backend, deterministic=False):
    """By name. On the CPU the forward is the reference's, which takes the least time."""
    forward = "auto" if d_output.is_cuda else "reference"
    output, lse = gdn_ops.gqa_attention(**arguments, backend=forward)
    call = Attention(**arguments, backend=backend)
    gradients = attention_backward_op(AttentionBackward(d_output, output, lse, deterministic, call))
    named = zip(("q", "k", "v", "gate"), gradients, strict=True)
    return {name: x for name, x in named if name in arguments}


def draw_d_output(arguments):
    return torch.randn_like(arguments["q"]).masked_fill(arguments["q"].isnan(), math.nan)


def assert_gradients(got, arguments, d_output):
    """Head by head, and in pieces of 64 tokens, so that a fault at one edge cannot hide."""
    for name, want in gradients_of(in_fp64, arguments, d_output, torch.float64).items():
        limit = LIMITS[d_output.dtype]
        assert_within(got[name], want, limit, per=2, name=name)
        pieces = (x.flatten(0, 1).split(64) for x in (got[name], want))
        for piece, wanted in zip(*pieces, strict=True):
            error = (piece - wanted).square().mean().sqrt()
            assert error <= 2 * limit * max(x.square().mean().sqrt() for x in (wanted, want)), name


def checked(target, arguments, deterministic=False):
    d_output = draw_d_output(arguments)
    got = backward(arguments, d_output, target.backend, deterministic)
    assert_gradients(got, arguments, d_output)
    return got


@on(REFERENCE, INTERPRETER, TRITON, CUTE)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_through_autograd(target, layout, causal):
    """The first sequence has more queries than keys, so with a mask some see none."""
    arguments = make(target, layout, (65, 0, 22, 1), (63, 5, 0, 129), dim=256, causal=causal)
    arguments["gate"][..., :3] = torch.tensor([-200.0, -12.0, 200.0])
    d_output = draw_d_output(arguments)
    function = functools.partial(gdn_ops.gqa_attention, backend=target.backend)
    assert_gradients(gradients_of(function, arguments, d_output), arguments, d_output)


@on_hopper
@for_each_kind
@pytest.mark.parametrize(
    ("layout", "causal"), [("packed", True), ("packed", False), ("left-padded", True)]
)
def test_lengths_around_the_edges_of_tiles(target, layout, causal, dim, deterministic):
    lengths = (129, 0, 64, 1, 63), (128, 5, 65, 0, 193)
    checked(target, make(target, layout, *lengths, dim=dim, causal=causal), deterministic)


@on(SLOWLY_INTERPRETED, TRITON)
@pytest.mark.parametrize(("heads", "dim"), [((5, 1), 80), ((2, 2), 16)], ids=str)
def test_other_head_sizes_in_fp16_with_a_scale(target, heads, dim):
    options = {"heads": heads, "dim": dim, "dtype": torch.float16, "gated": False}
    checked(target, make(target, "dense", (150, 150), (170, 170), **options) | {"scale": 0.2})


@on_hopper
@for_each_kind
def test_an_odd_group_in_fp16_with_a_scale(target, dim, deterministic):
    options = {"heads": (3, 1), "dim": dim, "dtype": torch.float16}
    arguments = make(target, "packed", (140, 30), **options) | {"scale": 0.05}
    checked(target, arguments, deterministic)


def in_torch_math(q, k, v, *, causal, cu_seqlens):
    outputs = []
    with sdpa_kernel(SDPBackend.MATH):
        for start, end in itertools.pairwise(cu_seqlens.tolist()):
            inputs = (x[:, start:end].transpose(1, 2) for x in (q, k, v))
            outputs.append(
                F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)
            )
    padding = (0, 0, 0, 0, int(cu_seqlens[0]), q.shape[1] - int(cu_seqlens[-1]))
    return F.pad(torch.cat(outputs, 2).transpose(1, 2), padding), None


@on_kernels
@for_both_sizes
@pytest.mark.parametrize("group", [1, 6, 8])
def test_the_error_is_at_most_twice_that_of_torch_s_math_path(target, group, dim):
    on_gpu = target.device == "cuda"
    lengths, kv_heads = ((1031, 0, 67, 1, 333, 0), 2) if on_gpu else ((77, 0, 13, 1), 1)
    heads = (group * kv_heads, kv_heads)
    arguments = make(target, "packed", lengths, heads=heads, dim=dim, gated=False)
    d_output = draw_d_output(arguments)
    got = backward(arguments, d_output, target.backend)
    theirs = gradients_of(in_torch_math, arguments, d_output)
    for name, want in gradients_of(in_fp64, arguments, d_output, torch.float64).items():
        assert_within(got[name], want, 2 * relative_error(theirs[name], want), name=name)


@on_kernels
@for_both_sizes
def test_a_sample_of_nan_leaves_its_neighbours_alone(target, dim):
    arguments = make(target, "packed", (30, 7, 70), dim=dim)
    d_output = draw_d_output(arguments)
    clean = backward(arguments, d_output, target.backend)
    for x in (d_output, *(arguments[name] for name in clean)):
        x[:, 32:39] = math.nan
    others = [*range(32), *range(39, 112)]
    for name, x in backward(arguments, d_output, target.backend).items():
        assert x[:, 32:39].isnan().all()
        assert_same_bits(x[:, others], clean[name][:, others])  # one block adds to each row of dq


@on_kernels
@for_both_sizes
def test_left_padded_queries_of_nan_and_scores_far_below_zero(target, dim):
    """Beside such scores, the zero of a key outside the sequence would weigh infinitely much."""
    arguments = make(target, "left-padded", (70, 70), (70, 9), dim=dim)
    arguments["q"][..., 0], arguments["k"][..., 0] = 4, -32 * dim**0.5
    arguments["q"][1, :61] = arguments["gate"][1, :61] = math.nan
    d_output = draw_d_output(arguments)
    got = backward(arguments, d_output, target.backend)
    want = gradients_of(in_fp64, arguments, d_output, torch.float64)
    assert got["q"].isfinite().all()
    for name in want:  # dq cancels in the first column, as far as dS is exact
        assert_within(got[name][..., 1:], want[name][..., 1:], 6e-3, name=name)


@on_kernels
def test_strided_offset_and_expanded_input(target):
    arguments = make(target, "left-padded", (30, 30), (90, 41), dim=256, spare=0.0)
    q, k, v, gate = (arguments[name] for name in ("q", "k", "v", "gate"))
    arguments["v"] = v[:, :, :1].expand_as(v)
    arguments["k"] = k.transpose(1, 2).contiguous().transpose(1, 2)
    arguments["q"], arguments["gate"] = torch.stack([q, gate], 3).unbind(3)
    arguments["key_starts"] = torch.stack([arguments["key_starts"]] * 2, 1)[:, 1]
    for d_output in (torch.cat([q[..., :1], gate], 3)[..., 1:], q.new_ones(()).expand_as(q)):
        assert_gradients(backward(arguments, d_output, target.backend), arguments, d_output)


@on(INTERPRETER, TRITON, CUTE)
@pytest.mark.parametrize(("queries", "keys"), [((5,), (0,)), ((0,), (5,))])
def test_nothing_to_attend_to(target, queries, keys):
    arguments = make(target, "dense", queries, keys, dim=256)
    gradients = backward(arguments, draw_d_output(arguments), target.backend)
    assert not any(x.any() for x in gradients.values())


@on_kernels
@for_each_kind
@pytest.mark.parametrize("splits", [1, 5])
def test_splits_of_which_some_have_no_queries(target, splits, dim, deterministic, monkeypatch):
    for launcher in (launch, gradients_triton):
        monkeypatch.setattr(launcher, "choose_splits", lambda *_: splits)
    checked(target, make(target, "packed", (200, 0, 9), (200, 3, 9), dim=dim), deterministic)


@pytest.mark.parametrize(("tokens", "splits"), [(8192, 1), (4096, 1), (2048, 3), (64, 1)])
def test_queries_are_split_only_to_fill_the_card(tokens, splits):
    call = Attention(**make_attention("meta", "dense", (tokens,), (tokens,), (16, 2), 256))
    assert launch.choose_splits(call, 64, True, KNOWN_GPUS[90]) == splits


@pytest.mark.slow
@for_each_kind
@pytest.mark.parametrize("seed", range(12))
def test_no_order_of_warps_and_copies_races(seed, dim, deterministic):
    """Every ring goes round, in blocks that ascend and in blocks that descend."""
    arguments = make_attention("cpu", "dense", (170,), (270,), (2, 1), dim)
    d_output = draw_d_output(arguments)
    with interpreted(), emulate(seed), card_of(1):
        got = backward(arguments, d_output, "cute", deterministic)
    assert_gradients(got, arguments, d_output)


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_torch_s_deterministic_mode_is_an_argument_of_the_backward_op():
    """So replays and graphs cannot mistake one mode's kernel for the other's."""
    arguments, calls = make_attention("cpu", dim=128), []
    with mock.patch.object(attention_backward_op, "check", calls.append):
        for mode in (contextlib.nullcontext, deterministic_algorithms):
            with mode():
                gradients_of(gdn_ops.gqa_attention, arguments, draw_d_output(arguments))
    assert [launch.choose_variant(call).adds_dq for call in calls] == [True, False]


@pytest.mark.parametrize(("samples", "adds_dq"), [(1, True), (8, False)])
def test_only_long_sequences_add_to_dq(samples, adds_dq, monkeypatch):
    monkeypatch.undo()
    lengths = (1024 // samples,) * samples
    call = Attention(**make_attention("meta", "packed", lengths, lengths, dim=128))
    assert (
        launch.choose_variant(AttentionBackward(None, None, None, False, call)).adds_dq == adds_dq
    )


@on(TRITON, CUTE)
@for_both_sizes
def test_long_sequences_give_the_same_bits_in_deterministic_mode(target, dim):
    arguments = make(target, "packed", (3001, 700, 1, 2048), dim=dim)
    d_output = draw_d_output(arguments)
    function = functools.partial(gdn_ops.gqa_attention, backend=target.backend)
    assert_gradients(gradients_of(function, arguments, d_output), arguments, d_output)
    with deterministic_algorithms(), no_host_sync():
        first, *others = (gradients_of(function, arguments, d_output) for _ in range(4))
    assert_gradients(first, arguments, d_output)
    assert_same_bits(others, [first] * 3)


@on(TRITON, CUTE)
@for_both_sizes
def test_a_cuda_graph_follows_the_boundaries(target, dim):
    arguments = make(target, "packed", (300, 40, 500), dim=dim, spare=0.0)
    d_output = draw_d_output(arguments)
    graph, got = capture(lambda: backward(arguments, d_output, target.backend))
    arguments["cu_seqlens"].copy_(torch.tensor([5, 5, 700, 777]))
    graph.replay()
    assert_gradients(got, arguments, d_output)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_blocks_and_memory_are_linear_in_the_samples(dim):
    def cost(samples):
        arguments = make_attention("cpu", "packed", (4,) * samples, (4,) * samples, (2, 1), dim)
        q, blocks, recorder = arguments["q"], [], replay.Launch([])
        recorder.triton = lambda kernel, grid, *_, **__: blocks.append(math.prod(grid))
        recorder.cute = lambda kernel, at, sizes, *_: blocks.append(
            sizes.key_slots + sizes.query_slots
        )
        call = AttentionBackward(q, q, q.new_empty(1, 2, q.shape[1]), False, Attention(**arguments))
        with mock.patch.object(launch, "cached_kernel"):
            attention_backward_op.run(call, "triton" if dim == 64 else "cute", recorder)
        return torch.tensor([sum(blocks), sum(x.nbytes for x in recorder.allocations)])

    assert (cost(1000) <= 10 * cost(100)).all()
