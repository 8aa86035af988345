"""`gdn::gated_delta_core`: the conv, the delta rule and the gated norm in turn.

It is a composite of those three ops. Export keeps it as one node, while autograd, fake tensors and
Inductor see the three, so it needs no backward or fake of its own and hides no Triton kernel.
"""

from typing import Any

import torch
from torch import Tensor

import gdn_ops.chunk.ops
import gdn_ops.conv.ops
import gdn_ops.norm.ops  # noqa: F401
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.hopper.launch import hopper_obstacle
from gdn_ops.core.arguments import SCHEMA, Core, Heads


def _delta_rule(call: Core, heads: Heads, qkv: Tensor) -> DeltaRule:
    return DeltaRule(
        *heads.split(qkv),
        g=call.a,
        beta=call.b,
        scale=call.scale,
        initial_state=call.initial_state,
        cu_seqlens=call.cu_seqlens,
        A_log=call.A_log,
        dt_bias=call.dt_bias,
        output_final_state=call.output_final_state,
        l2norm_qk=True,
        sigmoid_beta=True,
        beta_scale=call.beta_scale,
    )


def _portable_backend(call: Core, heads: Heads) -> str:
    """That of the stages without a CuTe DSL kernel. A "cute" that cannot run raises here."""
    if call.backend != "cute":
        return call.backend
    device = call.qkv.device
    # The conv keeps the shape and dtype of qkv.
    obstacle = hopper_obstacle(_delta_rule(call, heads, call.qkv), gpu_of(device))
    choose_backend("cute", device, obstacle)
    return "triton"


def _run_stages(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, ops = Core(*arguments), torch.ops.gdn
    heads = call.check()
    portable = _portable_backend(call, heads)
    qkv, conv_state = ops.causal_conv1d.default(
        call.qkv,
        call.conv_weight,
        call.conv_bias,
        call.initial_conv_state,
        call.cu_seqlens,
        output_final_state=call.output_final_state,
        backend=portable,
    )
    o, state = ops.chunk_gated_delta_rule.default(
        *_delta_rule(call, heads, qkv), call.backend, call.batch_invariant
    )
    gate = call.z.unflatten(-1, (heads.HV, heads.V))
    y = ops.gated_rms_norm.default(
        o, gate, call.norm_weight, call.norm_eps, call.gate_activation, portable
    )
    return y.flatten(-2), conv_state, state


torch.library.define(
    "gdn::gated_delta_core",
    f"({SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("gdn::gated_delta_core", "CompositeImplicitAutograd", _run_stages)
