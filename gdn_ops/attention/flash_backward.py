"""The gradients from PyTorch's own flash-attention kernel, which takes dense or packed tensors.

A cache is given to it as packed keys, in which every second sequence is the unused room between
two real ones and has no queries.
"""

import math

import torch
from torch import Tensor

from gdn_ops._runtime.launch import with_aligned_rows
from gdn_ops.attention.arguments import Attention


def _run_kernel(
    call: Attention,
    tensors: list[Tensor],
    lse: Tensor,
    edges: tuple[Tensor, Tensor] | tuple[None, None],
) -> list[Tensor]:
    """`tensors` are the output's gradient, q, k, v and the output."""
    unused_seed = lse.new_empty(2, dtype=torch.uint64)
    gradients = torch.ops.aten._flash_attention_backward(
        *(with_aligned_rows(x.contiguous()) for x in tensors),
        lse.masked_fill(lse.isneginf(), math.inf).contiguous(),  # its mark of a row with no keys
        *edges,
        call.q.shape[1],
        call.k.shape[1],
        0.0,
        call.causal,
        unused_seed,
        unused_seed[0],
        scale=call.score_scale,
    )
    return list(gradients)


def _valid_edges(edges: Tensor, tokens: int) -> Tensor:
    return edges.clamp(0, tokens).cummax(0).values.int()


def _between(start: Tensor, end: Tensor, tokens: int) -> Tensor:
    """`[rows, tokens, 1, 1]`, for one start and one end a row."""
    positions = torch.arange(tokens, device=start.device)
    return ((positions >= start.view(-1, 1)) & (positions < end.view(-1, 1)))[..., None, None]


def _cache_spans(call: Attention) -> tuple[Tensor, Tensor]:
    size = call.k.shape[1]
    starts, ends = (
        call.k.new_full((call.sequences,), default, dtype=torch.int32)
        if x is None
        else x.clamp(0, size).int()
        for x, default in ((call.key_starts, 0), (call.key_lengths, size))
    )
    return starts, torch.maximum(starts, ends)


def _packed_backward(
    call: Attention, d_output: Tensor, output: Tensor, lse: Tensor
) -> list[Tensor]:
    tokens, size = call.q.shape[1], call.k.shape[1]
    numbers = torch.arange(call.sequences + 1, dtype=torch.int32, device=lse.device)
    edges = numbers * tokens if call.cu_seqlens is None else _valid_edges(call.cu_seqlens, tokens)
    if call.key_edges is not None:
        key_edges = _valid_edges(call.key_edges, size)
        starts, ends = key_edges[0], key_edges[-1]
    else:
        starts, ends = _cache_spans(call)
        key_edges = (torch.stack([starts, ends], 1) + size * numbers[:-1, None]).flatten()
        edges = torch.stack([edges[:-1], edges[1:]], 1).flatten()

    tensors = [x.flatten(0, 1) for x in (d_output, *call[:3], output)]
    d_q, d_k, d_v = _run_kernel(call, tensors, lse.transpose(0, 1).flatten(1), (edges, key_edges))
    # The kernel leaves the rows of no sequence unwritten.
    d_q, used = d_q.view(call.q.shape), _between(starts, ends, size)
    if call.cu_seqlens is not None:
        d_q.masked_fill_(~_between(edges[0], edges[-1], tokens), 0)
    return [d_q, *(x.view(call.k.shape).masked_fill_(~used, 0) for x in (d_k, d_v))]


def flash_backward(call: Attention, d_output: Tensor, output: Tensor, lse: Tensor) -> list[Tensor]:
    """The gradients of q, k and v, given the output before its gate and the gradient of that."""
    if call.is_empty:
        return [x.new_zeros(x.shape) for x in call[:3]]
    if call.page_table is not None:
        pages = call.page_table.clamp(0, call.k.shape[0] - 1).long()
        k, v = (x[pages].flatten(1, 2) for x in (call.k, call.v))
        d_q, *gathered = flash_backward(
            call._replace(k=k, v=v, page_table=None), d_output, output, lse
        )
        scattered = (
            x.new_zeros(call.k.shape, dtype=torch.float32).index_put_(
                (pages,), x.unflatten(1, (pages.shape[1], -1)).float(), accumulate=True
            )
            for x in gathered
        )
        return [d_q, *(x.to(d_q.dtype) for x in scattered)]
    if call.cu_seqlens is None and not call.has_cache:
        return _run_kernel(call, [d_output, call.q, call.k, call.v, output], lse, (None, None))
    return _packed_backward(call, d_output, output, lse)
