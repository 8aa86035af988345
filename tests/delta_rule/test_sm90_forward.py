"""What the Hopper forward has of its own: its schedules, its tails and its split chunks.

The portable path's tests run against it too, on a GPU and with --slow.
"""

import itertools

import pytest
import torch

import gdn_ops
from tests.delta_rule.chunk_support import in_fp64, make_chunk, make_probe, run
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.memory import needs_gpu_memory
from tests.harness.targets import CUTE, EMULATED, SLOWLY_EMULATED, card_of, on

ONE_HEAD = (1, 1)
LONG = 64 * 64 + 10  # the shortest that is cut into segments has 64 chunks


def checked(target, arguments, sm_count, limit=4.5e-3, **options):
    with card_of(sm_count):
        results = run(target, arguments | options)
    for got, want, axis in zip(results, in_fp64(**arguments), (2, 1), strict=True):
        assert_within(got, want, limit, axis)
    return results


@on(EMULATED, CUTE)
def test_a_sequence_has_the_same_bits_whole_in_halves_and_in_parts(target):
    arguments = make_chunk(target.device, (1, 500), (0, 500), ONE_HEAD)
    whole, halves, parts = (checked(target, arguments, sm_count) for sm_count in (1, 2, 4))
    assert_same_bits(halves, whole)
    assert_same_bits(parts, whole)


@on(EMULATED, CUTE)
def test_a_block_does_many_tasks_and_no_neighbour_leaks_in(target):
    edges = (2, 70, 70, 75, 204)
    arguments = make_chunk(target.device, (1, 210), edges, (1, 2), rates=(1e-3, 30.0))
    arguments["initial_state"] = arguments["initial_state"].mT.contiguous().mT
    want = checked(target, arguments, 3)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, [0, 1, *range(70, 75), *range(204, 210)]] = torch.nan
    with card_of(2):
        output, state = run(target, arguments)
    others = [*range(70), *range(75, 210)]
    assert_same_bits(
        (output[:, others], state[[0, 1, 3]]), (want[0][:, others], want[1][[0, 1, 3]])
    )


@on(EMULATED, CUTE)
def test_split_chunks_among_plain_ones(target):
    arguments = make_chunk(target.device, (1, 400), (0, 400), ONE_HEAD)
    for run_of_keys in (slice(64, 192), slice(256, 320)):
        arguments["k"][:, run_of_keys] = arguments["k"][:, :1].clone()
        arguments["beta"][:, run_of_keys] = 2.0
    checked(target, arguments, 1, 1e-2)


@on(EMULATED, CUTE)
def test_a_split_chunk_without_output_leaves_nothing_in_later_scores(target):
    arguments = make_chunk(target.device, (1, 512), (0, 512), ONE_HEAD)
    arguments["beta"][:, 256:384] *= -0.1
    assert_same_bits(checked(target, arguments, 4), checked(target, arguments, 1))


@on(EMULATED, CUTE)
@pytest.mark.parametrize("scale", [-0.3, 0.3])
def test_negative_and_zero_factors_keep_their_sign(target, scale):
    arguments = make_chunk(target.device, (1, 128), (0, 128), ONE_HEAD) | {"scale": scale}
    arguments["beta"][:, 5:9] = 0
    arguments["beta"][:, 70:100] *= -0.5
    checked(target, arguments, 1)


@on(SLOWLY_EMULATED, CUTE)
def test_segments_carry_all_of_the_history(target):
    """Weak writes and no decay: every segment's M and B reach the final state."""
    arguments = make_chunk(target.device, (1, LONG), (0, LONG), ONE_HEAD, rates=(1e-5,))
    arguments["beta"] /= 16
    checked(target, arguments, 4)


@on(SLOWLY_EMULATED, CUTE)
def test_batch_invariance_forbids_segments(target):
    edges = (0, LONG, 2 * LONG + 64, 2 * LONG + 100)
    batch = make_chunk(target.device, (1, edges[-1]), edges, ONE_HEAD)
    segmented, _ = checked(target, batch, 20)
    output, state = checked(target, batch, 20, batch_invariant=True)
    assert not torch.equal(segmented, output)
    alone = {name: batch[name][:, :LONG] for name in ("q", "k", "v", "g", "beta")}
    alone |= {"initial_state": batch["initial_state"][:1], "output_final_state": True}
    assert_same_bits(
        checked(target, alone, 20, batch_invariant=True), (output[:, :LONG], state[:1])
    )


@on(EMULATED, CUTE)
def test_more_sequences_than_planning_threads(target):
    edges = tuple(itertools.accumulate([0] + [2 * (n % 100 == 99) for n in range(300)]))
    probe = make_probe(target.device, edges, heads=ONE_HEAD)
    probe |= {"initial_state": None, "output_final_state": False}
    probe["cu_seqlens"] = probe["cu_seqlens"].long()
    with card_of(2):
        output, _ = run(target, probe)
    assert output[0, :, 0].tolist() == [[0.5] * 128, [0.75] * 128] * 3


@on(EMULATED)
@pytest.mark.usefixtures("past_assertions")
def test_wrong_edges_stay_inside_the_tensors(target):
    """The emulator refuses any other access."""
    probe = make_probe(target.device, (-9, 2, 2**31 - 1, 3, 3), tokens=4, heads=ONE_HEAD)
    with card_of(4):
        _, state = run(target, probe)
    assert state[:, 0, 0, 0].tolist() == [0.75, 0.75, 0, 0]


@on(EMULATED, CUTE)
def test_a_repeated_launch_reads_its_own_tensors(target):
    """The first call is remembered and the second repeats it. The others must not."""

    def shifted(x):
        return torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)

    for changed, change in [("q", torch.clone)] * 2 + [
        ("k", shifted),
        ("initial_state", torch.Tensor.double),
    ] * 2:
        arguments = make_chunk(target.device, (1, 3), (0, 3), ONE_HEAD)
        checked(target, arguments | {changed: change(arguments[changed])}, 1)
    with card_of(1), pytest.raises(ValueError, match="cu_seqlens"):
        run(target, arguments | {"cu_seqlens": arguments["cu_seqlens"][None]})


@on(SLOWLY_EMULATED, CUTE)
def test_fp16_with_everything_in_the_kernel(target):
    arguments = make_chunk(target.device, (2, 130), None, (1, 2), dtype=torch.half, fused=True)
    arguments["v"] *= 300
    arguments["k"][0, :30] *= 3000
    arguments["k"][0, 70:80] = 0
    arguments["q"][1, 70:80] *= 1e-4
    checked(target, arguments, 4, 2e-3)


@needs_gpu_memory(30)
@pytest.mark.parametrize("lengths", [(327680,), (4096,) * 8, (9000, *range(1, 400, 7))], ids=len)
@pytest.mark.parametrize("heads", [(2, 8), (16, 32)], ids=str)
@on(CUTE)
def test_a_full_card_agrees_with_the_portable_kernels(target, heads, lengths):
    edges = (0, *itertools.accumulate(lengths))
    arguments = make_chunk("cuda", (1, edges[-1]), edges, heads)
    got = run(target, arguments)
    assert_same_bits(run(target, arguments), got)
    portable = gdn_ops.chunk_gated_delta_rule(**arguments, backend="triton")
    for ours, theirs, axis in zip(got, portable, (2, 1), strict=True):
        for head in range(heads[1]):
            assert_within(ours.select(axis, head), theirs.select(axis, head), 7e-3)
