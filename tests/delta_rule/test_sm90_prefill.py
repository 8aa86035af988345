"""The pooled prefill on the Hopper forward: slots, legs, and the stepped sequences beside them."""

from unittest import mock

import pytest
import torch

from gdn_ops.delta_rule.pool_ops import prefill_op
from tests.delta_rule.prefill_support import assert_prefill_is_right, make_delta_rule, prefill
from tests.harness.compare import assert_same_bits
from tests.harness.targets import CUTE, EMULATED, SLOWLY_EMULATED, card_of, on

ONE_HEAD = {"heads": (1, 1), "dims": (128, 128)}
LONG = 64 * 64 + 10  # the shortest that is cut into segments has 64 chunks


def remembering(arguments):
    """With weak writes and no decay, every token shows in the last state."""
    arguments["A_log"].fill_(-12)
    arguments["b"] -= 3
    return arguments


def copy_of(arguments):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


@on(EMULATED, CUTE)
def test_a_mixed_batch_has_the_same_bits_whole_and_in_halves(target):
    whole = make_delta_rule(target.device, **ONE_HEAD)
    halves = copy_of(whole)
    with card_of(1):
        want = assert_prefill_is_right(whole, "cute")
    with card_of(8):
        assert_same_bits((prefill(halves, "cute"), halves["pool"]), (want, whole["pool"]))


@on(EMULATED, CUTE)
@pytest.mark.parametrize("positions", [(), (70, 70, 262, 300, 500)], ids=["plain", "checkpoints"])
def test_a_prompt_continues_in_place_with_the_same_bits_in_parts(target, positions):
    """The later part stores a checkpoint over the source, which the earlier must have read."""
    routing = {"cu_seqlens": [3, 503], "indices": [1]}
    if positions:
        rows = [[0, 7 + at, slot] for at, slot in zip(positions, (2, 3, 4, 5, 1), strict=True)]
        routing |= {"indices": [0], "sources": [1], "start_positions": [7], "checkpoints": rows}
    whole = remembering(make_delta_rule(target.device, (1, 510), routing, 7, **ONE_HEAD))
    parts = copy_of(whole)
    with card_of(1):
        want = assert_prefill_is_right(whole, "cute")
    with card_of(4):
        assert_same_bits((prefill(parts, "cute"), parts["pool"]), (want, whole["pool"]))


@on(SLOWLY_EMULATED, CUTE)
def test_segments_store_their_checkpoints_and_carry_all_of_the_history(target):
    """With four SMs the lead has 17 chunks, and the segments 12 or 13."""
    positions = (2500, 64 * 17, 100, LONG, 2510, 64 * 29 + 1)
    routing = {"cu_seqlens": [0, 1, LONG + 1], "indices": [1, 0], "start_positions": [0, 0]}
    routing["checkpoints"] = [[1, position, 2 + m] for m, position in enumerate(positions)]
    arguments = make_delta_rule(target.device, (1, LONG + 1), routing, 9, **ONE_HEAD)
    with card_of(5):
        assert_prefill_is_right(remembering(arguments), "cute")


@on(SLOWLY_EMULATED, CUTE)
def test_batch_invariance_forbids_segments(target):
    routing = {"cu_seqlens": [0, LONG, LONG + 5], "indices": [0, 1]}
    batch = make_delta_rule(target.device, (1, LONG + 5), routing, 2, **ONE_HEAD)
    segmented, invariant = copy_of(remembering(batch)), {"batch_invariant": True}
    with card_of(8):
        alone = copy_of(batch) | invariant
        edges, indices = batch["cu_seqlens"], batch["indices"]
        each = [{"cu_seqlens": edges[n : n + 2], "indices": indices[n : n + 1]} for n in range(2)]
        want = sum(prefill(alone | one, "cute") for one in each)
        assert_same_bits((prefill(batch | invariant, "cute"), batch["pool"]), (want, alone["pool"]))
        assert not torch.equal(prefill(segmented, "cute"), want)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("edges", [[2, 2], [2, 3]], ids=["empty", "one token"])
@pytest.mark.parametrize("source", [0, 1])
def test_a_lone_sequence_that_is_mostly_padding(target, edges, source):
    routing = {"cu_seqlens": edges, "indices": [1], "sources": [source]}
    assert_prefill_is_right(make_delta_rule(target.device, (1, 20), routing, 3, **ONE_HEAD), "cute")


@on(SLOWLY_EMULATED)
@pytest.mark.usefixtures("past_assertions")
def test_wide_indices_outside_the_pool_and_narrow_ones_beside_them(target):
    routing = {"cu_seqlens": [0, 10, 30], "indices": [2**32, 3], "sources": [2**32 + 1, -2]}
    routing["start_positions"] = [0, 2**40]
    routing["checkpoints"] = [[1, 2**40 + 5, 1], [2, 5, 0], [2**32, 5, 0], [0, 2**32 + 5, 2]]
    arguments = make_delta_rule(target.device, (1, 30), routing, 4, torch.int64, **ONE_HEAD)
    assert_prefill_is_right(arguments | {"cu_seqlens": arguments["cu_seqlens"].int()}, "cute")


@on(CUTE)
def test_more_sequences_and_checkpoints_than_planning_threads(target):
    routing = {"cu_seqlens": list(range(0, 3010, 10)), "indices": list(range(300))}
    routing["start_positions"] = [0] * 300
    routing["checkpoints"] = [[m * 7 % 311 - 11, m % 13, 300 + m] for m in range(400)]
    assert_prefill_is_right(make_delta_rule("cuda", (1, 3000), routing, 700, **ONE_HEAD), "cute")


@on(CUTE)
def test_a_repeated_launch_skips_the_op_and_reads_its_own_tensors(target):
    def shifted(x):
        return torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)

    def strided(x):
        return torch.stack([x, x], -1)[..., 0]

    def calls_of_the_op(**changes):
        arguments = make_delta_rule("cuda", layout="K", **ONE_HEAD)
        arguments |= {name: change(arguments[name]) for name, change in changes.items()}
        op, version = prefill_op.overload, arguments["pool"]._version
        with mock.patch.object(prefill_op, "overload", side_effect=op) as spy:
            assert_prefill_is_right(arguments, "cute")
        assert arguments["pool"]._version > version
        return spy.call_count

    calls_of_the_op()
    assert calls_of_the_op() == 0
    for changes in ({"k": shifted}, {"sources": strided}) * 2:
        assert calls_of_the_op(**changes) == 1
    for _ in range(2):
        calls_of_the_op(pool=lambda pool: shifted(pool.mT).mT)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize(
    "how",
    [
        {"layout": "K"},
        {"layout": "K padded", "pool_dtype": torch.bfloat16},
        {"layout": "slots last", "pool_dtype": torch.float16, "dtype": torch.float16},
    ],
    ids=lambda how: how["layout"],
)
def test_a_dense_batch_continues_in_place_in_any_pool(target, how):
    routing = {"indices": [3, 1], "start_positions": [63, 0]}
    routing["checkpoints"] = [[0, 64, 0], [0, 64, 2], [1, 70, 4]]
    arguments = make_delta_rule(target.device, (2, 70), routing, 5, torch.int64, **ONE_HEAD, **how)
    assert_prefill_is_right(arguments, "cute")


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("rows", [(3, 0), (0, 5), (3, 1)], ids=str)
def test_a_batch_that_leaves_the_scan_nothing(target, rows):
    routing = {"indices": [0, 1, 2], "sources": [3, 3, 2], "fresh": [False, False, True]}
    routing = {name: values[: rows[0]] for name, values in routing.items()}
    assert_prefill_is_right(make_delta_rule(target.device, rows, routing, **ONE_HEAD), "cute")


@on(SLOWLY_EMULATED, CUTE)
def test_nan_stays_in_its_sequence_and_a_fresh_one_inherits_none(target):
    routing = {"cu_seqlens": [0, 1, 13, 25, 26], "indices": [0, 1, 2, 3]}
    routing["fresh"] = [True, True, False, False]
    clean = make_delta_rule(target.device, (1, 28), routing, **ONE_HEAD)
    dirty = copy_of(clean)
    dirty["pool"].fill_(torch.nan)
    for name in "qkvab":
        dirty[name][:, 13:] = torch.nan
    want, got = prefill(clean, "cute"), prefill(dirty, "cute")
    assert_same_bits((got[:, :13], dirty["pool"][:2]), (want[:, :13], clean["pool"][:2]))
    assert not got[:, 26:].any()


@on(SLOWLY_EMULATED)
@pytest.mark.parametrize("edges", [[-9, 2**31 - 1, 3, 2], [12, 2, 30, -(2**31)]], ids=str)
@pytest.mark.usefixtures("past_assertions")
def test_wrong_routes_touch_nothing_beyond_the_tensors(target, edges):
    """The emulator refuses any access outside the others."""
    routing = {"cu_seqlens": edges, "indices": [0, 5, 2], "sources": [-2, 5, 2**30]}
    routing |= {"start_positions": [0, 0, 0], "checkpoints": [[0, 5, 3], [1, 11, 4], [1, 3, 5]]}
    arguments = make_delta_rule(target.device, (1, 20), routing, 7, **ONE_HEAD)
    memory = arguments["pool"]
    before = memory.clone()
    prefill(arguments | {"pool": memory[1:-1]}, "cute")
    assert_same_bits(memory[[0, -1]], before[[0, -1]])
