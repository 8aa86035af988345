"""Stochastic rounding of bf16 pools."""

import math

import pytest
import torch

import gdn_ops
from tests.core.step_support import make_decaying_step
from tests.harness.compare import assert_same_bits
from tests.harness.targets import INTERPRETER, REFERENCE, TRITON, on


def write_state(writer, arguments, **options):
    """Takes the pool through one token's decay, and one rounding by `writer`."""
    if writer == "step":
        gdn_ops.decode_step(**arguments, stochastic_rounding=True, **options)
        return
    pools = {name: arguments[name] for name in ("conv_pool", "pool")}
    options["ring"] = gdn_ops.new_ring(**pools, size=1)
    gdn_ops.deferred_decode_step(**arguments, **options)
    options["stochastic_rounding"] = True
    if writer == "flush":
        gdn_ops.flush_ring(**pools, **options)
    elif writer == "deferred":
        gdn_ops.deferred_decode_step(**arguments, **options)
    else:
        drafts = {name: arguments[name][:, None] for name in ("qkv", "z", "a", "b")}
        gdn_ops.verify_drafts(**arguments | drafts, **options)


@on(REFERENCE, TRITON)
def test_slow_decay_does_not_stall(target):
    arguments = make_decaying_step(target.device, 1e-3)
    for _ in range(1000):
        gdn_ops.decode_step(**arguments, stochastic_rounding=True, backend=target.backend)
    assert arguments["pool"].float().mean().item() == pytest.approx(math.exp(-1), rel=0.01)


@pytest.mark.parametrize("layout", ["K", "V"])
@pytest.mark.parametrize("writer", ["step", "deferred", "verify", "flush"])
@on(INTERPRETER, TRITON)
def test_kernels_add_the_noise_of_the_reference(target, writer, layout):
    pools = []
    for backend in (target.backend, "reference"):
        torch.manual_seed(1)
        arguments = make_decaying_step(target.device, 2e-3, dims=(128, 80), layout=layout)
        arguments["pool"].normal_()
        write_state(writer, arguments, backend=backend)
        pools.append(arguments["pool"])
    # Where two exps differ in the last bit, one element in 65,536 or so rounds the other way.
    assert (pools[0] != pools[1]).float().mean() < 1e-3


def test_each_call_head_and_seed_has_its_own_noise(target):
    def rounded_up():
        arguments = make_decaying_step(target.device, 2**-9)
        write_state("step", arguments, backend=target.backend)
        assert set(arguments["pool"].unique().tolist()) == {1 - 2**-8, 1.0}
        return arguments["pool"][0] == 1

    first, second = rounded_up(), rounded_up()
    torch.manual_seed(0)
    assert torch.equal(rounded_up(), first)
    assert not torch.equal(first, second) and not torch.equal(first[0], first[1])


def test_values_that_bf16_holds_are_kept(target):
    arguments = make_decaying_step(target.device, 0.0)
    pool = arguments["pool"].normal_()
    pool[0, 0, :, 0], pool[0, 0, 0, 1] = torch.nan, 0.0
    want = pool.clone()
    write_state("step", arguments, backend=target.backend)
    assert_same_bits(pool, want)
