"""Autocast casts q, k and v as it does for SDPA, and nothing else."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

import gdn_ops
from tests.delta_rule.recurrent_support import make_update
from tests.every_op.calls import arguments_of, for_cases, mutated_names, op_of, tensors_in
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_same_bits

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RULES = (
    "chunk_gated_delta_rule",
    "recurrent_gated_delta_rule",
    "gated_delta_rule_prefill",
    "gated_delta_rule_update",
    "gated_delta_rule_verify",
)


def in_fp32(arguments):
    """But for pools, whose dtype other arguments must suit."""
    floats = [name for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]
    return arguments | {name: arguments[name].float() for name in floats if "pool" not in name}


def results_pools_and_gradients(case, device, call):
    arguments = in_fp32(arguments_of(case, device))
    if case.op in RULES:
        arguments["v"] = arguments["v"].half()
    leaves = [arguments[name].requires_grad_() for name in case.differentiable]
    results = [x for x in tensors_in(call(**arguments)) if x.numel()]
    if leaves:
        outputs = [x for x in results if x.requires_grad]
        results += torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])
    return results + [arguments[name] for name in mutated_names(case)]


@pytest.mark.parametrize("device", DEVICES)
@for_cases("cpu", lambda case: case.op in RULES)
def test_the_delta_rule_casts_only_q_k_and_v(case, device):
    def by_hand(**arguments):
        return op_of(case)(**arguments | {name: arguments[name].bfloat16() for name in "qkv"})

    want = results_pools_and_gradients(case, device, by_hand)
    defaults = {"pool": None} if case.op == "gated_delta_rule_verify" else {}
    for call in (op_of(case), partial(getattr(gdn_ops, case.op), **defaults)):
        under_autocast = torch.autocast(device, torch.bfloat16)(call)
        assert_same_bits(results_pools_and_gradients(case, device, under_autocast), want)


@for_cases("cpu", lambda case: case.op not in (*RULES, "gated_delta_core") and case.op[0] != "_")
def test_other_ops_and_pages_are_left_alone(case):
    want = results_pools_and_gradients(case, "cpu", op_of(case))
    under_autocast = torch.autocast("cpu", torch.bfloat16)(op_of(case))
    assert_same_bits(results_pools_and_gradients(case, "cpu", under_autocast), want)


def attend(q, k, v):
    return gdn_ops.gqa_attention(q, k, v, gate=q, causal=True)[0]


def delta_rule(q, k, v):
    g = q.new_full(q.shape[:3], -0.1)
    return gdn_ops.chunk_gated_delta_rule(q, k, v, g, -g, l2norm_qk=True)[0]


def mixed(device):
    q, k, v = torch.randn(3, 2, 5, 2, 16, device=device)
    return q, k, v.bfloat16()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_casts_as_sdpa(device, dtype):
    inputs = mixed(device)
    with torch.autocast(device, dtype):
        got = attend(*inputs)
        assert got.dtype == torch.nn.functional.scaled_dot_product_attention(*inputs).dtype
    assert_same_bits(got, attend(*(x.to(dtype) for x in inputs)))


@pytest.mark.parametrize("device", DEVICES)
def test_queries_take_the_dtype_of_the_pages(device):
    q, k, v = mixed(device)
    table = torch.tensor([[1], [0]], device=device)
    pages = {"k": k.half(), "v": v.half(), "page_table": table, "key_lengths": table[:, 0] + 2}
    with torch.autocast(device, torch.bfloat16):
        got = gdn_ops.gqa_attention(q, **pages)
    assert_same_bits(got, gdn_ops.gqa_attention(q.half(), **pages))


@pytest.mark.parametrize("function", [attend, delta_rule])
def test_only_the_autocast_of_the_tensors_device_counts(function):
    with FakeTensorMode():
        with torch.autocast("cpu"), pytest.raises(TypeError, match="v must have the dtype of q"):
            function(*mixed("cuda"))
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would want a GPU
        try:
            q, k, v = mixed("cuda")
            assert function(q, k, v).dtype == torch.float16
            assert torch.ops.gdn.gqa_attention(q, k, v)[0].dtype == torch.float16
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("function", [attend, delta_rule])
def test_tracers_and_transforms_cast_too(function):
    under_autocast = torch.autocast("cpu", torch.bfloat16)(function)

    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            with torch.autocast("cpu", torch.bfloat16):
                return function(q, k, v)

    inputs = tuple(x.requires_grad_() for x in mixed("cpu"))
    want = under_autocast(*inputs)
    gradients = torch.autograd.grad(want, inputs, want)
    got, pull_back = torch.func.vjp(under_autocast, *inputs)
    assert_same_bits((got, pull_back(want)), (want, gradients))
    assert_same_bits(torch.vmap(under_autocast)(*(x[None] for x in inputs))[0], want)
    assert_same_bits(torch.compile(Module(), backend="aot_eager", fullgraph=True)(*inputs), want)
    program = torch.export.export(Module(), inputs)
    for each in (program, program.run_decompositions()):
        assert_same_bits(each.module()(*inputs), want)


def test_what_autocast_cannot_cast_is_still_refused_by_name():
    q, k, v = mixed("cpu")
    with torch.autocast("cpu"):
        with pytest.raises(TypeError, match="k must be a tensor"):
            attend(q, None, v)
        with pytest.raises(TypeError, match="k must have the dtype of q"):
            attend(q, k.double(), v)


def test_a_replay_neither_skips_nor_keeps_a_cast():
    arguments = make_update("cpu")
    update = partial(gdn_ops.gated_delta_rule_update, **arguments)
    own = arguments["v"].dtype
    with logged_launches() as log:
        for dtype in (None, torch.bfloat16, torch.float16, torch.bfloat16, None):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                calls = [log.call(update) for _ in range(3)]
            assert [result.dtype for _, result, _ in calls] == [dtype or own] * 3
            assert calls[-1][0] and arguments["pool"].data_ptr() in log.entries[0].arguments
