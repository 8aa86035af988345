"""Attention in plain PyTorch: the definition of correct, and the CPU path.

It reads the indices on the host, and holds the scores of one block of queries at a time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops.attention.arguments import Attention, AttentionBackward

QUERY_BLOCK = 128


class _Block(NamedTuple):
    queries: tuple[int, slice]  # an index into the first two dimensions of q
    keys: tuple[Tensor, Tensor]  # and of k


def _key_indices(call: Attention) -> Iterator[tuple[Tensor, Tensor]]:
    rows, size = call.k.shape[:2]
    if call.key_cu_seqlens is not None:
        spans = Sequences(call.key_cu_seqlens, call.sequences, size).spans()
    else:
        starts, ends = (
            [default] * call.sequences if x is None else x.clamp(0, call.capacity).tolist()
            for x, default in ((call.key_starts, 0), (call.key_lengths, size))
        )
        spans = [(start, max(start, end)) for start, end in zip(starts, ends, strict=True)]
    for n, span in enumerate(spans):
        positions = torch.arange(*span, device=call.k.device)
        if call.page_table is not None:
            yield call.page_table[n, positions // size].clamp(0, rows - 1).long(), positions % size
        else:
            yield torch.full_like(positions, n if call.key_cu_seqlens is None else 0), positions


def _blocks(call: Attention) -> Iterator[_Block]:
    """Each sequence's queries in blocks, with the keys that the last of them sees, if any."""
    if call.is_empty:
        return
    spans = Sequences(call.cu_seqlens, call.sequences, call.q.shape[1]).spans()
    for n, (span, (rows, positions)) in enumerate(zip(spans, _key_indices(call), strict=True)):
        row, (start, end) = (n, (0, call.q.shape[1])) if call.cu_seqlens is None else (0, span)
        for first in range(start, end, QUERY_BLOCK):
            stop = min(first + QUERY_BLOCK, end)
            seen = len(rows) - (end - stop if call.causal else 0)
            if seen > 0:
                yield _Block((row, slice(first, stop)), (rows[:seen], positions[:seen]))


def _grouped(call: Attention, x: Tensor) -> Tensor:
    return x.float().unflatten(1, (-1, call.group))


def _softmax(call: Attention, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax `[HK, G, T, S]` and its log-sum-exp."""
    scores = call.score_scale * torch.einsum("thgd,shd->hgts", q, k)
    if call.causal:
        visible = q.new_ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        scores = scores.masked_fill(~visible, -math.inf)
    lse = scores.logsumexp(-1)
    return scores.softmax(-1).masked_fill(lse.isneginf()[..., None], 0), lse


def reference_forward(call: Attention) -> tuple[Tensor, Tensor]:
    output, lse = call.outputs_without_keys()
    with torch.autocast(call.q.device.type, enabled=False):
        for queries, keys in _blocks(call):
            probs, row_lse = _softmax(call, _grouped(call, call.q[queries]), call.k[keys].float())
            out = torch.einsum("hgts,shd->thgd", probs, call.v[keys].float()).flatten(1, 2)
            if call.gate is not None:
                out = out * call.gate[queries].float().sigmoid()
            row_lse = row_lse.flatten(0, 1).T
            output[queries] = out.masked_fill(row_lse.isneginf()[..., None], 0)
            lse.mT[queries] = row_lse
    return output, lse


def reference_backward(backward: AttentionBackward) -> list[Tensor]:
    """The gradients of q, k, v and the gate."""
    call, d_output = backward.forward, backward.d_output.float()
    d_gate = d_output.new_empty(0)
    if call.gate is not None:
        is_padding = backward.lse.isneginf().mT[..., None]  # which may hold anything
        gate = call.gate.float().masked_fill(is_padding, 0)
        d_gate = (d_output * backward.output * (-gate).sigmoid()).masked_fill(is_padding, 0)
        d_output = d_output * gate.sigmoid()
    d_q, d_k, d_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (call.q, call.k, call.v))
    with torch.autocast(call.q.device.type, enabled=False):
        for queries, keys in _blocks(call):
            q, d_out = _grouped(call, call.q[queries]), _grouped(call, d_output[queries])
            k, v = call.k[keys].float(), call.v[keys].float()
            probs, _ = _softmax(call, q, k)
            d_probs = torch.einsum("thgd,shd->hgts", d_out, v)
            d_scores = probs * (d_probs - (probs * d_probs).sum(-1, keepdim=True))
            d_scores *= call.score_scale
            d_q[queries] = torch.einsum("hgts,shd->thgd", d_scores, k).flatten(1, 2)
            # Sequences may share pages.
            d_k.index_put_(keys, torch.einsum("hgts,thgd->shd", d_scores, q), accumulate=True)
            d_v.index_put_(keys, torch.einsum("hgts,thgd->shd", probs, d_out), accumulate=True)
    return [x.to(call.q.dtype).contiguous() for x in (d_q, d_k, d_v, d_gate)]
