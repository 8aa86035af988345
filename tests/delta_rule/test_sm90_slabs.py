"""OLMo's heads on the Hopper forward: fewer keys than a block has room for, and 1.5 slabs of V."""

import pytest
import torch

import gdn_ops
from tests.delta_rule.chunk_support import make_chunk
from tests.delta_rule.prefill_support import assert_prefill_is_right, make_delta_rule
from tests.delta_rule.test_sm90_forward import LONG, checked
from tests.harness.compare import assert_same_bits
from tests.harness.targets import CUTE, SLOWLY_EMULATED, card_of, on

DIMS = (96, 192)


@on(SLOWLY_EMULATED, CUTE)
def test_a_sequence_has_the_same_bits_whole_in_halves_and_in_parts(target):
    arguments = make_chunk(target.device, (1, 500), (0, 500), (1, 1), DIMS, fused=True)
    whole, halves, parts = (checked(target, arguments, sm_count, 6e-3) for sm_count in (1, 4, 8))
    assert_same_bits(halves, whole)
    assert_same_bits(parts, whole)


@on(SLOWLY_EMULATED, CUTE)
def test_ragged_sequences_with_shared_keys_and_transposed_states(target):
    edges = (2, 70, 70, 75, 204)
    arguments = make_chunk(target.device, (1, 210), edges, (2, 4), DIMS, fused=True)
    arguments["initial_state"] = arguments["initial_state"].mT.contiguous().mT
    arguments["k"][:, 80:200] = arguments["k"][:, 80:81].clone()
    arguments["beta"][:, 80:200] = 9.0  # beta is 2, so these chunks are split
    checked(target, arguments, 3, 1e-2)


@on(CUTE)
def test_the_backward_is_the_portable_one(target):
    arguments = make_chunk(target.device, dims=DIMS, fused=True)
    k = arguments["k"].requires_grad_()
    outputs = [
        gdn_ops.chunk_gated_delta_rule(**arguments, backend=x)[0] for x in ("cute", "triton")
    ]
    assert_same_bits(*(torch.autograd.grad(output.sum(), k) for output in outputs))


@on(SLOWLY_EMULATED, CUTE)
def test_segments_carry_all_of_the_history(target):
    arguments = make_chunk(target.device, (1, LONG), (0, LONG), (1, 1), DIMS, fused=True)
    arguments["A_log"].fill_(-12)
    arguments["beta"] -= 4
    checked(target, arguments, 6)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("sm_count", [1, 16])
@pytest.mark.parametrize(
    "pool", [{"layout": "V"}, {"layout": "K", "pool_dtype": torch.bfloat16}], ids=["V", "K"]
)
def test_a_prefill_with_checkpoints_and_a_stepped_sequence(target, pool, sm_count):
    routing = {"cu_seqlens": [3, 553, 555], "indices": [1, 0], "start_positions": [7, 0]}
    routing["checkpoints"] = [[0, 77, 2], [0, 507, 3]]
    shape = {"heads": (1, 1), "dims": DIMS}
    arguments = make_delta_rule(target.device, (1, 560), routing, 5, **shape, **pool)
    with card_of(sm_count):
        assert_prefill_is_right(arguments, "cute")
