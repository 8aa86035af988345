"""What the Hopper forward for per-channel gates has of its own: its records and their two routes.

The portable path's per-channel tests run against it too, on a GPU and with --slow.
"""

import itertools

import pytest
import torch

import gdn_ops
from gdn_ops.delta_rule.chunked.sm90.channels.variant import CHUNK_RECORD_BYTES
from tests.delta_rule.chunk_support import make_channel_chunk, run
from tests.delta_rule.prefill_support import assert_prefill_is_right, make_delta_rule, prefill
from tests.delta_rule.recurrent_support import with_channel_gates
from tests.delta_rule.test_sm90_forward import LONG, ONE_HEAD, checked
from tests.delta_rule.test_sm90_prefill import copy_of, remembering
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.emulator import emulate
from tests.harness.memory import needs_gpu_memory
from tests.harness.targets import CUTE, EMULATED, SLOWLY_EMULATED, card_of, on


@on(EMULATED, CUTE)
def test_a_block_does_many_tasks_and_no_neighbour_leaks_in(target):
    options = {"rows": (1, 140), "edges": (2, 70, 70, 75, 137), "heads": ONE_HEAD}
    arguments = make_channel_chunk(target.device, **options, rates=(0.1,))
    want = checked(target, arguments, 1)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, [0, 1, *range(70, 75), *range(137, 140)]] = torch.nan
    with card_of(2):
        output, state = run(target, arguments)
    others = [*range(70), *range(75, 140)]
    assert_same_bits(
        (output[:, others], state[[0, 1, 3]]), (want[0][:, others], want[1][[0, 1, 3]])
    )


def with_split_chunks(device, tokens, chunks, beta=2.0):
    """Drawn on the CPU for every target, since at a beta of 2 the error depends on the key."""
    arguments = make_channel_chunk("cpu", rows=(1, tokens), edges=(0, tokens), heads=ONE_HEAD)
    for chunk in chunks:
        arguments["k"][:, 64 * chunk : 64 * chunk + 64] = arguments["k"][:, :1].clone()
        arguments["beta"][:, 64 * chunk : 64 * chunk + 64] = beta
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}


@on(SLOWLY_EMULATED, CUTE)
def test_split_chunks_among_plain_ones_have_the_same_bits_fused_in_halves_and_in_parts(target):
    arguments = with_split_chunks(target.device, 500, (1, 2, 6))
    whole, halves, parts = (checked(target, arguments, sm_count, 1e-2) for sm_count in (1, 2, 8))
    assert_same_bits(halves, whole)
    assert_same_bits(parts, whole)


@on(SLOWLY_EMULATED, CUTE)
def test_a_split_chunk_is_found_anywhere_in_a_long_sequence(target):
    """The producer reads the flags of 32 chunks at a time."""
    checked(target, with_split_chunks(target.device, 2200, (31, 32)), 2, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("sm_count", [1, 2], ids=["fused", "recorded"])
@on(EMULATED)
def test_no_schedule_has_a_race(target, sm_count, seed):
    """A producer follows a split chunk with a plain one, and the reverse.

    A scan's block skips half of V, and a low part takes the ring's last stage or its first.
    """
    with emulate(seed):
        checked(target, with_split_chunks("cpu", 260, (1, 2), beta=1.0), sm_count)


@on(EMULATED, CUTE)
def test_a_ragged_batch_has_the_same_bits_on_either_route(target):
    """On three SMs the longest is halved, the next is scanned whole, and the rest are fused."""
    options = {"rows": (1, 340), "edges": (0, 9, 210, 210, 280, 339), "heads": ONE_HEAD}
    arguments = make_channel_chunk(target.device, **options, rates=(0.1,))
    assert_same_bits(checked(target, arguments, 3), checked(target, arguments, 1))


@on(SLOWLY_EMULATED, CUTE)
def test_long_sequences_are_found_among_more_than_the_routing_kernel_has_threads(target):
    lengths = [0] * 140
    lengths[3], lengths[60], lengths[127], lengths[128], lengths[135] = 200, 5, 64, 260, 30
    edges = (0, *itertools.accumulate(lengths))
    arguments = make_channel_chunk(target.device, rows=(1, edges[-1]), edges=edges, heads=ONE_HEAD)
    with card_of(1):
        want = run(target, arguments)
    with card_of(5):
        assert_same_bits(run(target, arguments), want)


@on(SLOWLY_EMULATED, CUTE)
def test_checkpoints_of_fused_sequences_leave_the_records_of_others_in_place(target):
    routing = {"cu_seqlens": [0, 30, 31, 331, 335, 380], "indices": [0, 1, 2, 3, 4]}
    routing["start_positions"] = [0] * 5
    routing["checkpoints"] = [[0, 10, 5], [0, 20, 6], [2, 100, 7], [3, 2, 8], [4, 45, 9]]
    options = {"heads": ONE_HEAD, "dims": (128, 128), "layout": "K"}
    fused = make_delta_rule(target.device, (1, 380), routing, 10, **options)
    fused = with_channel_gates(remembering(fused), "softplus")
    mixed = copy_of(fused)
    with card_of(1):
        want = assert_prefill_is_right(fused, "cute")
    with card_of(4):
        assert_same_bits((prefill(mixed, "cute"), mixed["pool"]), (want, fused["pool"]))


@on(SLOWLY_EMULATED, CUTE)
def test_segments_carry_all_of_the_history_unless_batch_invariance_forbids_them(target):
    """Weak writes and little decay: every segment's M and B reach the final state."""
    options = {"rows": (1, LONG), "edges": (0, LONG), "heads": ONE_HEAD}
    arguments = make_channel_chunk(target.device, **options, rates=(1e-4,))
    arguments["beta"] /= 16
    segmented, _ = checked(target, arguments, 8)
    assert not torch.equal(checked(target, arguments, 8, batch_invariant=True)[0], segmented)


@on(SLOWLY_EMULATED)
@pytest.mark.usefixtures("past_assertions")
def test_wrong_edges_stay_inside_the_tensors(target):
    """The emulator refuses any other access."""
    arguments = make_channel_chunk(
        "cpu", rows=(1, 70), edges=(-9, 2, 2**31 - 1, 0, 0), heads=ONE_HEAD
    )
    with card_of(4):
        _, state = run(target, arguments)
    assert_same_bits(state[2:], arguments["initial_state"][2:])


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("size", [1e-6, 300.0])
def test_a_dense_batch_with_factors_of_any_sign_and_size(target, size):
    arguments = make_channel_chunk(target.device, rows=(2, 70), heads=ONE_HEAD, rates=(0.1,))
    arguments["k"] *= size
    arguments["beta"] /= max(size, 1.0) ** 2
    arguments["beta"][:, 5:9] = 0
    arguments["beta"][:, 30:60] *= -0.5
    checked(target, arguments | {"scale": -0.3, "initial_state": None}, 1, 6e-3)


@on(SLOWLY_EMULATED, CUTE)
def test_chunks_start_afresh_at_checkpoints_with_the_same_bits_in_parts(target):
    positions = zip((70, 70, 262, 300, 500), (2, 3, 4, 5, 1), strict=True)
    routing = {"cu_seqlens": [3, 503], "indices": [0], "sources": [1], "start_positions": [7]}
    routing["checkpoints"] = [[0, 7 + at, slot] for at, slot in positions]
    options = {"heads": ONE_HEAD, "dims": (128, 128), "layout": "K"}
    whole = make_delta_rule(target.device, (1, 510), routing, 7, **options)
    whole = with_channel_gates(remembering(whole), "softplus")
    parts = copy_of(whole)
    with card_of(1):
        want = assert_prefill_is_right(whole, "cute")
    with card_of(8):
        assert_same_bits((prefill(parts, "cute"), parts["pool"]), (want, whole["pool"]))


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("checkpoints", [[[-1, -1, -1]], [[0, 100, 1]]], ids=["segments", "parts"])
def test_a_long_prompt_is_cut_into_segments_only_without_checkpoints(target, checkpoints):
    routing = {"cu_seqlens": [0, LONG], "indices": [0], "start_positions": [0]}
    routing["checkpoints"] = checkpoints
    options = {"heads": ONE_HEAD, "dims": (128, 128), "layout": "K"}
    arguments = remembering(make_delta_rule(target.device, (1, LONG), routing, 2, **options))
    with card_of(8):
        assert_prefill_is_right(with_channel_gates(arguments, "softplus"), "cute")


def test_decodes_beside_a_prompt_take_scratch_only_for_their_tokens():
    def allocated(decodes):
        edges = [0, *range(512, 513 + decodes)]
        routing = {"cu_seqlens": edges, "indices": [0, *[-1] * decodes]}
        options = {"heads": (1, 16), "dims": (128, 128), "layout": "K"}
        arguments = make_delta_rule("cpu", (1, edges[-1]), routing, 1, **options)
        arguments = with_channel_gates(arguments, "softplus")
        with logged_launches() as log:
            log.call(prefill, arguments, "cute")
        return sum(x.nbytes for x in log.allocations)

    each = (allocated(512) - allocated(256)) / (256 * 16)
    assert 0 < each < CHUNK_RECORD_BYTES / 32


@needs_gpu_memory(12)
@pytest.mark.parametrize("lengths", [(32768,), (4096,) * 8, (9000, *range(1, 400, 7))], ids=len)
@pytest.mark.parametrize("heads", [(2, 4), (32, 32)], ids=str)
@on(CUTE)
def test_a_full_card_agrees_with_the_portable_kernels(target, heads, lengths):
    edges = (0, *itertools.accumulate(lengths))
    arguments = make_channel_chunk("cuda", rows=(1, edges[-1]), edges=edges, heads=heads)
    got = run(target, arguments)
    assert_same_bits(run(target, arguments), got)
    portable = gdn_ops.chunk_gated_delta_rule(**arguments, backend="triton")
    for ours, theirs, axis in zip(got, portable, (2, 1), strict=True):
        assert_within(ours, theirs, 7e-3, axis)
