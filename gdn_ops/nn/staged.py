"""Decode stage by stage, on a plain `StatePool`: from batch 32 up that beats `decode_step`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gdn_ops.conv import causal_conv1d_update
from gdn_ops.delta_rule import gated_delta_rule_update
from gdn_ops.delta_rule.pool_ops import choose_update_backend
from gdn_ops.nn.state_pool import StatePool

if TYPE_CHECKING:
    from gdn_ops.nn.gated_delta_net import GatedDeltaNet


def decode_in_stages(layer: "GatedDeltaNet", x: Tensor, pool: StatePool, slots: Tensor) -> Tensor:
    if layer.backend == "cute" and not torch.compiler.is_compiling():
        choose_update_backend("cute", pool.recurrent)  # raises now, not after the conv's write
    with torch.no_grad():
        qkv, z, a, b = layer._project(x.unsqueeze(1) if x.dim() == 2 else x)
        qkv = causal_conv1d_update(
            qkv, pool.conv, slots, layer.conv1d.weight.squeeze(1), backend=layer._portable_backend
        )
        o = gated_delta_rule_update(
            *layer._split_heads(qkv),
            a,
            b,
            layer.A_log,
            layer.dt_bias,
            pool.recurrent,
            slots,
            beta_scale=layer.beta_scale,
            backend=layer.backend,
        )
        y = layer._gate_and_project(o, z)
        return y.squeeze(1) if x.dim() == 2 else y
