"""The models' mixers: their own projections around our core, on transformers' cache."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from gdn_ops._runtime.checks import check_choice
from gdn_ops.adapters.transformers._core import Core, FusedCore, Projections, Sizes, UnfusedCore
from gdn_ops.adapters.transformers._packing import find_samples, last_samples
from gdn_ops.adapters.transformers._parallel import mix_piece
from gdn_ops.adapters.transformers._subclass import Patched, only_runs, parameters_of
from gdn_ops.nn import GatedDeltaNet


class Batch(NamedTuple):
    """What the text model has worked out for all its mixers."""

    cu_seqlens: Tensor | None
    real: Tensor | None  # [B, T], false at padding


class DeltaNet(Patched):
    _part = "mixers"
    _projections: tuple[str, ...]
    # The attributes that give its sizes.
    _settings: tuple[str, ...] = (
        *("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"),
        *("key_dim", "value_dim"),
    )
    _norm_name, _out_name = "norm", "out_proj"

    @classmethod
    def _children(cls) -> set[str]:
        """By which a mixer of this layout is recognised."""
        return {*cls._projections, "conv1d", cls._norm_name, cls._out_name}

    @property
    def _gated_norm(self) -> Any:
        return getattr(self, self._norm_name)

    @property
    def _beta_scale(self: Any) -> float:
        return 2.0 if getattr(self, "allow_neg_eigval", False) else 1.0

    @property
    def _lower_bound(self) -> float | None:
        return None

    def _sizes(self: Any) -> Sizes:
        return Sizes(self.num_k_heads, self.num_v_heads, self.head_k_dim, self.head_v_dim)

    def _gate_parameters(self: Any) -> tuple[Tensor, Tensor]:
        return self.A_log, self.dt_bias

    @classmethod
    def check_support(cls, module: Any) -> None:
        settings = (*cls._settings, "conv_kernel_size", "activation", "layer_idx")
        if missing := [name for name in settings if not hasattr(module, name)]:
            raise ValueError(f"it must have the attributes {list(settings)}, but lacks {missing}")
        theirs, ours = parameters_of(type(module).forward), parameters_of(DeltaNet.forward)
        if theirs != ours:
            raise ValueError(f"its forward must take {ours}, got {theirs}")
        check_choice("hidden_act", module.activation, ("silu", "swish"))
        # Our own layer refuses the sizes that the ops do not take.
        GatedDeltaNet(1, *cls._sizes(module), conv_width=module.conv_kernel_size, device="meta")

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Cache | None = None,  # the name of `cache` in earlier versions
        gdn_batch: Batch | None = None,
        gdn_cut: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        if attention_mask is None and gdn_batch is not None:
            attention_mask = gdn_batch.real
        if attention_mask is not None:
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        # A mixer that is called by itself reads the marks that transformers' own would.
        cu_seqlens = find_samples(hidden_states, kwargs) if gdn_batch is None else gdn_batch[0]
        x, cache = self._project(hidden_states), cache_params if cache is None else cache
        if gdn_cut is not None:
            y = mix_piece(self, x, cu_seqlens, gdn_cut)
        elif self._can_fuse():
            y = self._run_fused(x, cache, cu_seqlens)
        else:
            y = _run(self._unfused_core(), x, cache, cu_seqlens)
        return getattr(self, self._out_name)(y)

    def _can_fuse(self: Any) -> bool:
        """Whether reading the weights of the conv and the norm misses nothing that a call does."""
        norm = self._gated_norm
        return (
            self._is_stock(norm)
            and getattr(norm, "activation", None) in ("silu", "sigmoid")
            and hasattr(norm, "variance_epsilon")
            and only_runs(self.conv1d, nn.Conv1d.forward)
        )

    def _is_stock(self, part: nn.Module) -> bool:
        """Whether a call of `part` runs only what the model's file gave it, which was probed."""
        forward = type(part).forward
        return forward.__module__ == self._stock.forward.__module__ and only_runs(part, forward)

    def _unfused_core(self: Any) -> UnfusedCore:
        return UnfusedCore(self, {"A_log": self.A_log, "dt_bias": self.dt_bias})

    def _call_norm(self, o: Tensor, z: Tensor) -> Tensor:
        """The stock mixer too gives its norm one row for each token and head."""
        width = o.shape[-1]
        return self._gated_norm(o.reshape(-1, width), z.reshape(-1, width)).reshape(z.shape)

    @force_accelerate_hooks(["conv1d", "_gated_norm"])  # their weights may be offloaded
    def _run_fused(self, x: Projections, cache: Cache | None, cu_seqlens: Tensor | None) -> Tensor:
        return _run(FusedCore(self), x, cache, cu_seqlens)


class Qwen35DeltaNet(DeltaNet):
    _projections = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")

    def _widths(self: Any) -> tuple[int, ...]:
        return 2 * self.key_dim + self.value_dim, self.value_dim, self.num_v_heads, self.num_v_heads

    def _project(self: Any, x: Tensor) -> Projections:
        parts = (self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x))
        return Projections(*parts)


class Qwen3NextDeltaNet(DeltaNet):
    _projections = ("in_proj_qkvz", "in_proj_ba")

    def _widths(self: Any) -> tuple[int, ...]:
        return 2 * (self.key_dim + self.value_dim), 2 * self.num_v_heads

    def _project(self: Any, x: Tensor) -> Projections:
        # Both projections are laid out key head by key head.
        H, K, group = self.num_k_heads, self.head_k_dim, self.value_dim // self.num_k_heads
        qkvz = self.in_proj_qkvz(x).unflatten(-1, (H, -1)).split([K, K, group, group], -1)
        ba = self.in_proj_ba(x).unflatten(-1, (H, -1)).chunk(2, -1)
        q, k, v, z, b, a = [part.flatten(-2) for part in (*qkvz, *ba)]
        return Projections(torch.cat([q, k, v], -1), z, a, b)


class OlmoDeltaNet(DeltaNet):
    _projections = ("q_proj", "k_proj", "v_proj", "g_proj", "a_proj", "b_proj")
    _norm_name, _out_name = "o_norm", "o_proj"

    def _widths(self: Any) -> tuple[int, ...]:
        return 2 * (self.key_dim,) + 2 * (self.value_dim,) + 2 * (self.num_v_heads,)

    def _project(self: Any, x: Tensor) -> Projections:
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
        return Projections(qkv, self.g_proj(x), self.a_proj(x), self.b_proj(x))


def _run(core: Core, x: Projections, cache: Cache | None, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is not None:
        return _run_packed(core, x, cu_seqlens.to(x.qkv.device), cache)
    return core.run(x)[0] if cache is None else _run_cached(core, x, cache)


def _states_to_keep(stored: Any) -> int:
    """For how many of the last tokens assisted generation wants to be able to roll back."""
    return getattr(stored, "recurrent_states_to_keep", 0) if stored.record_past else 0


def _run_cached(core: Core, x: Projections, cache: Any) -> Tensor:
    index, width = core.mixer.layer_idx, core.mixer.conv_kernel_size
    stored, tokens = cache.layers[index], x.qkv.shape[1]
    window = state = None
    if cache.has_previous_state(index, state_idx=0):
        window, state = stored.conv_states[0], stored.recurrent_states[0]
        is_step = tokens == 1 and not stored.record_past and not torch.is_grad_enabled()
        if is_step and isinstance(core, FusedCore):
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


def _run_packed(core: Core, x: Projections, cu_seqlens: Tensor, cache: Any) -> Tensor:
    """`cu_seqlens` counts row after row. A cache gets the states of each row's last sample."""
    index = core.mixer.layer_idx
    if cache is not None and cache.layers[index].record_past:
        raise ValueError("packed samples need a plain cache or none, got one that records the past")
    if cache is not None and cache.has_previous_state(index, state_idx=0):
        raise ValueError("packed samples need an empty cache or none, got one with tokens")
    rows, tokens = x.qkv.shape[:2]
    one_row = Projections(*[part.flatten(0, 1)[None] for part in x])
    y, _, states = core.run(one_row, cu_seqlens=cu_seqlens, output_final_state=cache is not None)
    if cache is not None:
        last, starts = last_samples(cu_seqlens, x.qkv)
        cache.update_conv_state(x.qkv.mT, index, conv_kernel_size=core.mixer.conv_kernel_size)
        cache.update_recurrent_state(states.index_select(0, last), index)
        window = cache.layers[index].conv_states[0]
        columns = tokens + torch.arange(-window.shape[-1], 0, device=cu_seqlens.device)
        window.masked_fill_((columns < starts[:, None])[:, None], 0)
    return y.view(rows, tokens, -1)
