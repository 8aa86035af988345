"""`gdn::gated_delta_core`: the conv, the delta rule and the gated norm in turn.

It is a composite of those three ops. Export keeps it as one node, while autograd, fake tensors and
Inductor see the three, so it needs no backward op or fake of its own and hides no Triton kernel.
"""

from typing import Any

import torch
from torch import Tensor

import gdn_ops.norm.ops  # noqa: F401
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops.core.arguments import SCHEMA, Core, Heads
from gdn_ops.core.autograd import mix
from gdn_ops.delta_rule.chunked.sm90.forward.launch import obstacle_for


def _portable_backend(call: Core, heads: Heads) -> str:
    """That of the stages without a CuTe DSL kernel. A "cute" that cannot run raises here."""
    if call.backend != "cute":
        return call.backend
    device = call.qkv.device
    obstacle = obstacle_for(call.qkv.dtype, heads.K, heads.V, gpu_of(device))
    choose_backend("cute", device, obstacle)
    return "triton"


def _run_stages(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Core(*arguments)
    heads = call.check()
    portable = _portable_backend(call, heads)
    o, conv_state, state = mix(call, heads, portable)
    gate = call.z.unflatten(-1, (heads.HV, heads.V))
    y = torch.ops.gdn.gated_rms_norm.default(
        o, gate, call.norm_weight, call.norm_eps, call.gate_activation, portable
    )
    return y.flatten(-2), conv_state, state


torch.library.define(
    "gdn::gated_delta_core",
    f"({SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("gdn::gated_delta_core", "CompositeImplicitAutograd", _run_stages)
