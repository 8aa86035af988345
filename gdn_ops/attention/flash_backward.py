"""The gradients from PyTorch's own flash-attention kernel, which takes dense or packed tensors.

A cache is given to it as packed keys, in which every second sequence is the unused room between
two real ones and has no queries.
"""

import math

import torch
from torch import Tensor

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.launch import with_aligned_rows
from gdn_ops.attention.arguments import Attention


def _run_kernel(
    call: Attention,
    tensors: list[Tensor],
    lse: Tensor,
    cu_seqlens: tuple[Tensor, Tensor] | tuple[None, None],
) -> list[Tensor]:
    """`tensors` are the output's gradient, q, k, v and the output."""
    unused_seed = lse.new_empty(2, dtype=torch.uint64)
    return torch_private.flash_attention_backward(
        *(with_aligned_rows(x.contiguous()) for x in tensors),
        lse.masked_fill(lse.isneginf(), math.inf).contiguous(),  # its mark of a row with no keys
        *cu_seqlens,
        call.q.shape[1],
        call.k.shape[1],
        0.0,
        call.causal,
        unused_seed,
        unused_seed[0],
        scale=call.score_scale,
    )


def _clamped(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return cu_seqlens.clamp(0, tokens).cummax(0).values.int()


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
    cu_seqlens = numbers * tokens if call.cu_seqlens is None else _clamped(call.cu_seqlens, tokens)
    if call.key_cu_seqlens is not None:
        cu_seqlens_k = _clamped(call.key_cu_seqlens, size)
        starts, ends = cu_seqlens_k[0], cu_seqlens_k[-1]
    else:
        starts, ends = _cache_spans(call)
        cu_seqlens_k = (torch.stack([starts, ends], 1) + size * numbers[:-1, None]).flatten()
        cu_seqlens = torch.stack([cu_seqlens[:-1], cu_seqlens[1:]], 1).flatten()

    tensors = [x.flatten(0, 1) for x in (d_output, call.q, call.k, call.v, output)]
    d_q, d_k, d_v = _run_kernel(
        call, tensors, lse.transpose(0, 1).flatten(1), (cu_seqlens, cu_seqlens_k)
    )
    # The kernel leaves the rows of no sequence unwritten.
    d_q, used = d_q.view(call.q.shape), _between(starts, ends, size)
    if call.cu_seqlens is not None:
        d_q.masked_fill_(~_between(cu_seqlens[0], cu_seqlens[-1], tokens), 0)
    return [d_q, *(x.view(call.k.shape).masked_fill_(~used, 0) for x in (d_k, d_v))]


def flash_backward(call: Attention, d_output: Tensor, output: Tensor, lse: Tensor) -> list[Tensor]:
    """The gradients of q, k and v, given the output before its gate and the gradient of that."""
    if call.is_empty:
        return [x.new_zeros(x.shape) for x in (call.q, call.k, call.v)]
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
