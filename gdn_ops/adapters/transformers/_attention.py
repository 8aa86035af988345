"""The models' `self_attn`: their own projections, norms and rotation around our attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import apply_rotary_pos_emb as rotate_all
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb as rotate_part

from gdn_ops import gqa_attention
from gdn_ops._runtime.checks import check_head_dim
from gdn_ops.adapters.transformers._subclass import Patched
from gdn_ops.adapters.transformers._visibility import Visibility

Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]  # q, k, v and the gate, `[B, T, heads, D]`


class Attention(Patched):
    def check_support(self: Any) -> None:
        check_head_dim("head_dim", self.head_dim)

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        attention_mask: Any,
        *args: Any,
        gdn_visibility: Visibility | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if gdn_visibility is None:
            stock = super().forward  # type: ignore[misc]
            return stock(hidden_states, position_embeddings, attention_mask, *args, **kwargs)

        q, k, v, gate = self._project(hidden_states, position_embeddings)
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast the rotation gives fp32
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if cache is not None:
            cached = cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx)
            if gdn_visibility.has_past:
                k, v = [x.transpose(1, 2) for x in cached]
        dropout = self.attention_dropout if self.training else 0.0
        y, weights = _attend((q, k, v, gate), gdn_visibility, self.scaling, dropout)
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
    heads: Heads, seen: Visibility, scale: float, dropout: float
) -> tuple[Tensor, Tensor | None]:
    q, k, v, gate = heads
    rows, tokens = q.shape[:2]
    if seen.query_order is not None:
        q, k, v = _take(q, seen.query_order), _take(k, seen.key_order), _take(v, seen.key_order)
        gate = None if gate is None else _take(gate, seen.query_order)
    if seen.cu_seqlens is not None:
        q, k, v = [x.flatten(0, 1)[None] for x in (q, k, v)]
        gate = None if gate is None else gate.flatten(0, 1)[None]

    weights = None
    if dropout or seen.wants_weights or (q.is_cuda and q.dtype == torch.float32):
        y, weights = _attend_in_pytorch((q, k, v, gate), seen, scale, dropout)
    else:
        ranges: Any = {"key_lengths": seen.key_lengths, "key_starts": seen.key_starts}
        y, _ = gqa_attention(
            q, k, v, causal=True, scale=scale, gate=gate, cu_seqlens=seen.cu_seqlens, **ranges
        )

    y = y.reshape(rows, tokens, *y.shape[2:])
    if seen.query_order is not None and seen.real_queries is not None:
        y = _take(y, seen.query_order.argsort(1)) * seen.real_queries[..., None, None]
    return y, None if weights is None else _weights_in_place(weights, seen, rows)


def _take(x: Tensor, order: Any) -> Tensor:
    return x.gather(1, order[..., None, None].expand_as(x))  # take_along_dim would pin the sizes


def _attend_in_pytorch(
    heads: Heads, seen: Visibility, scale: float, dropout: float
) -> tuple[Tensor, Tensor | None]:
    """For what the kernels do not offer: fp32, dropout and the weights."""
    gate, group = heads[3], heads[0].shape[2] // heads[1].shape[2]
    q = heads[0].transpose(1, 2)
    k, v = [x.transpose(1, 2).repeat_interleave(group, 1) for x in heads[1:3]]
    weights = None
    if seen.wants_weights:
        hidden = ~seen.dense(q.shape[2], k.shape[2], q.device)
        scores = (scale * q @ k.mT).float().masked_fill(hidden, torch.finfo(torch.float32).min)
        weights = F.dropout(scores.softmax(-1).masked_fill(hidden, 0).to(v.dtype), dropout)
        y = weights @ v
    else:
        is_square = not seen.has_past and seen.cu_seqlens is None and seen.key_starts is None
        mask = None if is_square else seen.dense(q.shape[2], k.shape[2], q.device)
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_square, scale=scale)
    y = y.transpose(1, 2)
    return y if gate is None else y * gate.sigmoid(), weights


def _weights_in_place(weights: Tensor, seen: Any, rows: int) -> Tensor:
    """`[B, H, T, S]`, with the batch's rows apart again and its padding where it was."""
    if seen.cu_seqlens is not None:
        blocks = weights[0].unflatten(2, (rows, -1)).unflatten(1, (rows, -1))
        weights = blocks.diagonal(dim1=1, dim2=3).movedim(-1, 0)
    if seen.query_order is not None:
        weights = weights.take_along_dim(seen.query_order.argsort(1)[:, None, :, None], 2)
        weights = weights.take_along_dim(seen.key_order.argsort(1)[:, None, None], 3)
        weights = weights * seen.real_queries[:, None, :, None]
    return weights
