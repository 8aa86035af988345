"""The steps' Hopper kernel against the fp64 recurrence, between Triton's accepts and flushes."""

import pytest
import torch

import gdn_ops
from tests.core.step_support import Engine, make_step, make_tokens
from tests.harness.compare import assert_same_bits
from tests.harness.targets import CUTE, EMULATED, SLOWLY_EMULATED, on

PLAIN = {"dims": (128, 128), "heads": (2, 4), "layout": "K padded", "dtype": torch.float32}
UNUSUAL = {
    "dims": (128, 128),
    "heads": (1, 3),
    "layout": "V padded",
    "conv_layout": "channels last",
    "dtype": torch.float16,
    "conv_dtype": torch.float32,
    "width": 3,
    "columns": 3,
    "bias": True,
    "index_dtype": torch.int64,
    "options": {"scale": 0.5, "beta_scale": 2.0, "norm_eps": 0.1, "gate_activation": "sigmoid"},
}


@on(EMULATED, CUTE)
def test_drafts_fill_a_ring_and_padding_gives_zeros(target):
    engine = Engine(target, ring_size=4, slots=3, **PLAIN)
    for drafts, accepted in [(3, 2), (2, 1), (4, 4)]:
        engine.verify([-1, 1, -3], drafts)
        engine.accept([1], [accepted])
    assert engine.flush() == [0, 4, 0]


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize(("layer", "size"), [(PLAIN, 4), (UNUSUAL, 16)], ids=["plain", "unusual"])
def test_every_op_in_turn(target, layer, size):
    engine = Engine(target, ring_size=size, slots=3, **layer)
    engine.step([-1, 1])
    engine.assert_states()
    for _ in range(2):
        engine.verify([1], size // 2)
        engine.accept([1], [size // 2 - 1])
        engine.defer([1, 2])
    engine.defer([2, 1, -(2**31)])
    assert engine.flush() == [0, 1, 3]


@on(SLOWLY_EMULATED, CUTE)
def test_a_16_bit_pool_is_rounded_once_a_write(target):
    engine = Engine(target, ring_size=3, **PLAIN | {"heads": (1, 8), "pool_dtype": torch.bfloat16})
    for _ in range(3):
        engine.defer([1])
    engine.defer([1])
    engine.flush()


@on(EMULATED, CUTE)
def test_a_nan_draft_spoils_no_earlier_one_and_a_huge_gate_no_later_one(target):
    engine = Engine(target, ring_size=4, slots=3, **PLAIN)
    tokens = make_tokens((1, 4), engine.pools, torch.float32)
    tokens["a"][:, 0] = torch.inf
    arguments = engine.weights | engine.pools | engine.step_backend
    arguments |= {"ring": engine.ring, "indices": engine.integers([1])}
    want = gdn_ops.verify_drafts(**tokens, **arguments)
    for x in tokens.values():
        x[:, 2:] = torch.nan
    assert_same_bits(gdn_ops.verify_drafts(**tokens, **arguments)[:, :2], want[:, :2])
    engine.drafts[1] = {name: x[0] for name, x in tokens.items()}
    engine.accept([1], [2])
    engine.verify([1], 3)
    engine.flush()


@on(EMULATED, CUTE)
@pytest.mark.parametrize("garbage", [torch.nan, -3e38, 3e38])
def test_garbage_cursors_stay_inside_their_slot(target, garbage):
    engine = Engine(target, ring_size=4, slots=3, **PLAIN)
    engine.ring[1] = garbage
    others = engine.snapshot([0, 2])
    arguments = engine.weights | engine.pools | make_tokens((1, 4), engine.pools, torch.float32)
    gdn_ops.verify_drafts(
        **arguments, ring=engine.ring, indices=engine.integers([1]), backend="cute"
    )
    assert_same_bits(engine.snapshot(others), others)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dims": (128, 64)}, "K = V = 128, got K = 128 and V = 64"),
        ({"heads": (1, 9)}, "at most 8 value heads for a key head, got 9"),
        ({"layout": "slots last"}, "a pool of dense K x V matrices"),
    ],
)
def test_it_says_why_it_cannot_run(changes, reason):
    arguments = make_step("meta", **{"dims": (128, 128)} | changes)
    with pytest.raises(ValueError, match=f"cannot run: it needs {reason}"):
        gdn_ops.decode_step(**arguments, backend="cute")
