"""What the Hopper backward has of its own: its segments, its sums over heads and its tails.

The portable path's gradient tests run against it too, on a GPU and with --slow.
"""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.replay import UNRECORDED
from gdn_ops.delta_rule.chunked.sm90.backward import launch
from gdn_ops.delta_rule.chunked.sm90.backward.launch import LARGEST_GROUP, MOST_SMS_IN_TURN
from gdn_ops.delta_rule.chunked.sm90.backward.plan_triton import launch_plan, segments_for
from tests.delta_rule.chunk_support import (
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    make_chunk,
)
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.cuda import capture
from tests.harness.emulator import emulate
from tests.harness.interpreter import interpreted
from tests.harness.memory import needs_gpu_memory
from tests.harness.targets import CUTE, EMULATED, INTERPRETER, SLOWLY_EMULATED, TRITON, card_of, on

ONE_HEAD = (1, 1)
TOKENS = ("q", "k", "v", "g", "beta")


def checked(target, arguments, sm_count, limit=1e-2, cotangents=None):
    cotangents = cotangents or draw_cotangents(arguments)
    with card_of(sm_count):
        got = everything(target, arguments, cotangents)
    for name, want in everything_in_fp64(arguments, cotangents).items():
        if got[name] is not None:
            assert_within(got[name], want, limit, head_axis(name), name)
    return got


def with_long_memory(device, edges, heads=ONE_HEAD):
    """Weak writes and no decay: every segment's map reaches both ends of its sequence."""
    arguments = make_chunk(device, (1, edges[-1]), edges, heads, rates=(1e-5,))
    arguments["beta"] /= 8
    return arguments


@on(EMULATED, CUTE)
def test_value_heads_add_up_and_no_neighbour_leaks_in(target):
    arguments = make_chunk(
        target.device, (1, 210), (2, 70, 70, 75, 204), (1, 2), rates=(1e-3, 30.0)
    )
    cotangents = draw_cotangents(arguments)
    want = checked(target, arguments, 1, cotangents=cotangents)
    for x in (*(arguments[name] for name in TOKENS), cotangents[0]):
        x[:, [0, 1, *range(70, 75), *range(204, 210)]] = torch.nan
    with card_of(1):
        got = everything(target, arguments, cotangents)
    others = [*range(70), *range(75, 210)]
    for name in TOKENS:
        assert_same_bits(got[name][:, others], want[name][:, others])
        assert not got[name][:, [0, 1, 204, 209]].any()


@on(SLOWLY_EMULATED, CUTE)
def test_the_largest_group_of_value_heads_is_as_accurate_as_promised(target):
    heads = (1, LARGEST_GROUP)
    checked(target, make_chunk(target.device, (1, 80), None, heads, rates=(0.1,)), 1)


@on(SLOWLY_EMULATED, CUTE)
def test_value_heads_side_by_side_give_the_bits_of_heads_in_turn(target):
    arguments = make_chunk(target.device, (1, 150), (0, 140, 150), (1, 3), rates=(0.01, 0.3))
    cotangents = draw_cotangents(arguments)
    want = checked(target, arguments, 1, cotangents=cotangents)
    assert_same_bits(checked(target, arguments, 3, cotangents=cotangents), want)


@on(SLOWLY_EMULATED, CUTE)
def test_split_chunks_are_found_all_along_a_long_task(target):
    """A warp reads the flags of 32 chunks at a time, from either end."""
    arguments = make_chunk(target.device, (1, 35 * 64), None, ONE_HEAD)
    for chunk in (1, 33):
        run_of_keys = slice(64 * chunk, 64 * chunk + 64)
        arguments["k"][:, run_of_keys] = arguments["k"][:, :1].clone()
        arguments["beta"][:, run_of_keys] = 2.0
    checked(target, arguments, 1, 6e-2)


@pytest.mark.slow
@pytest.mark.parametrize("sm_count", [1, 2], ids=["heads in turn", "side by side"])
@pytest.mark.parametrize("seed", range(12))
def test_no_order_of_warps_and_copies_makes_a_race(seed, sm_count):
    arguments = make_chunk("cpu", (1, 330), (0, 256, 330), (1, 2), fused=True, rates=(1e-3, 1.0))
    with interpreted(), emulate(seed):
        checked(EMULATED.values[0], arguments, sm_count)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("most_in_turn", [0, 4], ids=["by maps", "in turn"])
def test_segments_carry_the_history_both_ways(target, most_in_turn, monkeypatch):
    monkeypatch.setattr(launch, "MOST_SMS_IN_TURN", most_in_turn)
    checked(target, with_long_memory(target.device, (0, 16 * 64 - 20)), 4)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize("stateless", [False, True])
def test_whole_sequences_among_those_with_two_three_and_five_segments(target, stateless, in_turn):
    edges = tuple(itertools.accumulate([0, 70, 13 * 64, 0, 9 * 64 + 1, 23 * 64 - 5]))
    arguments = with_long_memory(target.device, edges, (1, 2)) | {"batch_invariant": in_turn}
    cotangents = draw_cotangents(arguments)
    if stateless:
        arguments |= {"initial_state": None, "output_final_state": False}
        cotangents = (cotangents[0], None)
    checked(target, arguments, 24, cotangents=cotangents)


@on(EMULATED, CUTE)
def test_runs_of_one_key_end_inside_a_segment_at_its_edge_and_with_the_sequence(target):
    arguments = make_chunk(target.device, (1, 500), (0, 500), ONE_HEAD)
    for run_of_keys in (slice(64, 128), slice(192, 256), slice(384, 500)):
        arguments["k"][:, run_of_keys] = arguments["k"][:, :1].clone()
        arguments["beta"][:, run_of_keys] = 2.0
    checked(target, arguments, 2, 6e-2)


@on(SLOWLY_EMULATED, CUTE)
def test_batch_invariant_segments_give_the_bits_of_a_whole_sequence(target):
    arguments = with_long_memory(target.device, (0, 900, 930))
    cotangents, invariant = draw_cotangents(arguments), arguments | {"batch_invariant": True}
    whole = checked(target, arguments, 1, cotangents=cotangents)
    assert_same_bits(checked(target, invariant, 6, cotangents=cotangents), whole)
    assert_same_bits(checked(target, arguments, MOST_SMS_IN_TURN, cotangents=cotangents), whole)
    assert not torch.equal(checked(target, arguments, 6, cotangents=cotangents)["k"], whole["k"])


@on(SLOWLY_EMULATED, CUTE)
def test_fp16_rows_far_from_unit_length(target):
    """Rows of very different lengths have gradients of very different sizes."""
    arguments = make_chunk(
        target.device, (1, 200), None, (1, 2), dtype=torch.half, fused=True, rates=(0.01, 0.3)
    )
    arguments["v"] *= 30
    for name, rows, factor in (("k", 0, 100), ("k", 70, 1e-3), ("q", 10, 1e-3), ("q", 140, 100)):
        arguments[name][:, rows : rows + 10] *= factor
    cotangents = draw_cotangents(arguments)
    got = checked(target, arguments, 1, 4e-3, cotangents)
    want = everything_in_fp64(arguments, cotangents)
    for name in ("q", "k"):
        assert_within(got[name], want[name], 4e-3, 1, name)


@on(SLOWLY_EMULATED)
@pytest.mark.usefixtures("past_assertions")
def test_wrong_edges_stay_inside_the_tensors(target):
    """The emulator refuses any other access."""
    arguments = make_chunk(target.device, (1, 70), (-9, 2, 2**31 - 1, 70, 70), ONE_HEAD)
    cotangents = draw_cotangents(arguments)
    with card_of(4):
        got = everything(target, arguments, cotangents)
        arguments["cu_seqlens"].clamp_(0, 70)
        assert_same_bits(everything(target, arguments, cotangents), got)


@on(INTERPRETER, TRITON)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 64, 500, 513, 3000, 9000]), min_size=1, max_size=6),
    sm_count=st.sampled_from([1, 2, 7, 132]),
)
def test_tasks_cover_each_sequence_once_and_segments_fit_their_scratch(target, lengths, sm_count):
    edges = [0, *itertools.accumulate(lengths)]
    cu_seqlens = torch.tensor(edges, device=target.device)
    sequences = Sequences(cu_seqlens, len(lengths), edges[-1])
    plan = SimpleNamespace(chunk=64, key_heads=1, key_dim=16, value_heads=1, value_dim=16)
    segments = segments_for(sequences, plan, sm_count)
    rows = torch.zeros(edges[-1] + 1, 16, device=target.device)
    tasks, chunks = launch_plan(sequences, plan, segments, [rows] * 3, UNRECORDED)
    spans = itertools.pairwise(edges)
    tops = [[top, end - top] for start, end in spans for top in range(start, end, 64)]
    assert [chunk for chunk in chunks.tolist() if chunk[1] > 0] == tops
    tasks = tasks[:, :6].tolist()
    used = [task for task in tasks if task[5] > 0]
    assert used == tasks[: len(used)] and all(task[5] == 1 for task in used[segments:])
    reached = []
    for sequence, group in itertools.groupby(used, key=lambda task: task[3]):
        own, top = list(group), edges[sequence]
        for place, (start, tokens, slot, _, *rank) in enumerate(own):
            assert (start, slot, rank) == (top, top // 64 + sequence, [place, len(own)])
            assert tokens % 64 == 0 or place == len(own) - 1
            top += tokens
        reached.append((sequence, top))
    assert sorted(reached) == list(enumerate(edges[1:]))


@on(CUTE)
def test_a_graph_replay_plans_anew(target):
    arguments = with_long_memory("cuda", (0, 100, 3000), (2, 4))
    cotangents = draw_cotangents(arguments)
    graph, got = capture(lambda: everything(target, arguments, cotangents))
    arguments["cu_seqlens"][1] = 1700
    graph.replay()
    assert_same_bits(got, everything(target, arguments, cotangents))


@needs_gpu_memory(30)
@pytest.mark.parametrize(
    "lengths", [(32768,), (4096,) * 8, (9000, *range(1, 400, 7)), (2, 70) * 300], ids=len
)
@pytest.mark.parametrize("heads", [(2, 8), (16, 32)], ids=str)
@on(CUTE)
def test_a_full_card_agrees_with_the_portable_kernels(target, heads, lengths):
    edges = (0, *itertools.accumulate(lengths))
    arguments = make_chunk("cuda", (1, edges[-1]), edges, heads)
    cotangents = draw_cotangents(arguments)
    got = everything(target, arguments, cotangents)
    for _ in range(3):
        assert_same_bits(everything(target, arguments, cotangents), got)
    for name, want in everything(TRITON.values[0], arguments, cotangents).items():
        assert_within(got[name], want, 1e-2, head_axis(name), name)
