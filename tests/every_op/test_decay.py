"""Every op that writes a 16-bit pool lets it decay, by default and with the same bits each time."""

import math

import pytest
import torch

import gdn_ops
from tests.core.step_support import make_decaying_step
from tests.delta_rule.recurrent_support import make_pool, make_update
from tests.harness.compare import assert_same_bits
from tests.harness.targets import CUTE, INTERPRETER, REFERENCE, SLOWLY_EMULATED, TRITON, on

MORE_TARGETS = [SLOWLY_EMULATED, CUTE]
SIZES = {"heads": (1, 1), "dims": (128, 128)}
RULE_WRITERS = ("update", "token slots", "stepped prefill", "chunked prefill")
WRITERS = (*RULE_WRITERS, "step", "deferred", "verify", "flush")
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def decaying(writer, pool, rate, backend, indices=(0,)):
    """A function that takes those slots through a decay of exp(-rate), and one rounding."""
    if writer in RULE_WRITERS:
        tokens = 16 if writer == "chunked prefill" else 1
        rule = make_update(pool.device, (len(indices), tokens), indices, **SIZES) | {"pool": pool}
        for name, value in {"a": 32, "dt_bias": 0, "b": -torch.inf}.items():
            rule[name].fill_(value)
        rule["A_log"].fill_(rate / 32 / tokens).log_()
        if writer == "token slots":
            slots = rule.pop("indices")
            drafts = {"sources": slots, "token_slots": slots[:, None], "backend": backend}
            return lambda: gdn_ops.gated_delta_rule_verify(**rule, **drafts)
        op = "gated_delta_rule_update" if writer == "update" else "gated_delta_rule_prefill"
        return lambda: getattr(gdn_ops, op)(**rule, backend=backend)

    step = make_decaying_step(pool.device, rate, **SIZES) | {"pool": pool, "backend": backend}
    if writer == "step":
        return lambda: gdn_ops.decode_step(**step)
    pools = {"conv_pool": step["conv_pool"], "pool": pool}
    drafts = step | {name: step[name][:, None] for name in ("qkv", "z", "a", "b")}

    def run():
        ring = gdn_ops.new_ring(**pools, size=1)
        gdn_ops.deferred_decode_step(**step, ring=ring)
        if writer == "flush":
            gdn_ops.flush_ring(**pools, ring=ring, backend=backend.replace("cute", "triton"))
        elif writer == "deferred":
            gdn_ops.deferred_decode_step(**step, ring=ring)
        else:
            gdn_ops.verify_drafts(**drafts, ring=ring)

    return run


def new_pool(device, dtype, layout="V", slots=1):
    return make_pool((slots, 1, 128, 128), layout, dtype, device)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.bfloat16, "V"), (torch.float16, "K")], ids=str
)
def test_a_tenth_of_the_last_place_decays_without_bias(target, writer, dtype, layout):
    rate = 0.05 * torch.finfo(dtype).eps  # just below 1, the last place is half of that
    pool = new_pool(target.device, dtype, layout).fill_(1)
    step = decaying(writer, pool, rate, target.backend)
    for _ in range(3):
        step()
    assert -pool.double().mean().log().item() == pytest.approx(3 * rate, rel=0.03)
    assert (pool < 1).float().mean() > 0.13, "the same noise would move one tenth three times"


@on(REFERENCE, TRITON, CUTE)
@pytest.mark.parametrize(
    ("dtype", "rate"), [(torch.bfloat16, 1e-3), (torch.bfloat16, 2e-5), (torch.float16, 1e-4)]
)
def test_a_thousand_equal_steps_never_stall(target, dtype, rate):
    pool = new_pool(target.device, dtype).fill_(1)
    step = decaying("update", pool, rate, target.backend)
    for _ in range(1000):
        step()
    assert -pool.double().mean().log().item() == pytest.approx(1000 * rate, rel=0.02)
    assert (pool.double() / math.exp(-1000 * rate) - 1).std() < 16 * torch.finfo(dtype).eps


@pytest.mark.parametrize("writer", ["update", "chunked prefill"])
def test_the_bits_depend_on_neither_slot_nor_batch_nor_generator(target, writer):
    pool = new_pool(target.device, torch.bfloat16, slots=3)
    pool[1:] = pool[0]
    alone, batched = (decaying(writer, pool, 1e-3, target.backend, x) for x in ([1], [2, -1, 0]))
    generator = torch.get_rng_state()
    alone()
    batched()
    assert_same_bits(pool, pool[:1].expand_as(pool))
    assert torch.equal(torch.get_rng_state(), generator)


@both_dtypes
def test_values_that_the_dtype_holds_are_kept_and_nan_stays_nan(target, dtype):
    pool = new_pool(target.device, dtype)
    pool[0, 0, :, 0], pool[0, 0, 0, 1], pool[0, 0, 1, 1] = torch.nan, 0.0, 2**-24
    want = pool.clone()
    decaying("update", pool, 0.0, target.backend)()
    assert_same_bits(pool, want)


@on(INTERPRETER, SLOWLY_EMULATED)
def test_noise_does_not_carry_out_of_the_nan_of_a_gpu(target):
    pool = new_pool("cpu", torch.bfloat16)
    rule = make_update("cpu", (1, 1), (0,), dtype=torch.float32, **SIZES) | {"pool": pool}
    rule["v"].view(torch.int32).fill_(0x7FFFFFFF)
    gdn_ops.gated_delta_rule_update(**rule, backend=target.backend)
    assert pool.isnan().all()
