"""`cu_seqlens` of the samples that are packed into a batch, however the caller marked them.

A mark is first read as restarts: `[B, T]`, true at the first token of a row's later samples. `real`
is `[B, T]` too, and false at padding, where marks mean nothing.
"""

from typing import Any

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
from gdn_ops.adapters.transformers._require import require

# Counting samples takes a host sync, which a compiled call should not pay for every mask.
UNTRACEABLE = "cu_seq_lens_q, seq_idx or the text's position_ids in a compiled or exported model"


def find_samples(
    given: Tensor,
    marks: dict[str, Any],
    real: Tensor | None = None,
    implied: dict[str, Tensor] | None = None,
    need: str | None = None,
) -> Tensor | None:
    """`cu_seqlens` over all rows, or None if each row is known to be one sample.

    Args:
        marks: the call's keywords, of which `cu_seq_lens_*` and `seq_idx` count.
        implied: the restarts in other arguments, by their names.
        need: what this call lacks to keep samples apart, if anything.
    """
    restarts = dict(implied or {})
    if (seq_idx := marks.get("seq_idx")) is not None:
        check_tensors(seq_idx=seq_idx)
        check_shape("seq_idx", seq_idx, "B, T", (given.shape[0], given.shape[1]))
        restarts["seq_idx"] = changes(seq_idx.to(given.device), real)
    cu_seqlens = _given_cu_seqlens(marks.get("cu_seq_lens_q"), marks.get("cu_seq_lens_k"), given)
    if cu_seqlens is not None:
        boundaries = changes(samples_of(cu_seqlens, given), real)
        for name, marked in restarts.items():
            message = f"cu_seq_lens_q must part all the samples that {name} marks"
            require(boundaries | ~marked, message, cu_seqlens, may_sync=False)
        if need is None:
            return cu_seqlens
        restarts = {"cu_seq_lens_q": boundaries}

    if need is None and is_tracing(given) and not {"seq_idx", "position_ids"} & set(restarts):
        need = UNTRACEABLE
    if need is not None:
        for name, marked in restarts.items():
            require(~marked, f"{name} marks packed samples, but packed samples need {need}")
        return None
    return _cu_seqlens(torch.stack(list(restarts.values())).any(0)) if restarts else None


def _given_cu_seqlens(of_queries: Any, of_keys: Any, given: Tensor) -> Tensor | None:
    if of_queries is None:
        if of_keys is not None:
            raise ValueError("cu_seq_lens_k needs cu_seq_lens_q, got None")
        return None
    check_tensors(cu_seq_lens_q=of_queries)
    check_rank("cu_seq_lens_q", of_queries, "N + 1")
    check_dtype("cu_seq_lens_q", of_queries, INDEX_DTYPES)
    if of_keys is not None and of_keys is not of_queries:
        check_tensors(cu_seq_lens_k=of_keys)
        check_shape("cu_seq_lens_k", of_keys, "N + 1", (of_queries.shape[0],))
        message = "cu_seq_lens_k must equal cu_seq_lens_q"
        require(of_keys.to(of_queries.device) == of_queries, message, of_keys, may_sync=False)

    rows, tokens = given.shape[:2]
    row_edges = tokens * torch.arange(rows + 1, device=of_queries.device)
    # Tokens past the last boundary, which fill a batch up to a fixed size, are one more sample.
    cu_seqlens = torch.cat([of_queries, row_edges[-1:]])
    starts_rows = (row_edges[:-1, None] == of_queries).any(1).all()
    require(
        starts_rows & (cu_seqlens.diff() >= 0).all() & (of_queries > row_edges[-2]).any(),
        "cu_seq_lens_q must count row after row: rise from 0 to at most B * T, with a boundary at "
        "the start of every row and a sample in each",
        of_queries,
        may_sync=False,
    )
    return cu_seqlens.to(given.device, torch.int32)


def position_restarts(
    position_ids: Tensor, given: Tensor, real: Tensor | None, only_at_zero: bool
) -> dict[str, Tensor]:
    positions, shape = position_ids.to(given.device), given.shape[:2]
    if positions.dim() == 3 and positions.shape[0] != 4:
        # An image's time, height and width, without the text's own positions. They repeat and fall
        # within a sample, and a negative shift may take them through 0.
        begins = (positions == 0) & (positions.roll(1, -1) >= 0)
        return {"3-D position_ids": _among_real(begins.all(0).expand(shape), real)}
    positions = (positions[0] if positions.dim() == 3 else positions).expand(shape)
    # A jump forward stays within its sample.
    begins = positions == 0 if only_at_zero else positions <= positions.roll(1, 1)
    return {"position_ids": _among_real(begins, real)}


def _among_real(begins: Tensor, real: Tensor | None) -> Tensor:
    """Without a row's first token. Slicing it off would make export refuse rows of two."""
    if real is None:
        return begins & (_columns(begins) > 0)
    return begins & real & (real.cumsum(1) > 1)


def _columns(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)


def changes(labels: Tensor, real: Tensor | None) -> Tensor:
    """The restarts where a token's label is not that of the token before it."""
    if real is None:
        return _among_real(labels != labels.roll(1, 1), None)
    previous = previous_real(real)
    return real & (previous >= 0) & (labels != labels.gather(1, previous.clamp(min=0)))


def previous_real(real: Tensor) -> Tensor:
    """For each column, that of the nearest real token before it, or -1."""
    columns = _columns(real)
    latest = torch.where(real, columns, -1).cummax(1).values
    return torch.where(columns > 0, latest.roll(1, 1), -1)


def samples_of(cu_seqlens: Tensor, given: Tensor) -> Tensor:
    """`[B, T]`: the number of each token's sample."""
    rows, tokens = given.shape[:2]
    places = torch.arange(rows * tokens, device=cu_seqlens.device)
    return torch.bucketize(places, cu_seqlens, right=True).view(rows, tokens)


def last_samples(cu_seqlens: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each row's last sample, and the column where it starts."""
    rows, tokens = given.shape[:2]
    row_starts = tokens * torch.arange(rows, device=cu_seqlens.device)
    last = (cu_seqlens[:-1] < row_starts[:, None] + tokens).sum(1) - 1
    return last, cu_seqlens.index_select(0, last) - row_starts


def _cu_seqlens(restarts: Tensor) -> Tensor | None:
    starts = (restarts | (_columns(restarts) == 0)).flatten()
    cu_seqlens = F.pad(starts, (0, 1), value=True).nonzero()[:, 0].to(torch.int32)
    if is_tracing(cu_seqlens):
        torch_private.check(cu_seqlens.shape[0] >= 2)
        return cu_seqlens
    return None if cu_seqlens.shape[0] == restarts.shape[0] + 1 else cu_seqlens
