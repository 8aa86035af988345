"""The mixers with a decay for each key channel (KDA), in Kimi Linear's layout and in Ling's."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from gdn_ops.adapters.transformers._core import Projections, Sizes, UnfusedCore
from gdn_ops.adapters.transformers._delta_net import DeltaNet
from gdn_ops.nn.conversion import lower_bound_of


class ChannelDeltaNet(DeltaNet):
    """Its decay comes from a module of its own, `forget_gate`."""

    _settings = ("num_heads", "head_dim", "qkv_dim")
    _norm_name, _out_name = "o_norm", "o_proj"
    # Each of these two gates is a chain of projections.
    _decay_projections: tuple[str, ...]  # in `forget_gate`
    _norm_projections: tuple[str, ...]

    @classmethod
    def _children(cls) -> set[str]:
        return super()._children() | {"forget_gate"}

    @property
    def _lower_bound(self) -> float | None:
        return lower_bound_of(self.forget_gate)

    def _sizes(self: Any) -> Sizes:
        return Sizes(self.num_heads, self.num_heads, self.head_dim, self.head_dim)

    def _gate_parameters(self: Any) -> tuple[Tensor, Tensor]:
        gate = self.forget_gate
        return gate.A_log.flatten(), gate.dt_bias  # Kimi Linear's A_log is [1, 1, H, 1]

    def _project(self: Any, x: Tensor) -> Projections:
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
        if self._can_fuse():
            a = _chain(self.forget_gate, self._decay_projections, x)
            a = a.unflatten(-1, (self.num_heads, self.head_dim))
        else:
            a = self.forget_gate(x)
        return Projections(qkv, _chain(self, self._norm_projections, x), a, self.b_proj(x))

    def _can_fuse(self: Any) -> bool:
        return super()._can_fuse() and self._is_stock(self.forget_gate)  # type: ignore[misc]

    def _unfused_core(self) -> UnfusedCore:
        return UnfusedCore(self, {})

    def _call_norm(self, o: Tensor, z: Tensor) -> Tensor:
        return self._gated_norm(o, z.reshape(o.shape)).flatten(-2)

    @force_accelerate_hooks("forget_gate")
    def _run_fused(self, x: Projections, cache: Cache | None, cu_seqlens: Tensor | None) -> Tensor:
        return super()._run_fused(x, cache, cu_seqlens)


class KimiDeltaNet(ChannelDeltaNet):
    _decay_projections, _norm_projections = ("f_a_proj", "f_b_proj"), ("g_a_proj", "g_b_proj")
    _projections = ("q_proj", "k_proj", "v_proj", "b_proj", *_norm_projections)

    def _widths(self: Any) -> tuple[int, ...]:
        return 3 * (self.qkv_dim,) + (self.num_heads, self.head_dim, self.qkv_dim)


class LingDeltaNet(ChannelDeltaNet):
    _decay_projections, _norm_projections = ("f_proj",), ("g_proj",)
    _projections = ("q_proj", "k_proj", "v_proj", "b_proj", *_norm_projections)

    def _widths(self: Any) -> tuple[int, ...]:
        return 3 * (self.qkv_dim,) + (self.num_heads, self.qkv_dim)


def _chain(owner: Any, names: tuple[str, ...], x: Tensor) -> Tensor:
    for name in names:
        x = getattr(owner, name)(x)
    return x
