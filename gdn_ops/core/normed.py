"""The delta rule with the gated norm in the Hopper scan's epilogue, without and with a pool.

The rule's own output never reaches memory, so these private ops have no backward. Callers ask
`fuses_norm`, and otherwise run the rule and the norm in turn.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops._runtime.autocast import autocast_dtype
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_dtype,
    check_finite,
    check_same_device,
    check_same_dtype,
    check_shape,
)
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import with_aligned_rows
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.replay import Launch
from gdn_ops.core.arguments import Heads
from gdn_ops.core.leftovers_triton import launch_norm_leftovers
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.sm90.forward.launch import (
    OutputNorm,
    launch_hopper_forward,
    launch_hopper_prefill,
)
from gdn_ops.delta_rule.ops import choose_chunked_backend
from gdn_ops.delta_rule.pool_arguments import Prefill
from gdn_ops.delta_rule.pool_ops import prefill_op


class NormedRule(NamedTuple):
    gate: Tensor  # [B, T, HV * V]
    weight: Tensor
    eps: float
    activation: Literal["silu", "sigmoid"]
    rule: DeltaRule


class NormedPrefill(NamedTuple):
    gate: Tensor
    weight: Tensor
    eps: float
    activation: Literal["silu", "sigmoid"]
    rule: Prefill


@torch.compiler.assume_constant_result
def _takes_hopper_scan(
    backend: str, device: torch.device, dtype: torch.dtype, K: int, V: int
) -> bool:
    """Exported graphs keep to the public ops, whose schemas last."""
    if torch.compiler.is_exporting() or backend not in ("auto", "cute"):
        return False
    return choose_chunked_backend(backend, device, dtype, K, V) == "cute"


def fuses_norm(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    weight: Tensor,
    heads: Heads,
    backend: str,
    batch_invariant: bool,
) -> bool:
    """For a call without gradients. The batch decides which of two kernels normalises a row."""
    if batch_invariant or a.dim() != 3 or weight.dtype not in FLOAT_DTYPES:
        return False
    if z.dtype != qkv.dtype or autocast_dtype(qkv) not in (None, qkv.dtype):
        return False
    if any(hasattr(x, "__tensor_flatten__") for x in (qkv, z, weight)):  # as a DTensor has
        return False
    return _takes_hopper_scan(backend, qkv.device, qkv.dtype, heads.K, heads.V)


def _check(call: NormedRule | NormedPrefill) -> None:
    rule = call.rule
    rule.check()
    batch, tokens, heads, width = rule.v.shape
    check_shape("gate", call.gate, "B, T, HV * V", (batch, tokens, heads * width))
    check_same_dtype("gate", call.gate, "v", rule.v)
    check_shape("weight", call.weight, "V", (width,))
    check_dtype("weight", call.weight)
    check_same_device("v", rule.v, gate=call.gate, weight=call.weight)
    check_finite("eps", call.eps, at_least=0)
    decay = rule.g if isinstance(rule, DeltaRule) else rule.a
    check_shape("the decay", decay, "B, T, HV", (batch, tokens, heads))


def _choose(call: NormedRule | NormedPrefill) -> str:
    k, v = call.rule.k, call.rule.v
    return choose_chunked_backend("cute", k.device, k.dtype, k.shape[-1], v.shape[-1])


def _output_norm(call: NormedRule | NormedPrefill, gpu: Gpu, launch: Launch) -> OutputNorm:
    gate, weight = with_aligned_rows(call.gate.flatten(0, 1)), with_aligned_rows(call.weight)
    halved = launch.empty(gate, (gpu.sm_count + 2, 2), torch.int32)
    return OutputNorm(gate, weight, halved, call.eps, call.activation == "silu")


@define_op(
    "_normed_delta_rule",
    check=_check,
    choose=_choose,
    fake=lambda call: call.rule.new_outputs(),
    rehearses=("cute",),
    trains_with="gated_delta_core",
)
def normed_rule_op(call: NormedRule, backend: str, launch: Launch) -> tuple[Tensor, Tensor]:
    rule, gpu = call.rule, gpu_of(call.gate.device)
    if rule.state_shape[0] == 0 or rule.v.numel() == 0:  # the norm of zeros is zero
        return launch_hopper_forward(rule, gpu, launch)
    norm = _output_norm(call, gpu, launch)
    output, final_state = launch_hopper_forward(rule, gpu, launch, norm)
    launch_norm_leftovers(output, norm, None, gpu, launch)
    return output, final_state


@define_op(
    "_normed_prefill",
    check=_check,
    choose=_choose,
    fake=lambda call: call.rule.v.new_empty(call.rule.v.shape),
    mutates=("pool",),
    rehearses=("cute",),
    trains_with="gated_delta_core",
)
def normed_prefill_op(call: NormedPrefill, backend: str, launch: Launch) -> Tensor:
    rule, gpu = call.rule, gpu_of(call.gate.device)
    if rule.indices.shape[0] == 0 or rule.v.numel() == 0:
        return prefill_op.run(rule, backend, launch)
    norm, output = _output_norm(call, gpu, launch), launch.empty(rule.v, rule.v.shape)
    pooled = (rule.as_delta_rule(), rule.pool, Routing.of(rule))
    steps = launch_hopper_prefill(*pooled, output, gpu, launch, norm)
    launch_norm_leftovers(output, norm, steps, gpu, launch)
    return output
