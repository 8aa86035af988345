"""The models' `linear_attn`: their own projections around our core, on transformers' cache."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from gdn_ops import decode_step, gated_delta_core
from gdn_ops._runtime.checks import check_choice
from gdn_ops.adapters.transformers._packing import find_samples, last_samples
from gdn_ops.adapters.transformers._subclass import Patched
from gdn_ops.nn import GatedDeltaNet


class Batch(NamedTuple):
    """What the text model has worked out for all its mixers."""

    cu_seqlens: Tensor | None
    real: Tensor | None  # [B, T], false at padding


class Projections(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor


class Core(NamedTuple):
    """What lies between a layer's projections."""

    weights: tuple[Tensor, Tensor, Tensor, Tensor]  # conv, A_log, dt_bias, norm
    key_heads: int
    options: dict[str, Any]

    def run(self, x: Projections, **keywords: Any) -> tuple[Tensor, Any, Any]:
        return gated_delta_core(*x, *self.weights, self.key_heads, **(self.options | keywords))

    def step(self, x: Projections, conv_pool: Tensor, pool: Tensor) -> Tensor:
        slots = torch.arange(pool.shape[0], dtype=torch.int32, device=pool.device)
        tokens = Projections(*[part.squeeze(1) for part in x])
        return decode_step(*tokens, *self.weights, conv_pool, pool, slots, **self.options)[:, None]


class DeltaNet(Patched):
    def check_support(self: Any) -> None:
        check_choice("hidden_act", self.activation, ("silu", "swish"))
        # Our own layer refuses the sizes that the ops do not take.
        GatedDeltaNet(
            hidden_size=1,
            num_key_heads=self.num_k_heads,
            num_value_heads=self.num_v_heads,
            key_head_dim=self.head_k_dim,
            value_head_dim=self.head_v_dim,
            conv_width=self.conv_kernel_size,
            device="meta",
        )

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Cache | None = None,  # the name of `cache` in earlier versions
        gdn_batch: Batch | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if attention_mask is None and gdn_batch is not None:
            attention_mask = gdn_batch.real
        if attention_mask is not None:
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        # A mixer that is called by itself reads the marks that transformers' own would.
        cu_seqlens = find_samples(hidden_states, kwargs) if gdn_batch is None else gdn_batch[0]
        return self._mix(hidden_states, cache_params if cache is None else cache, cu_seqlens)

    def _run_core(
        self: Any,
        x: Projections,
        norm: Any,
        beta_scale: float,
        cache: Any,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        options = {
            "conv_bias": self.conv1d.bias,
            "beta_scale": beta_scale,
            "norm_eps": norm.variance_epsilon,
            "gate_activation": norm.activation,
        }
        weights = (self.conv1d.weight.squeeze(1), self.A_log, self.dt_bias, norm.weight)
        core = Core(weights, self.num_k_heads, options)
        if cu_seqlens is not None:
            return _run_packed(core, x, cu_seqlens.to(x.qkv.device), cache, self.layer_idx)
        if cache is None:
            return core.run(x)[0]
        return _run_cached(core, x, cache, self.layer_idx)


class Qwen35DeltaNet(DeltaNet):
    @force_accelerate_hooks(["conv1d", "norm"])  # their weights are read, and may be offloaded
    def _mix(self: Any, x: Tensor, cache: Cache | None, cu_seqlens: Tensor | None) -> Tensor:
        parts = (self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x))
        return self.out_proj(self._run_core(Projections(*parts), self.norm, 1.0, cache, cu_seqlens))


class Qwen3NextDeltaNet(DeltaNet):
    @force_accelerate_hooks(["conv1d", "norm"])
    def _mix(self: Any, x: Tensor, cache: Cache | None, cu_seqlens: Tensor | None) -> Tensor:
        # Both projections are laid out key head by key head.
        H, K, group = self.num_k_heads, self.head_k_dim, self.value_dim // self.num_k_heads
        qkvz = self.in_proj_qkvz(x).unflatten(-1, (H, -1)).split([K, K, group, group], -1)
        ba = self.in_proj_ba(x).unflatten(-1, (H, -1)).chunk(2, -1)
        q, k, v, z, b, a = [part.flatten(-2) for part in (*qkvz, *ba)]
        parts = Projections(torch.cat([q, k, v], -1), z, a, b)
        return self.out_proj(self._run_core(parts, self.norm, 1.0, cache, cu_seqlens))


class OlmoDeltaNet(DeltaNet):
    @force_accelerate_hooks(["conv1d", "o_norm"])
    def _mix(self: Any, x: Tensor, cache: Cache | None, cu_seqlens: Tensor | None) -> Tensor:
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
        parts = Projections(qkv, self.g_proj(x), self.a_proj(x), self.b_proj(x))
        beta_scale = 2.0 if self.allow_neg_eigval else 1.0
        return self.o_proj(self._run_core(parts, self.o_norm, beta_scale, cache, cu_seqlens))


def _states_to_keep(stored: Any) -> int:
    """For how many of the last tokens assisted generation wants to be able to roll back."""
    return getattr(stored, "recurrent_states_to_keep", 0) if stored.record_past else 0


def _run_cached(core: Core, x: Projections, cache: Any, index: int) -> Tensor:
    stored, tokens, width = cache.layers[index], x.qkv.shape[1], core.weights[0].shape[1]
    window = state = None
    if cache.has_previous_state(index, state_idx=0):
        window, state = stored.conv_states[0], stored.recurrent_states[0]
        if tokens == 1 and not stored.record_past and not torch.is_grad_enabled():
            y = core.step(x, window, state)
            if hasattr(cache, "increase_count"):  # later versions count tokens in every layer
                cache.increase_count(index, 0)
            return y
        # A cache that records the past holds any number of columns. A negative pad crops.
        window = F.pad(window, (width - 1 - window.shape[-1], 0))
        if torch.is_grad_enabled():
            state = state.clone()  # the backward needs it, and the cache is about to overwrite it

    kept = _states_to_keep(stored)
    pieces = [x]
    if kept:
        cuts = [0, *range(max(1, tokens - kept), tokens + 1)]
        pieces = [Projections(*(p[:, a:b] for p in x)) for a, b in itertools.pairwise(cuts)]
    outputs, states = [], []
    for piece in pieces:
        y, window, state = core.run(
            piece, initial_conv_state=window, initial_state=state, output_final_state=True
        )
        outputs.append(y)
        states.append(state)
    cache.update_conv_state(x.qkv.mT, index, conv_kernel_size=width)
    cache.update_recurrent_state(states if kept else state, index)
    return torch.cat(outputs, 1) if kept else y


def _run_packed(core: Core, x: Projections, cu_seqlens: Tensor, cache: Any, index: int) -> Tensor:
    """`cu_seqlens` counts row after row. A cache gets the states of each row's last sample."""
    if cache is not None and cache.layers[index].record_past:
        raise ValueError("packed samples need a plain cache or none, got one that records the past")
    if cache is not None and cache.has_previous_state(index, state_idx=0):
        raise ValueError("packed samples need an empty cache or none, got one with tokens")
    rows, tokens = x.qkv.shape[:2]
    one_row = Projections(*[part.flatten(0, 1)[None] for part in x])
    y, _, states = core.run(one_row, cu_seqlens=cu_seqlens, output_final_state=cache is not None)
    if cache is not None:
        last, starts = last_samples(cu_seqlens, x.qkv)
        cache.update_conv_state(x.qkv.mT, index, conv_kernel_size=core.weights[0].shape[1])
        cache.update_recurrent_state(states.index_select(0, last), index)
        window = cache.layers[index].conv_states[0]
        columns = tokens + torch.arange(-window.shape[-1], 0, device=cu_seqlens.device)
        window.masked_fill_((columns < starts[:, None])[:, None], 0)
    return y.view(rows, tokens, -1)
