"""The models' `self_attn`: their own projections, norms and rotation around our attention."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import apply_rotary_pos_emb as rotate_all
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb as rotate_part

from gdn_ops import gqa_attention
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import check_head_dim
from gdn_ops.adapters.transformers._subclass import Patched
from gdn_ops.adapters.transformers._visibility import Ranges, Visibility

Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]  # q, k, v and the gate, `[B, T, heads, D]`


class Attention(Patched):
    _part = "attention"

    @classmethod
    def check_support(cls, module: Any) -> None:
        check_head_dim("head_dim", module.head_dim)

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        attention_mask: Any,
        *args: Any,
        gdn_visibility: Visibility | None = None,
        gdn_cut: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if gdn_visibility is None or attention_mask is not None:  # a hook may bring its own mask
            if gdn_cut is not None:
                raise ValueError("attention_mask must be None under ContextParallel, got a hook's")
            stock = super().forward  # type: ignore[misc]
            return stock(hidden_states, position_embeddings, attention_mask, *args, **kwargs)

        q, k, v, gate = self._project(hidden_states, position_embeddings)
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast the rotation gives fp32
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if cache is not None:
            cached = cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx)
            if gdn_visibility.past is not None:
                k, v = [x.transpose(1, 2) for x in cached]
        dropout = self.attention_dropout if self.training else 0.0
        options = (gdn_visibility, self.scaling, dropout, self._backend)
        if gdn_cut is None:
            y, weights = _attend((q, k, v, gate), *options)
        else:  # the gate stays behind, which saves its traffic
            y = gdn_cut.attend(lambda q, k, v: _attend((q, k, v, None), *options)[0], q, k, v)
            y, weights = y if gate is None else y * gate.sigmoid(), None
        return self.o_proj(y.flatten(2)), weights


class GatedAttention(Attention):
    def _project(self: Any, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Heads:
        q, gate = self.q_proj(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(3)
        k, v = [proj(x).unflatten(-1, (-1, self.head_dim)) for proj in (self.k_proj, self.v_proj)]
        q, k = rotate_part(self.q_norm(q), self.k_norm(k), *rotation, unsqueeze_dim=2)
        return q, k, v, gate


class OlmoAttention(Attention):
    def _project(self: Any, x: Tensor, rotation: tuple[Tensor, Tensor] | None) -> Heads:
        parts = (self.q_norm(self.q_proj(x)), self.k_norm(self.k_proj(x)), self.v_proj(x))
        q, k, v = [part.unflatten(-1, (-1, self.head_dim)) for part in parts]
        if rotation is not None:
            q, k = rotate_all(q, k, *rotation, unsqueeze_dim=2)
        return q, k, v, None


def _attend(
    heads: Heads, seen: Visibility, scale: float, dropout: float, backend: Backend
) -> tuple[Tensor, Tensor | None]:
    is_fp32_on_gpu = heads[0].is_cuda and heads[0].dtype == torch.float32
    if seen.ranges is None or dropout or seen.wants_weights or is_fp32_on_gpu:
        return _attend_in_pytorch(heads, seen, scale, dropout)
    real = None if seen.padding is None else seen.padding.queries[..., None, None]
    return _attend_in_ranges(heads, seen.ranges, real, scale, backend), None


def _attend_in_ranges(
    heads: Heads, ranges: Ranges, real: Any, scale: float, backend: Backend
) -> Tensor:
    q, k, v, gate = heads
    k, v = _take(k, ranges.key_order), _take(v, ranges.key_order)
    attend = functools.partial(
        gqa_attention, scale=scale, key_starts=ranges.key_starts, backend=backend
    )
    moved = [_take(q, ranges.query_order), k, v, _take(gate, ranges.query_order)]
    if ranges.cu_seqlens is not None:
        moved = [_one_row(x) for x in moved]
    bounds: Any = {"cu_seqlens": ranges.cu_seqlens, "key_lengths": ranges.key_lengths}
    y = attend(*moved[:3], gate=moved[3], causal=True, **bounds)[0].reshape(q.shape)
    if ranges.query_order is not None:
        y = _take(y, ranges.query_order.argsort(1)) * real
    if (gap := ranges.gap) is None:
        return y
    queries, gates = [_take(_one_row(x), gap.order[None]) for x in (q, gate)]
    bounds = {"cu_seqlens": gap.cu_seqlens, "key_lengths": gap.key_lengths}
    at_padding, _ = attend(queries, k, v, gate=gates, **bounds)
    return torch.where(real, y, _take(at_padding, gap.places[None]).view(q.shape))


def _one_row(x: Tensor | None) -> Any:
    return None if x is None else x.flatten(0, 1)[None]


def _take(x: Tensor | None, order: Tensor | None) -> Any:
    if x is None or order is None:
        return x
    return x.gather(1, order[..., None, None].expand_as(x))  # take_along_dim would pin the sizes


def _attend_in_pytorch(
    heads: Heads, seen: Visibility, scale: float, dropout: float
) -> tuple[Tensor, Tensor | None]:
    """For what the kernels do not offer: fp32, dropout, the weights and rows of several gaps."""
    gate, group = heads[3], heads[0].shape[2] // heads[1].shape[2]
    q = heads[0].transpose(1, 2)
    k, v = [x.transpose(1, 2).repeat_interleave(group, 1) for x in heads[1:3]]
    weights = None
    if seen.wants_weights:
        hidden = ~seen.dense(heads[0], k.shape[2])
        scores = (scale * q @ k.mT).float().masked_fill(hidden, torch.finfo(torch.float32).min)
        weights = F.dropout(scores.softmax(-1).masked_fill(hidden, 0).to(v.dtype), dropout)
        y = weights @ v
    else:
        is_square = seen.past is None and seen.cu_seqlens is None and seen.padding is None
        mask = None if is_square else seen.dense(heads[0], k.shape[2])
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_square, scale=scale)
    y = y.transpose(1, 2)
    return y if gate is None else y * gate.sigmoid(), weights
