"""An engine's layer between its input projections and its norm: the conv and the delta rule."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

import gdn_ops
from gdn_ops.adapters.engines.step import PADDING, Step

# By the engines' names for them.
ACTIVATIONS: dict[str | None, Literal["silu", "none"]] = {
    "silu": "silu",
    "swish": "silu",
    None: "none",
}


class Core(NamedTuple):
    """Views of one rank's weights and pools, which the engine may replace between steps."""

    conv_weight: Tensor  # [C, W]
    conv_bias: Tensor | None
    activation: str | None
    A_log: Tensor
    dt_bias: Tensor
    beta_scale: float
    conv_pool: Tensor  # [P, C, W - 1]
    pool: Tensor  # [P, HV, K, V]

    def run(self, qkv: Tensor, a: Tensor, b: Tensor, step: Step) -> Tensor:
        """Take qkv `[T, C]` and raw gates `[T, HV]`, advance the pools, return `[1, T, HV, V]`."""
        conv = (qkv[None], self.conv_pool, step.slots, self.conv_weight, self.conv_bias)
        rule = (a, b, self.A_log, self.dt_bias, self.pool, step.slots)
        activation = ACTIVATIONS[self.activation]
        if step.cu_seqlens is None:
            q, k, v = self._split(gdn_ops.causal_conv1d_update(*conv, activation=activation))
            return gdn_ops.gated_delta_rule_update(q, k, v, *rule, beta_scale=self.beta_scale)
        routing = step.prefill_keywords()
        q, k, v = self._split(
            gdn_ops.causal_conv1d_prefill(*conv, activation=activation, **routing)
        )
        return gdn_ops.gated_delta_rule_prefill(
            q, k, v, *rule, beta_scale=self.beta_scale, **routing
        )

    def warm_up(self, qkv: Tensor, a: Tensor, b: Tensor) -> None:
        """Compile the kernels of each kind of step. All rows are padding, so no state changes."""
        nowhere = qkv.new_full((1,), PADDING, dtype=torch.int32)
        self.run(qkv[:1], a[:1], b[:1], Step(nowhere))
        cu_seqlens = nowhere.new_tensor([0, len(qkv)])
        prefill = Step(nowhere, cu_seqlens, fresh=nowhere < 0)
        self.run(qkv, a, b, prefill)
        self.run(qkv, a, b, prefill.with_checkpoints(torch.zeros_like(nowhere), nowhere))

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (_, T, C), (_, HV, K, V) = qkv.shape, self.pool.shape
        H = (C - HV * V) // (2 * K)
        q, k, v = qkv.split_with_sizes((H * K, H * K, HV * V), -1)
        return q.view(1, T, H, K), k.view(1, T, H, K), v.view(1, T, HV, V)
