"""Which keys each query sees, in the terms of `gqa_attention`."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Padding(NamedTuple):
    """Both masks are bool, and false at padding."""

    keys: Tensor  # [B, at least the tokens so far]
    queries: Tensor  # [B, T]
    side: Literal["left", "right"] | None  # where every row is known to have all its padding


class Visibility(NamedTuple):
    """The kernel takes padding only at the start of a row, so any other is first moved there."""

    has_past: bool  # without one, only this call's keys count, whatever room a cache has
    wants_weights: bool
    cu_seqlens: Tensor | None = None  # of packed samples, counting row after row
    key_lengths: Tensor | None = None
    key_starts: Tensor | None = None
    query_order: Tensor | None = None  # [B, T] and [B, S]: where each position takes its token from
    key_order: Tensor | None = None
    real_queries: Tensor | None = None

    @classmethod
    def of(
        cls,
        given: Tensor,
        keys: int,
        past: int | Tensor | None,
        padding: Padding | None,
        cu_seqlens: Tensor | None,
        wants_weights: bool,
    ) -> "Visibility":
        (rows, tokens), device = given.shape[:2], given.device
        lengths = None
        if isinstance(past, Tensor):
            lengths = (past.to(device) + tokens).repeat(rows)
        plain = cls(past is not None, wants_weights, cu_seqlens, lengths)
        if padding is None or (padding.side == "right" and past is None):
            return plain  # causality hides a row's end from its tokens

        # 0 for padding, 1 for a token and 2 for a static cache's unused room.
        kinds = F.pad(padding.keys, (0, keys - padding.keys.shape[1])).to(torch.uint8)
        if lengths is not None:
            kinds = kinds.masked_fill(torch.arange(keys, device=device) >= lengths[:, None], 2)
        if cu_seqlens is None:
            plain = plain._replace(key_starts=(kinds == 0).sum(1))
            if padding.side == "left":
                return plain
        else:
            plain = plain._replace(cu_seqlens=_moved_cu_seqlens(cu_seqlens, padding.queries))
        return plain._replace(
            query_order=padding.queries.to(torch.uint8).argsort(dim=1, stable=True),
            key_order=kinds.argsort(dim=1, stable=True),
            real_queries=padding.queries,
        )

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """`[B or 1, 1, T, S]`, true where a query sees a key."""
        key_at = torch.arange(keys, device=device)
        ends = keys if self.key_lengths is None else self.key_lengths[:, None, None]
        seen = key_at <= torch.arange(queries, device=device)[None, :, None] + (ends - queries)
        if self.key_starts is not None:
            seen = seen & (key_at >= self.key_starts[:, None, None])
        if self.cu_seqlens is not None:
            samples = torch.bucketize(key_at, self.cu_seqlens, right=True)
            seen = seen & (samples[:, None] == samples)
        return seen[:, None]


def _moved_cu_seqlens(cu_seqlens: Tensor, real: Tensor) -> Tensor:
    """Once a row's padding is at its start, it trails the sample before, which it cannot affect."""
    rows, tokens = real.shape
    row_ends = tokens * torch.arange(1, rows + 1, device=real.device)[:, None]
    moved = row_ends - real.flip(1).cumsum(1).flip(1)
    moved = torch.cat([moved.flatten(), row_ends[-1]])
    return moved.index_select(0, cu_seqlens.clamp(0, rows * tokens)).to(cu_seqlens.dtype)
