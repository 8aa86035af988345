"""Bad input to the step ops is refused by name, before anything is written."""

import pytest
import torch

import gdn_ops
from tests.core.step_support import make_step
from tests.harness.compare import assert_same_bits

POOLS = ("conv_pool", "pool", "ring")


def call_of(function):
    rows = (3, 2) if function is gdn_ops.verify_drafts else (3,)
    arguments = make_step("cpu", rows, ring={"pending": 1, "drafted": 2}, bias=True)
    if function is gdn_ops.decode_step:
        del arguments["ring"]
    elif function in (gdn_ops.accept_drafts, gdn_ops.flush_ring):
        arguments = {name: arguments[name] for name in (*POOLS, "indices")}
    if function is gdn_ops.accept_drafts:
        arguments["accepted"] = torch.tensor([0, 1, 2])
    return arguments


def assert_refused(function, name, change, error, message):
    arguments = call_of(function)
    pools = [arguments[pool] for pool in POOLS if pool in arguments]
    before = [pool.clone() for pool in pools]
    arguments[name] = change(arguments[name]) if callable(change) else change
    with pytest.raises(error, match=message):
        function(**arguments)
    assert_same_bits(pools, before)


def for_faults(*faults):
    return pytest.mark.parametrize(("name", "change", "error", "message"), faults)


STEPS = [gdn_ops.decode_step, gdn_ops.deferred_decode_step, gdn_ops.verify_drafts]
RING_FUNCTIONS = [*STEPS[1:], gdn_ops.accept_drafts, gdn_ops.flush_ring]


@for_faults(
    ("qkv", lambda x: x[..., 1:], ValueError, r"qkv must have shape \[N, (T, )?C\] = "),
    ("qkv", None, TypeError, "qkv must be a tensor, got NoneType"),
    ("z", lambda x: x[1:], ValueError, r"z must have shape \[N, (T, )?HV \* V\]"),
    ("a", torch.Tensor.double, TypeError, "a must have dtype"),
    ("b", lambda x: x.to("meta"), ValueError, "b must be on the device of pool"),
    ("conv_weight", lambda x: x[:, :2], ValueError, r"conv_weight .* \[160, 3 or 4\] to match"),
    ("conv_bias", lambda x: x[1:], ValueError, "conv_bias must have shape"),
    ("A_log", lambda x: x.requires_grad_(), ValueError, "A_log requires grad"),
    ("dt_bias", lambda x: x[None], ValueError, "dt_bias must have shape"),
    ("norm_weight", lambda x: x.repeat(2), ValueError, "norm_weight must have shape"),
    ("scale", float("nan"), ValueError, "scale must be finite"),
    ("beta_scale", float("inf"), ValueError, "beta_scale must be finite"),
    ("norm_eps", -1.0, ValueError, "norm_eps must be finite and at least 0"),
    ("gate_activation", None, TypeError, "gate_activation must be a string, got NoneType"),
    ("gate_activation", "relu", ValueError, "gate_activation must be one of"),
    ("stochastic_rounding", True, TypeError, "pool must have dtype torch.bfloat16 for stoch"),
    ("stochastic_rounding", "no", TypeError, "stochastic_rounding must be a bool"),
)
@pytest.mark.parametrize("function", STEPS)
def test_tokens_weights_and_options(function, name, change, error, message):
    assert_refused(function, name, change, error, message)


@for_faults(
    ("conv_pool", lambda x: x[:, 16:], ValueError, r"conv_pool must have shape \[P, 2 \* H"),
    ("conv_pool", lambda x: x[1:], ValueError, r"conv_pool .* = \[5, 2, 32, 48\] of pool"),
    ("pool", lambda x: x[..., :40], ValueError, "pool must have a head size"),
    ("pool", lambda x: x[:1].expand(x.shape), ValueError, "pool must not be an expanded"),
    ("ring", lambda x: x[1:], ValueError, "ring must have the shape that new_ring gives"),
    ("ring", lambda x: x[:, ::2], ValueError, "ring must have dense slots"),
    ("ring", torch.Tensor.bfloat16, TypeError, "ring must have dtype torch.float32"),
    ("ring", None, TypeError, "ring must be a tensor"),
    ("indices", torch.Tensor.float, TypeError, "indices must have dtype"),
    ("backend", "cute", ValueError, "backend 'cute'"),
)
@pytest.mark.parametrize("function", RING_FUNCTIONS)
def test_pools(function, name, change, error, message):
    assert_refused(function, name, change, error, message)


@pytest.mark.parametrize(("drafts", "size"), [(0, 4), (5, 4), (9, 16)])
def test_number_of_drafts(drafts, size):
    with pytest.raises(ValueError, match=f"ring's size, {size}, got T = {drafts}"):
        gdn_ops.verify_drafts(**make_step("cpu", (3, drafts), ring={"size": size}))


def test_accepted_has_a_count_for_each_index():
    assert_refused(gdn_ops.accept_drafts, "accepted", lambda x: x[1:], ValueError, "accepted must")


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (17, ValueError), (8.0, TypeError)])
def test_ring_size(size, error):
    arguments = make_step("cpu")
    with pytest.raises(error, match=f"size must be .*, got {size}|got float"):
        gdn_ops.new_ring(arguments["conv_pool"], arguments["pool"], size)


@pytest.mark.parametrize("function", [STEPS[0], *RING_FUNCTIONS])
def test_a_wrong_index_is_named(function):
    function(**call_of(function) | {"indices": torch.tensor([-1, 4, -9])})
    assert_refused(function, "indices", torch.tensor([0, 5, 1]), ValueError, r"indices\[1\]")
    if function is not gdn_ops.flush_ring:
        assert_refused(function, "indices", torch.tensor([1, 0, 1]), ValueError, "must differ")
