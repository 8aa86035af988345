import functools
import sys
import types
from unittest import mock

import pytest
import torch

import gdn_ops
from gdn_ops.adapters import sglang
from tests.delta_rule.recurrent_support import assert_update_is_right, make_update
from tests.harness.compare import assert_same_bits
from tests.harness.signatures import signature
from tests.harness.targets import CUTE, REFERENCE, on

cutedsl_update = sglang.cutedsl_fused_sigmoid_gating_delta_rule_update
triton_update = sglang.fused_sigmoid_gating_delta_rule_update
both = pytest.mark.parametrize("update", [cutedsl_update, triton_update], ids=["cutedsl", "triton"])


def call(update, pool, indices, l2norm_qk=True, flat=False, **arguments):
    """An adapter under the names of `gdn_ops.gated_delta_rule_update`."""
    return update(
        **{"softplus_beta": 1.0, "softplus_threshold": 20.0, **arguments},
        initial_state_source=pool.view(-1) if flat else pool,
        initial_state_indices=indices,
        use_qk_l2norm_in_kernel=l2norm_qk,
    )


def test_signatures_are_sglang_s():
    assert sglang.fwd_recompute_w_u is sglang.recompute_w_u_fwd
    assert signature(sglang.recompute_w_u_fwd) == "k, v, beta, g_cumsum, A, cu_seqlens"
    assert signature(cutedsl_update) == (
        "A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, "
        "cu_seqlens=None, scale=None, use_qk_l2norm_in_kernel=True, softplus_beta=1.0, "
        "softplus_threshold=20.0, state_v_first=None"
    )
    assert signature(triton_update) == (
        "A_log, a, dt_bias, softplus_beta, softplus_threshold, q, k, v, b, initial_state_source, "
        "initial_state_indices, scale=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, "
        "is_kda=False, state_v_first=None"
    )


@on(REFERENCE, CUTE)
@both
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("rows, edges", [((3, 1), None), ((1, 3), None), ((1, 3), (0, 1, 2, 3))])
def test_layouts(target, update, flat, rows, edges):
    arguments = make_update(target.device, rows, indices=(2, -1, 0), edges=edges)
    arguments |= {name: arguments[name].flatten(0, 1) for name in "ab"}
    assert_update_is_right(functools.partial(call, update, flat=flat), arguments)


@both
def test_every_argument_takes_effect(update):
    arguments = make_update("cpu", rows=(1, 6), edges=(0, 4, 4, 6))
    arguments |= {"scale": 0.3, "l2norm_qk": False, "softplus_beta": 2.0, "softplus_threshold": 0.5}
    assert_update_is_right(functools.partial(call, update), arguments)


@both
@pytest.mark.parametrize("flat", [False, True])
def test_a_pool_with_v_first(update, flat):
    def transposed(pool, **arguments):
        return call(update, pool.mT, flat=flat, state_v_first=True, **arguments)

    assert_update_is_right(transposed, make_update("cpu", layout="K"))


@both
@pytest.mark.parametrize("version", ["0.5.10rc0", "0.5.10.post1", "1.0.1"])
def test_the_layout_must_be_named_beside_an_sglang_that_transposes_it(update, version, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", types.SimpleNamespace(__version__=version))
    with pytest.raises(ValueError, match=f"state_v_first must be given beside SGLang {version}"):
        call(update, **make_update("cpu"))
    assert_update_is_right(functools.partial(call, update, state_v_first=False), make_update("cpu"))
    sys.modules["sglang"].__version__ = "0.5.9.post2"
    assert_update_is_right(functools.partial(call, update), make_update("cpu"))


def test_cutedsl_takes_cu_seqlens_beside_batched_input():
    arguments = make_update("cpu", edges=(0, 1, 2, 3))
    assert_update_is_right(functools.partial(call, cutedsl_update), arguments)


@on(CUTE)
def test_cutedsl_serves_sglang_s_call_without_triton(target):
    arguments = make_update("cuda", rows=(1, 3), edges=(0, 1, 2, 3))
    with mock.patch("triton.runtime.jit.JITFunction.run", side_effect=AssertionError):
        assert_update_is_right(functools.partial(call, cutedsl_update), arguments)


@both
@pytest.mark.parametrize("shape", [(10, 32, 48), (2 * 32 * 48 + 1,)])
def test_other_pool_shapes_are_refused(update, shape):
    with pytest.raises(ValueError, match="^initial_state_source"):
        call(update, **make_update("cpu") | {"pool": torch.zeros(shape)})


@pytest.mark.parametrize("shape", [(3, 1, 2, 32), (3, 1, 64), (3, 2, 32), (3, 64)])
def test_a_decay_per_channel(shape):
    def kda(a, A_log, **arguments):
        gates = {"a": a.view(shape), "A_log": A_log.view(1, 1, -1, 1)}
        return call(triton_update, **gates, **arguments, is_kda=True)

    gates = {"a": torch.randn(3, 1, 2, 32).bfloat16(), "dt_bias": torch.randn(64)}
    assert_update_is_right(kda, make_update("cpu") | gates)
    with pytest.raises(ValueError, match="^is_kda must be True"):
        call(triton_update, **make_update("cpu") | gates)
    with pytest.raises(ValueError, match="^a must have shape .* with is_kda"):
        call(triton_update, **make_update("cpu"), is_kda=True)


@both
def test_updates_compile_and_export_with_a_flat_pool(update):
    class Call(torch.nn.Module):
        def forward(self, arguments):
            return call(update, flat=True, **arguments)

    example = make_update("cpu", rows=(1, 3), edges=(0, 1, 2, 3))
    shapes = torch.export.AdditionalInputs()
    other = make_update("cpu", rows=(1, 4), indices=(6, 1, -1, 0), slots=7, edges=range(5))
    for arguments in (example, other):
        shapes.add((arguments,))
    exported = torch.export.export(Call(), (example,), dynamic_shapes=shapes).module()
    assert_update_is_right(lambda **arguments: exported(arguments), other)
    compiled = torch.compile(Call(), fullgraph=True, dynamic=True)
    assert_update_is_right(lambda **arguments: compiled(arguments), other)


@pytest.mark.parametrize("cu_seqlens", [None, torch.tensor([0, 5, 70])])
def test_recompute_w_u_is_the_op_and_compiles(cu_seqlens):
    shapes = [(1, 16), (2, 32), (2,), (2,), (2, 64)]
    inputs = [torch.rand(1, 70, *shape) for shape in shapes]
    compiled = torch.compile(sglang.recompute_w_u_fwd, backend="aot_eager", fullgraph=True)
    want = gdn_ops.recompute_w_u(*inputs, cu_seqlens=cu_seqlens)
    assert_same_bits(compiled(*inputs, cu_seqlens), want)


@both
def test_beside_sglang_rows_that_share_its_dummy_slot_are_padding(update, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", types.SimpleNamespace(__version__="0.5.9"))
    arguments = make_update("cpu", indices=(-1, 2, -1))

    def padded_with_slot_0(indices, **rest):
        return call(update, indices=indices.clamp(min=0), **rest)

    assert_update_is_right(padded_with_slot_0, arguments)
    assert_update_is_right(functools.partial(call, update), make_update("cpu", indices=(0, 2, 1)))
