"""`cu_seqlens` of the samples that are packed into a batch, however the caller marked them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_dtype,
    check_rank,
    check_shape,
    check_tensors,
)


def from_cu_seq_lens(cu_seq_lens_q: Tensor, device: torch.device) -> Tensor:
    check_tensors(cu_seq_lens_q=cu_seq_lens_q)
    check_rank("cu_seq_lens_q", cu_seq_lens_q, "N + 1")
    check_dtype("cu_seq_lens_q", cu_seq_lens_q, INDEX_DTYPES)
    return cu_seq_lens_q.to(device, torch.int32)


def from_seq_idx(seq_idx: Tensor, rows: int, tokens: int) -> Tensor | None:
    check_tensors(seq_idx=seq_idx)
    check_shape("seq_idx", seq_idx, "B, T", (rows, tokens))
    return _cu_seqlens(seq_idx.diff() != 0)


def from_positions(
    position_ids: Tensor, rows: int, has_mask: bool, real: Tensor | None
) -> Tensor | None:
    """`real` is `[B, T]`, and false at padding."""
    if position_ids.dim() == 3:
        if position_ids.shape[0] != 4:
            return None  # an image's time, height and width, without the text's own positions
        position_ids = position_ids[0]
    positions = position_ids.expand(rows, -1)
    if not has_mask:
        return _cu_seqlens(positions.diff() <= 0)  # a jump forward stays within its sample
    # Beside a mask, the positions of padding mean nothing.
    restarts = positions[:, 1:] == 0
    if real is not None:
        restarts = restarts & real[:, 1:] & (real.cumsum(1)[:, :-1] > 0)
    return _cu_seqlens(restarts)


def _cu_seqlens(restarts: Tensor) -> Tensor | None:
    """`cu_seqlens` over all rows, or None if each row is known to be one sample.

    `restarts` is `[B, T - 1]`: whether a sample starts at each token but a row's first.
    """
    starts = F.pad(restarts, (1, 0), value=True).flatten()
    cu_seqlens = F.pad(starts, (0, 1), value=True).nonzero()[:, 0].to(torch.int32)
    if is_tracing(cu_seqlens):
        torch_private.check(cu_seqlens.shape[0] >= 2)
        return cu_seqlens
    return None if cu_seqlens.shape[0] == restarts.shape[0] + 1 else cu_seqlens
