"""What the Hopper attention kernel has of its own: its barriers, its splits and its block order."""

from unittest import mock

import pytest

import gdn_ops
from gdn_ops.attention.sm90 import launch
from tests.attention.support import assert_attention, checked, make_attention
from tests.harness.emulator import emulate
from tests.harness.interpreter import interpreted
from tests.harness.targets import CUTE, EMULATED, SLOWLY_EMULATED, card_of, on


@on(EMULATED, CUTE)
def test_a_launch_is_replayed_only_for_the_same_metadata(target, monkeypatch):
    if target.device == "cpu":  # an interpreted launch cannot be recorded
        monkeypatch.setattr(launch, "launch_merge", lambda *_: None)

    def draw():
        return make_attention(target.device, "packed", (23, 9), (400, 9), (6, 1), 48, gated=True)

    checked(target, draw())
    with mock.patch.object(launch, "choose_variant", side_effect=LookupError):
        checked(target, arguments := draw())
        q = arguments["q"]
        shifted = q.new_empty(q.numel() + 1)[1:].view(q.shape)
        for change in ({"q": shifted}, {"causal": False}, {"scale": 0.5}):
            with pytest.raises(LookupError):
                gdn_ops.gqa_attention(**arguments | change, backend="cute")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("layout", "queries"), [("cache", 20), ("cache", 2), ("paged", 20)])
def test_no_order_of_warps_and_copies_races(layout, queries, seed):
    arguments = make_attention("cpu", layout, (queries,), (410,), (6, 1), 256, gated=True)
    with interpreted(), emulate(seed), card_of(1):
        results = gdn_ops.gqa_attention(**arguments, backend="cute")
    assert_attention(results, arguments)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("splits", [2, 35])
@pytest.mark.parametrize("queries", [1, 30])
def test_splits_of_which_some_have_no_keys(target, queries, splits):
    arguments = make_attention(
        target.device, "cache", (queries,) * 2, (330, 0), (6, 1), 256, gated=True
    )
    with mock.patch.object(launch, "choose_splits", return_value=splits):
        checked(target, arguments)


@on(SLOWLY_EMULATED, CUTE)
def test_heads_that_l2_holds_only_four_at_a_time(target):
    arguments = make_attention(target.device, "dense", (30,) * 3, (30,), (12, 2), 256)
    with mock.patch.object(launch, "L2_SHARE", 4 * 30 * 256 * 4):
        checked(target, arguments)


def test_keys_are_split_only_to_fill_the_card():
    assert launch.choose_splits(128, 128, 132) == 1
    assert launch.choose_splits(1024, 103, 132) == 1
    assert launch.choose_splits(2, 512, 132) == 64
    assert launch.choose_splits(2, 1, 132) == 1
