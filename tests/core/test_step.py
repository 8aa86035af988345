"""The fused step, deferred writes and speculation against the fp64 recurrence."""

import pytest
import torch

import gdn_ops
from gdn_ops.core.step.layout import Sizes
from tests.core.step_support import SPLIT_ERROR, Engine, make_tokens
from tests.delta_rule.recurrent_support import ROUNDING, whole_memory
from tests.harness.compare import assert_same_bits

FP32 = {"dtype": torch.float32}
SMALL = {"dims": (16, 16), **FP32}
LAYERS = {
    "several-blocks": {"heads": (1, 1), "dims": (64, 80), "layout": "K padded", **FP32},
    "widest-keys": {"heads": (1, 1), "dims": (256, 16), "width": 2, "layout": "K"},
    "groups-of-3": {"heads": (2, 6), "dims": (48, 16), "layout": "V padded", "bias": True, **FP32},
    "strided": {"layout": "slots last", "conv_layout": "channels last", "columns": 4, **SMALL},
    "options": {
        "dtype": torch.float16,
        "conv_dtype": torch.float32,
        "width": 3,
        "index_dtype": torch.int64,
        "options": {"scale": 0.5, "beta_scale": 2.0, "norm_eps": 0.1, "gate_activation": "sigmoid"},
    },
}


@pytest.mark.parametrize("layer", LAYERS)
def test_every_op_in_turn(target, layer):
    engine = Engine(target, ring_size=3, slots=3, **LAYERS[layer])
    engine.step([-1, 1])
    engine.assert_states()
    engine.defer([1])
    engine.verify([1], 3)
    engine.accept([1], [2])
    engine.defer([1])
    engine.defer([1])
    assert engine.flush() == [0, 1, 0]


@pytest.mark.parametrize(("dtype", "layout"), [(torch.bfloat16, "K"), (torch.float16, "V")])
def test_a_16_bit_pool_is_rounded_once_a_write(target, dtype, layout):
    engine = Engine(target, ring_size=3, pool_dtype=dtype, layout=layout, dims=(128, 16), **FP32)
    engine.step([1])
    engine.assert_states()
    engine.reload()
    for _ in range(3):
        engine.defer([1])
    engine.verify([1], 2)
    engine.assert_states()
    engine.reload()
    engine.accept([1], [0])
    engine.defer([1])
    engine.flush()


def test_padding_touches_nothing_and_gives_zeros(target):
    engine = Engine(target, index_dtype=torch.int64, **SMALL)
    slots = [-1, -5, -(2**32), 3, -(2**40)]
    engine.step(slots)
    engine.defer(slots)
    engine.verify(slots, 2)
    assert engine.accept(slots, [1] * 5) == [0, 0, 0, 1, 0]
    assert engine.flush(slots) == [0, 0, 0, 2, 0]


def test_an_empty_batch(target):
    engine = Engine(target, **SMALL)
    assert engine.step([]).shape == engine.defer([]).shape == (0, 32)
    assert engine.verify([], 2).shape == (0, 2, 32)
    assert engine.accept([], []) == engine.flush([]) == []


@pytest.mark.parametrize("size", [1, 3])
def test_each_slot_is_written_only_when_its_own_ring_is_full(target, size):
    engine, steps = Engine(target, ring_size=size, **SMALL), [0, 0]
    for slots in [[0], *[[1, 0]] * (2 * size)]:
        before = engine.pools["pool"].clone()
        engine.defer(slots)
        for slot in slots:
            written = not torch.equal(before[slot], engine.pools["pool"][slot])
            assert written == (steps[slot] > 0 and steps[slot] % size == 0)
            steps[slot] += 1
    assert engine.flush([0, 1]) == [1, size]


@pytest.mark.parametrize(("drafts", "size"), [(1, 1), (4, 8), (8, 8), (8, 16)])
def test_decoding_resumes_from_any_accepted_count(target, drafts, size):
    engine, slots = Engine(target, ring_size=size, **SMALL), [3, 0, 1]
    for counts in ([0, drafts // 2, drafts], [drafts, 1, drafts]):
        engine.verify(slots, drafts)
        assert engine.accept(slots, counts) == counts
    engine.defer(slots)
    engine.flush()


def test_drafts_are_accepted_at_most_once_and_counts_are_clamped(target):
    engine, slots = Engine(target, **SMALL), [0, 1, 2, 3]
    engine.verify(slots, 2)
    engine.defer([2])
    engine.flush([3])
    assert engine.accept(slots, [-4, 99, 1, 1]) == [0, 2, 0, 0]
    assert engine.accept(slots, [1] * 4) == [0] * 4
    engine.flush()


def test_a_nan_draft_spoils_neither_earlier_ones_nor_the_slot(target):
    """So sequences with fewer drafts than T can be padded with anything."""
    engine = Engine(target, **SMALL)
    tokens = make_tokens((1, 4), engine.pools, torch.float32)
    arguments = engine.weights | engine.pools | engine.backend
    arguments |= {"ring": engine.ring, "indices": engine.integers([1])}
    want = gdn_ops.verify_drafts(**tokens, **arguments)
    for x in tokens.values():
        x[:, 2:] = torch.nan
    assert_same_bits(gdn_ops.verify_drafts(**tokens, **arguments)[:, :2], want[:, :2])
    engine.drafts[1] = {name: x[0] for name, x in tokens.items()}
    engine.state_error = SPLIT_ERROR
    engine.accept([1], [2])
    engine.defer([1])
    engine.flush()


@pytest.mark.parametrize("huge", [1e6, torch.inf])
def test_a_huge_gate_does_not_swamp_later_ones(target, huge):
    engine = Engine(target, ring_size=8, **SMALL)
    engine.defer([0], edit=lambda a, **_: a.fill_(huge))
    engine.defer([0])
    engine.verify([0], 4, edit=lambda a, **_: a[:, 1].fill_(huge))
    engine.accept([0], [4])
    engine.defer([0])
    engine.flush()


def test_one_repeated_key_with_beta_2(target):
    """Each draft reflects the state, so no error fades."""
    engine = Engine(target, ring_size=8, options={"beta_scale": 2.0}, **SMALL)
    engine.state_error = 2 * SPLIT_ERROR  # beta doubles it, but it must not grow with every draft
    engine.weights["A_log"].fill_(-7.0)
    engine.pools["conv_pool"][0, :32] = 1.0
    engine.reload()

    def repeat(qkv, b, **_):
        qkv[..., :32], b[...] = 1.0, 30.0

    for _ in range(3):
        engine.verify([0], 8, edit=repeat)
        engine.accept([0], [8])
    engine.flush()


def test_flush_takes_a_slot_named_many_times_once(target):
    engine = Engine(target, **SMALL)
    engine.defer([0, 2])
    assert engine.flush([2, 1, 2, 2]) == [1, 0, 0, 0]
    assert engine.flush() == [1, 0, 0, 0, 0]


def test_a_flushed_slot_keeps_nothing_of_its_last_request(target):
    engine = Engine(target, **SMALL)
    engine.defer([1])
    sizes, arguments = Sizes.of(**engine.pools), engine.pools | engine.backend
    engine.ring[1, :, : sizes.pending_at] = engine.ring[1, :, sizes.inputs_at :] = torch.nan
    gdn_ops.flush_ring(**arguments, ring=engine.ring)
    for pool in engine.pools.values():
        pool[1] = 0
    engine.reload()
    engine.defer([1])
    engine.verify([1], 2)
    engine.accept([1], [1])
    engine.flush()


def test_garbage_cursors_stay_inside_their_slot(target):
    engine = Engine(target, slots=3, heads=(2, 6), **SMALL)
    sizes, tensors = Sizes.of(**engine.pools), engine.pools | {"ring": engine.ring}
    garbage = torch.tensor([1e30, -5, torch.nan, torch.inf, 3.7, 4, 9, 9, 9, -1, 1e9, torch.nan])
    arguments = tensors | engine.backend | {"indices": engine.integers([1])}
    tokens, drafts = (make_tokens(rows, engine.pools, torch.float32) for rows in [(1,), (1, 3)])
    # Inputs that are finite only in slot 1 expose a stray read, and a stray write changes them.
    for tensor in tensors.values():
        tensor[0] = tensor[2] = torch.nan
    for call in (
        lambda: gdn_ops.deferred_decode_step(**tokens, **engine.weights, **arguments),
        lambda: gdn_ops.verify_drafts(**drafts, **engine.weights, **arguments),
        lambda: gdn_ops.accept_drafts(accepted=engine.integers([8]), **arguments),
        lambda: gdn_ops.flush_ring(**arguments),
    ):
        engine.ring[1, 0, sizes.pending_at : sizes.drafted_at + sizes.HV] = garbage
        assert call().isfinite().all()
        assert all(x[1].isfinite().all() and x[::2].isnan().all() for x in tensors.values())


def test_memory_around_a_padded_pool_keeps_its_bits(target):
    engine = Engine(target, ring_size=1, layout="wide rows", conv_layout="channels last")
    before = {name: whole_memory(x).clone() for name, x in engine.pools.items()}
    engine.step([4])
    engine.defer([4])
    engine.verify([4], 1)
    engine.accept([4], [1])
    engine.flush()
    for name, pool in engine.pools.items():
        before[name].as_strided(pool.shape, pool.stride()).copy_(pool)
        assert_same_bits(whole_memory(pool), before[name])


def test_it_equals_the_three_ops_that_it_fuses(target):
    engine = Engine(target, **SMALL)
    tokens, indices = make_tokens((2,), engine.pools, torch.float32), engine.integers([4, 1])
    conv_pool, pool = (x.clone() for x in engine.pools.values())
    taps, A_log, dt_bias, norm_weight = engine.weights.values()
    mixed = gdn_ops.causal_conv1d_update(tokens["qkv"], conv_pool, indices, taps, **engine.backend)
    q, k, v = mixed.view(2, 1, 4, 16).split([1, 1, 2], 2)
    o = gdn_ops.gated_delta_rule_update(
        q, k, v, tokens["a"], tokens["b"], A_log, dt_bias, pool, indices, **engine.backend
    )
    want = gdn_ops.gated_rms_norm(o, tokens["z"].reshape(o.shape), norm_weight, **engine.backend)
    arguments = tokens | engine.weights | engine.pools | engine.backend
    y, limit = gdn_ops.decode_step(**arguments, indices=indices), 4 * ROUNDING[torch.float32]
    got, want = [y, *engine.pools.values()], [want.view(2, 32), conv_pool, pool]
    torch.testing.assert_close(got, want, rtol=limit, atol=limit)
