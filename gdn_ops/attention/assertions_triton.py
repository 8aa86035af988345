"""Device-side assertions of attention's indices, with the rules of `Attention.check`."""

import triton
import triton.language as tl

from gdn_ops._device.triton.sequences import assert_cu_seqlens

PAGES_BLOCK = tl.constexpr(512)


@triton.jit
def assert_indices(indices: tl.tuple, sizes: tl.tuple) -> None:
    """The programs of the grid's first axis take turns at the sequences."""
    cu_seqlens, cu_seqlens_k, key_lengths, key_starts, page_table = indices
    sequences, tokens, capacity, page_size, pages, width = sizes
    for n in range(tl.program_id(0), sequences, tl.num_programs(0)):
        if cu_seqlens is not None:
            assert_cu_seqlens(cu_seqlens, sequences, tokens, n, sequences)
        if cu_seqlens_k is not None:
            assert_cu_seqlens(cu_seqlens_k, sequences, capacity, n, sequences, OF_KEYS=True)
        if key_starts is not None:
            start = tl.load(key_starts + n)
            tl.device_assert((start >= 0) & (start <= capacity), "key_starts must lie in the cache")
        if key_lengths is not None:
            length = tl.load(key_lengths + n)
            fits = (length >= 0) & (length <= capacity)
            tl.device_assert(fits, "key_lengths must fit in the cache")
        if page_table is not None:
            row = page_table + tl.cast(n, tl.int64) * width
            for first in range(0, width, PAGES_BLOCK):
                columns = (first + tl.arange(0, PAGES_BLOCK)).to(tl.int64)
                page = tl.load(row + columns, columns < width, 0)
                is_right = (columns * page_size >= length) | ((page >= 0) & (page < pages))
                tl.device_assert(is_right, "page_table must name pages of k wherever it holds keys")
