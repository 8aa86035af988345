"""Which keys each query sees, as a dense mask and in the terms of `gqa_attention`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from gdn_ops.adapters.transformers._masks import Padding, Past
from gdn_ops.adapters.transformers._packing import samples_of


class Gap(NamedTuple):
    """Each row's last run of padding after a token. All its queries see the same keys."""

    order: Tensor  # [B * T]: brings them to the front, row after row
    places: Tensor  # its inverse
    cu_seqlens: Tensor
    key_lengths: Tensor


class Ranges(NamedTuple):
    """The kernel takes padding only at the start of a row, so any other is first moved there."""

    cu_seqlens: Tensor | None  # of packed samples, counting row after row
    key_lengths: Tensor | None
    key_starts: Tensor | None = None
    query_order: Tensor | None = None  # [B, T] and [B, S]: where each position takes its token from
    key_order: Tensor | None = None
    gap: Gap | None = None


class Visibility(NamedTuple):
    past: Past  # without one, only this call's keys count, whatever room a cache has
    padding: Padding | None
    cu_seqlens: Tensor | None
    wants_weights: bool
    ranges: Ranges | None  # None if the kernel cannot give every query its keys

    def dense(self, q: Tensor, keys: int) -> Tensor:
        """`[B or 1, 1, T, S]`, true where a query of `[B, T, ...]` sees a key."""
        query_at = torch.arange(q.shape[1], device=q.device)
        if self.past is not None:
            query_at = query_at + self.past
        seen = torch.arange(keys, device=q.device) <= query_at[None, :, None]
        if self.padding is not None:
            seen = seen & _fitted(self.padding.keys, keys).to(q.device)[:, None]
        if self.cu_seqlens is not None:
            samples = samples_of(self.cu_seqlens.to(q.device), q)
            seen = seen & (samples[:, :, None] == samples[:, None])
        return seen[:, None]


def find_ranges(
    given: Tensor, keys: int, past: Past, padding: Padding | None, cu_seqlens: Tensor | None
) -> Ranges | None:
    (rows, tokens), device = given.shape[:2], given.device
    lengths = (past.to(device) + tokens).repeat(rows) if isinstance(past, Tensor) else None
    ranges = Ranges(cu_seqlens, lengths)
    if padding is None:
        return ranges
    if padding.side == "right" and past is None:  # causality hides a row's end from its tokens
        if cu_seqlens is not None:
            return ranges
        return ranges._replace(gap=_gap(~padding.queries, padding.queries.sum(1)))

    # 0 for padding, 1 for a token and 2 for a static cache's unused room.
    kinds = _fitted(padding.keys, keys).to(torch.uint8)
    if lengths is not None:
        kinds = kinds.masked_fill(torch.arange(keys, device=device) >= lengths[:, None], 2)
    starts, real = (kinds == 0).sum(1), padding.queries
    if cu_seqlens is None and padding.side == "left":
        return ranges._replace(key_starts=starts)
    ranges = ranges._replace(key_order=kinds.argsort(dim=1, stable=True))
    if cu_seqlens is None and tokens == 1:  # it sees every real key, even if it is padding
        return ranges._replace(key_starts=starts)
    ranges = ranges._replace(query_order=real.to(torch.uint8).argsort(dim=1, stable=True))
    if cu_seqlens is not None:
        return ranges._replace(cu_seqlens=_moved_cu_seqlens(cu_seqlens, real))

    cached = (kinds == 1).sum(1) - real.sum(1)
    counts = (cached[:, None] + real.cumsum(1)) * ~real  # of the keys that padding sees
    most = counts.amax(1)
    is_last = counts == most[:, None]
    if not is_tracing(counts):
        if not most.any():
            return ranges._replace(key_starts=starts)
        if ((counts > 0) & ~is_last).any():
            return None
    return ranges._replace(key_starts=starts, gap=_gap(is_last & (counts > 0), starts + most))


def _gap(members: Tensor, key_lengths: Tensor) -> Gap:
    order = (~members).flatten().to(torch.uint8).argsort(stable=True)
    return Gap(order, order.argsort(), F.pad(members.sum(1).cumsum(0), (1, 0)), key_lengths)


def _fitted(mask: Tensor, keys: int) -> Tensor:
    return F.pad(mask, (0, keys - mask.shape[1]))


def _moved_cu_seqlens(cu_seqlens: Tensor, real: Tensor) -> Tensor:
    """Once a row's padding is at its start, it trails the sample before, which it cannot affect."""
    rows, tokens = real.shape
    row_ends = tokens * torch.arange(1, rows + 1, device=real.device)[:, None]
    moved = row_ends - real.flip(1).cumsum(1).flip(1)
    moved = torch.cat([moved.flatten(), row_ends[-1]])
    return moved.index_select(0, cu_seqlens.clamp(0, rows * tokens)).to(cu_seqlens.dtype)
