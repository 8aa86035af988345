"""The core runs its conv again in the backward, and that changes no bit."""

from functools import partial

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import gdn_ops
from gdn_ops.nn import GatedDeltaNet
from tests.core.support import floats_of, make_core
from tests.harness.compare import assert_same_bits
from tests.harness.targets import CUTE, REFERENCE, TRITON, on

FLOATS = tuple(floats_of(make_core("meta")))


def staged(qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, num_key_heads, **x):
    """The three functions, each with its own autograd."""
    portable = {"backend": x["backend"].replace("cute", "triton")}
    shared = {"cu_seqlens": x["cu_seqlens"], "output_final_state": True}
    conv = (qkv, conv_weight, x["conv_bias"])
    qkv, window = gdn_ops.causal_conv1d(
        *conv, initial_state=x["initial_conv_state"], **shared, **portable
    )
    keys, v = qkv.tensor_split([-z.shape[-1]], -1)
    q, k = keys.unflatten(-1, (2, num_key_heads, -1)).unbind(2)
    v = v.unflatten(-1, (len(A_log), -1))
    gates = {"A_log": A_log, "dt_bias": dt_bias, "l2norm_qk": True, "sigmoid_beta": True}
    o, state = gdn_ops.chunk_gated_delta_rule(
        q, k, v, a, b, initial_state=x["initial_state"], backend=x["backend"], **gates, **shared
    )
    y = gdn_ops.gated_rms_norm(o, z.view_as(o), norm_weight, **portable)
    return y.flatten(-2), window, state


def assert_same_gradients(core, arguments, trained=FLOATS, used=(0, 1, 2), stages=staged):
    leaves = {name: arguments[name].detach().requires_grad_() for name in trained}
    got, want = core(**arguments | leaves), stages(**arguments | leaves)
    assert [x.requires_grad for x in got] == [x.requires_grad for x in want]
    used = [n for n in used if want[n].requires_grad]
    cotangents = [torch.randn_like(want[n]) for n in used]
    got, want = (
        torch.autograd.grad([x[n] for n in used], [*leaves.values()], cotangents, allow_unused=True)
        for x in (got, want)
    )
    assert [x is None for x in got] == [x is None for x in want]
    assert_same_bits(*([x for x in each if x is not None] for each in (got, want)))


def small(dtype=torch.float32):
    return make_core("cpu", (1, 6), (0, 2, 2, 5), dtype=dtype) | {"backend": "reference"}


@on(REFERENCE)
@pytest.mark.parametrize("used", [(0, 1, 2), (0,), (1,), (2,)])
def test_gradients_through_some_results(target, used):
    assert_same_gradients(gdn_ops.gated_delta_core, small(), used=used)


@on(REFERENCE)
@pytest.mark.parametrize("name", FLOATS)
def test_one_argument_needs_a_gradient(target, name):
    assert_same_gradients(gdn_ops.gated_delta_core, small(), [name])


@on(TRITON, CUTE)
def test_gradients_of_the_kernels(target):
    sizes = ((1, 300), (0, 1, 1, 131, 290), (2, 4), (128, 128), torch.bfloat16)
    arguments = make_core(target.device, *sizes) | {"backend": target.backend}
    assert_same_gradients(gdn_ops.gated_delta_core, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_need_not_be_under_the_autocast_of_the_forward(dtype):
    core, stages = map(torch.autocast("cpu", torch.bfloat16), (gdn_ops.gated_delta_core, staged))
    assert_same_gradients(core, small(dtype), stages=stages)


def test_checkpointed():
    core = partial(checkpoint, gdn_ops.gated_delta_core, use_reentrant=False)
    assert_same_gradients(core, small())


def saved_by(call):
    saved = []
    with saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call()
    return saved


def test_only_the_arguments_and_the_output_of_the_rule_are_saved():
    arguments = small()
    arguments |= {name: x.clone().requires_grad_() for name, x in floats_of(arguments).items()}
    given = {x.data_ptr() for x in arguments.values() if torch.is_tensor(x)}
    saved = saved_by(lambda: gdn_ops.gated_delta_core(**arguments))
    assert [x.shape for x in saved if x.data_ptr() not in given] == [(1, 6, 2, 32)]


def test_the_layer_keeps_one_tensor_of_the_size_of_qkv():
    layer = GatedDeltaNet(8, 1, 2, 16, 32)
    saved = saved_by(lambda: layer(torch.randn(1, 5, 8)))
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    assert list(sizes.values()).count(5 * layer.conv_channels * 4) == 1


def test_an_argument_changed_before_the_backward_is_noticed():
    arguments = small()
    y, _, _ = gdn_ops.gated_delta_core(**arguments | {"A_log": torch.zeros(2, requires_grad=True)})
    arguments["conv_weight"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
