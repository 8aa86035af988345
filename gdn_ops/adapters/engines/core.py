"""An engine's layer between its input projections and its norm: the conv and the delta rule."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import gdn_ops
from gdn_ops.adapters.engines.step import PADDING, Drafts, Step

# By the engines' names for them.
ACTIVATIONS: dict[str | None, Literal["silu", "none"]] = {
    "silu": "silu",
    "swish": "silu",
    None: "none",
}


class Scratch(NamedTuple):
    """Where a verification stores its states, if it must leave the pools alone."""

    conv_pool: Tensor  # [R, C, W - 2 + D], or [R, D, C, W - 1]
    pool: Tensor  # [R * D, HV, K, V]


class Core(NamedTuple):
    """Views of one rank's weights and pools, which the engine may replace between steps."""

    conv_weight: Tensor  # [C, W]
    conv_bias: Tensor | None
    activation: str | None
    A_log: Tensor
    dt_bias: Tensor
    beta_scale: float
    conv_pool: Tensor  # [P, C, W - 1], with more columns if drafts are verified in place
    pool: Tensor  # [P, HV, K, V]
    lower_bound: float | None = None

    def run(
        self, qkv: Tensor, a: Tensor, b: Tensor, step: Step, out: Tensor | None = None
    ) -> Tensor:
        """Take qkv `[T, C]` and raw gates `[T, HV]`, advance the pools, return `[1, T, HV, V]`.

        A decay for each key channel comes as `[T, HV, K]`.
        """
        a = a[None] if a.dim() > b.dim() else a
        windows, columns = self.conv_pool, self.conv_weight.shape[1] - 1
        if windows.shape[2] > columns:
            windows = windows[..., :columns]
        slots, cu_seqlens, fresh, checkpoints = step
        conv = (qkv.unsqueeze(0), windows, slots, self.conv_weight, self.conv_bias)
        rule = (a, b, self.A_log, self.dt_bias, self.pool, slots)
        activation = ACTIVATIONS[self.activation]
        if cu_seqlens is None:
            q, k, v = self._split(gdn_ops.causal_conv1d_update(*conv, activation=activation))
            return gdn_ops.gated_delta_rule_update(
                q, k, v, *rule, beta_scale=self.beta_scale, out=out, lower_bound=self.lower_bound
            )
        routing: dict[str, Any] = {
            "cu_seqlens": cu_seqlens,
            "fresh": fresh,
            "checkpoints": checkpoints,
        }
        q, k, v = self._split(
            gdn_ops.causal_conv1d_prefill(*conv, activation=activation, **routing)
        )
        return gdn_ops.gated_delta_rule_prefill(
            q,
            k,
            v,
            *rule,
            beta_scale=self.beta_scale,
            out=out,
            lower_bound=self.lower_bound,
            **routing,
        )

    def verify(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        drafts: Drafts,
        out: Tensor | None = None,
        scratch: Scratch | None = None,
    ) -> Tensor:
        """As `run`, and store the states after each draft. Dense drafts give `[N, D, HV, V]`."""
        sources, token_slots, conv_slots, cu_seqlens, offsets, parents = drafts
        convolved = gdn_ops.causal_conv1d_verify(
            qkv.view(*token_slots.shape, qkv.shape[1]) if cu_seqlens is None else qkv[None],
            self.conv_pool if scratch is None else scratch.conv_pool,
            conv_slots,
            self.conv_weight,
            self.conv_bias,
            cu_seqlens=cu_seqlens,
            offsets=offsets,
            parents=parents,
            source_pool=None if scratch is None else self.conv_pool,
            sources=None if scratch is None else sources,
            activation=ACTIVATIONS[self.activation],
        )
        a = a.unflatten(0, convolved.shape[:2]) if a.dim() > b.dim() else a
        return gdn_ops.gated_delta_rule_verify(
            *self._split(convolved),
            *(a, b, self.A_log, self.dt_bias, self.pool, sources, token_slots),
            cu_seqlens=cu_seqlens,
            parents=parents,
            token_pool=None if scratch is None else scratch.pool,
            beta_scale=self.beta_scale,
            out=out,
            lower_bound=self.lower_bound,
        )

    def warm_up(self, qkv: Tensor, a: Tensor, b: Tensor) -> None:
        """Compile the kernels of each kind of step. All rows are padding, so no state changes."""
        nowhere = qkv.new_full((1,), PADDING, dtype=torch.int32)
        one, zero = (qkv[:1], a[:1], b[:1]), torch.zeros_like(nowhere)
        self.run(*one, Step(nowhere))
        # On Hopper, a lone sequence would leave out the kernel of the stepped ones.
        two = nowhere.repeat(2)
        prefill = Step(two, nowhere.new_tensor([0, 1, len(qkv)]), fresh=two < 0)
        self.run(qkv, a, b, prefill)
        self.run(qkv, a, b, prefill.with_checkpoints(zero.repeat(2), two))
        if (count := self.conv_pool.shape[2] - self.conv_weight.shape[1] + 2) > 1:
            token_slots, edges = nowhere.repeat(1, count), nowhere.new_tensor([0, 1])
            self.verify(*one, Drafts(nowhere, token_slots, nowhere, edges, zero.long()))

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (B, T, C), (_, HV, K, V) = qkv.shape, self.pool.shape
        H = (C - HV * V) // (2 * K)
        if K == V:  # each view costs the host microseconds, and this makes two fewer
            q, k, v = qkv.view(B, T, C // K, K).split_with_sizes((H, H, HV), 2)
            return q, k, v
        q, k, v = qkv.split_with_sizes((H * K, H * K, HV * V), -1)
        return q.view(B, T, H, K), k.view(B, T, H, K), v.view(B, T, HV, V)
