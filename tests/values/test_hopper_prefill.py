"""The pooled prefill on the Hopper forward: slots, legs, and the stepped sequences beside them."""

import pytest
import torch

from tests.support.compare import assert_same_bits
from tests.support.prefill import assert_prefill_is_right, make_delta_rule, prefill
from tests.support.targets import CUTE, EMULATED, SLOWLY_EMULATED, card_of, on

ONE_HEAD = {"heads": (1, 1), "dims": (128, 128)}


@on(EMULATED, CUTE)
def test_a_mixed_batch_has_the_same_bits_whole_and_in_halves(target):
    whole = make_delta_rule(target.device, **ONE_HEAD)
    halves = {name: x.clone() for name, x in whole.items()}
    with card_of(1):
        want = assert_prefill_is_right(whole, "cute")
    with card_of(8):
        assert_same_bits((prefill(halves, "cute"), halves["pool"]), (want, whole["pool"]))


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize(
    "how",
    [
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
    dirty = {name: x.clone() for name, x in clean.items()}
    dirty["pool"].fill_(torch.nan)
    for name in "qkvab":
        dirty[name][:, 13:] = torch.nan
    want, got = prefill(clean, "cute"), prefill(dirty, "cute")
    assert_same_bits((got[:, :13], dirty["pool"][:2]), (want[:, :13], clean["pool"][:2]))
    assert not got[:, 26:].any()


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("edges", [[-9, 2**31 - 1, 3, 2], [12, 2, 30, -(2**31)]], ids=str)
def test_wrong_routes_touch_nothing_beyond_the_tensors(target, edges):
    """The emulator and memcheck refuse any access outside the others."""
    routing = {"cu_seqlens": edges, "indices": [0, 5, 2], "sources": [-2, 5, 2**30]}
    routing |= {"start_positions": [0, 0, 0], "checkpoints": [[0, 5, 3], [1, 11, 4], [1, 3, 5]]}
    arguments = make_delta_rule(target.device, (1, 20), routing, 7, **ONE_HEAD)
    memory = arguments["pool"]
    before = memory.clone()
    prefill(arguments | {"pool": memory[1:-1]}, "cute")
    assert_same_bits(memory[[0, -1]], before[[0, -1]])
