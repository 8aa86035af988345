"""What an attention layer remembers of each sequence between calls."""

import dataclasses

import torch
from torch import Tensor

from gdn_ops._pools.indices import Access, check_accesses, check_cu_seqlens_values
from gdn_ops._runtime.arming import assert_on_device
from gdn_ops._runtime.checks import (
    check_dtype,
    check_no_overlap,
    check_rank,
    check_same_dtype,
    check_shape,
    check_tensors,
    show_shape,
)

_LAYOUT = "P, page size, HK, D"


@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """One attention layer's keys and values, in P pages of equal size.

    `GatedAttention.new_cache` allocates one. To use memory of your own, wrap it: both tensors may
    be views of larger buffers, and are updated in place. Like a `StatePool`, it is a pytree.

    Attributes:
        keys, values: `[P, page size, HK, D]`, with each page directly after the one before.
    """

    keys: Tensor
    values: Tensor

    def __repr__(self) -> str:
        return f"KVCache({show_shape(self.keys.shape)} {self.keys.dtype})"


torch.export.register_dataclass(KVCache, serialized_type_name="gdn_ops.nn.KVCache")
torch.serialization.add_safe_globals([KVCache])  # a saved program holds its example inputs


def check_cache(cache: KVCache, heads: int, dim: int) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {type(cache).__name__}")
    for name, x in (("cache.keys", cache.keys), ("cache.values", cache.values)):
        check_tensors(**{name: x})
        check_rank(name, x, _LAYOUT)
        check_shape(name, x, _LAYOUT, (cache.keys.shape[0], cache.keys.shape[1], heads, dim))
        check_dtype(name, x)
        check_same_dtype(name, x, "cache.keys", cache.keys)
        check_no_overlap(name, x)
        pages, page_size = x.shape[:2]
        if page_size == 0:
            raise ValueError(f"{name} must have a positive page size, got {show_shape(x.shape)}")
        if x.stride(0) != page_size * x.stride(1) and pages > 1 and page_size > 1:
            raise ValueError(
                f"{name} must have each page directly after the one before, "
                f"got strides {show_shape(x.stride())} for shape {show_shape(x.shape)}"
            )


def locate_tokens(
    cache: KVCache, table: Tensor, starts: Tensor, cu_seqlens: Tensor | None, tokens: int
) -> tuple[Tensor, Tensor]:
    """Each new token's place among all the cache's, or -1; and each sequence's length with them.

    It asserts on the device that each sequence has pages for all its keys, and writes to none that
    another writes. One that lacks a page gets no place and no keys, whenever the assertion is seen.
    """
    (pages, page_size), (sequences, width) = cache.keys.shape[:2], table.shape
    starts, offsets = starts.long(), torch.arange(tokens, device=table.device)
    if cu_seqlens is None:
        owners, ends = torch.arange(sequences, device=table.device)[:, None], starts + tokens
        positions = starts[:, None] + offsets
    else:
        cu_seqlens = cu_seqlens.long().contiguous()
        owners = (torch.searchsorted(cu_seqlens, offsets, right=True) - 1).clamp(0, sequences - 1)
        ends = starts + cu_seqlens[1:] - cu_seqlens[:-1]
        is_owned = (offsets >= cu_seqlens[0]) & (offsets < cu_seqlens[-1])
        positions = torch.where(is_owned, starts[owners] + offsets - cu_seqlens[owners], -1)
    is_active = (table[:, 0] >= 0) & (ends != starts)
    firsts = page_size * torch.arange(width, device=table.device)
    is_read = firsts < ends[:, None]
    has_pages = (~is_read | ((table >= 0) & (table < pages))).all(1)
    fits = has_pages & (starts >= 0) & (starts <= ends) & (ends <= width * page_size)
    is_served = is_active & fits
    is_written = is_served[:, None] & is_read & (firsts + page_size > starts[:, None])
    written = table.where(is_written, -1).flatten().sort().values
    is_shared = (written.diff(prepend=written.new_full((1,), -1)) == 0) & (written >= 0)
    assert_on_device(
        (is_served == is_active).all() & ~is_shared.any(),
        "slots must give each sequence pages of the cache for start_positions plus its tokens, "
        "and no page that another sequence writes",
    )
    page = table[owners, (positions // page_size).clamp(0, width - 1)].long()
    is_stored = is_served[owners] & (positions >= 0)
    places = torch.where(is_stored, page * page_size + positions % page_size, -1)
    return places.flatten(), torch.where(is_served, ends, 0)


def check_cache_indices(
    cache: KVCache, table: Tensor, starts: Tensor, cu_seqlens: Tensor | None, tokens: int
) -> None:
    """What `locate_tokens` asserts, on the host, where the first fault can be named."""
    pages, page_size = cache.keys.shape[:2]
    counts = (
        [tokens] * len(table) if cu_seqlens is None else check_cu_seqlens_values(cu_seqlens, tokens)
    )
    writes: list[Access] = []
    for n, (row, start, count) in enumerate(
        zip(table.tolist(), starts.tolist(), counts, strict=True)
    ):
        if row[0] < 0 or count == 0:
            continue
        if not 0 <= start <= len(row) * page_size - count:
            raise ValueError(
                f"start_positions[{n}] must leave room for {count} tokens among the "
                f"{len(row) * page_size} of its pages, got {start}"
            )
        for i, page in enumerate(row[: (start + count - 1) // page_size + 1]):
            label = f"slots[{n}]" if len(row) == 1 else f"slots[{n}, {i}]"
            if not 0 <= page < pages:
                raise ValueError(f"{label} must be one of the cache's {pages} pages, got {page}")
            if i >= start // page_size:
                writes.append(Access(label, n, page))
    check_accesses(pages, writes)
