"""The tile scheduler: a block's rows and keys. Tiles are numbered as in `forward_triton`."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import asm, select
from gdn_ops.attention.sm90.variant import Call, Variant

INDEX_TENSORS = ("cu_seqlens", "key_starts", "key_ends", "page_table")


class WorkTile(NamedTuple):
    batch_index: Int32  # in q
    kv_head: Int32
    sequence: Int32
    start: Int32  # its first query
    queries: Int32
    tile: Int32  # of its packed rows
    key_row: Int32  # of k, unless the sequence spans pages
    first_key: Int32
    length: Int32  # its keys; 0 if this block has none to see
    reach: Int32  # how many of them its first query sees, before clamping to 0 and the length
    last_key_tile: Int32  # the first iteration's
    iterations: Int32  # at least 1
    masked_iterations: Int32  # at least 1


def clamped(x: Any, high: Any) -> Any:
    return cutlass.min(cutlass.max(x, 0), high)


def quotient(x: Any, divisor: Any) -> Int32:
    """Of numbers that are not negative, which spares the correction of the sign."""
    return Int32(Uint32(x) // Uint32(divisor))


def load_index(
    call: Call, name: str, position: Any, high: Any, default: Any, only_if: Any
) -> Int32:
    """An entry of one of `INDEX_TENSORS`, clamped; or `default` if it is absent or not wanted."""
    first = getattr(call.at, name)
    is_wide = call.sizes.wide_indices >> INDEX_TENSORS.index(name) & 1
    size = select(only_if & (first != 0), 4 << is_wide, 0)
    text = "{.reg .pred p, q; setp.eq.b32 p, $2, 4; setp.eq.b32 q, $2, 8; mov.b64 $0, $3; "
    text += "@p ld.global.s32 $0, [$1]; @q ld.global.s64 $0, [$1];}"
    value = asm(text, [Int64], first + Int64(position) * size, size, Int64(default))[0]
    return Int32(clamped(value, Int64(high)))


def _padded_cu_seqlen(call: Call, n: Int32) -> Int32:
    """Entry n of `[0, *cu_seqlens, tokens]`."""
    tokens, is_inside = call.sizes.tokens, (n > 0) & (n <= call.sizes.sequences + 1)
    return load_index(call, "cu_seqlens", n - 1, tokens, select(n > 0, tokens, 0), is_inside)


@cute.jit
def _locate_rows(
    variant: Constexpr, call: Call, batch_index: Int32, tile_index: Int32
) -> tuple[Int32, Int32, Int32, Int32]:
    sequence, start, queries, tile = batch_index, Int32(0), call.sizes.tokens, tile_index
    if call.at.cu_seqlens != 0:
        n, beyond = Int32(0), call.sizes.sequences + 2
        while beyond - n > 1:
            middle = (n + beyond) >> 1
            first = quotient(_padded_cu_seqlen(call, middle) * variant.group, variant.rows) + middle
            n = select(first <= tile_index, middle, n)
            beyond = select(first <= tile_index, beyond, middle)
        sequence, start = n - 1, _padded_cu_seqlen(call, n)
        queries = _padded_cu_seqlen(call, n + 1) - start
        tile = tile_index - quotient(start * variant.group, variant.rows) - n
    return sequence, start, queries, tile


def _place_in_grid(call: Call) -> tuple[Int32, Int32, Int32]:
    """Heads whose keys fit in L2 together are worked on side by side, the longest tiles first."""
    sizes = call.sizes
    index = Int32(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0])
    first = quotient(index, sizes.together * sizes.tiles) * sizes.together
    index -= first * sizes.tiles
    width = cutlass.min(sizes.together, sizes.batch * sizes.kv_heads - first)
    tile_index = quotient(index, width)
    head = first + index - tile_index * width
    batch_index = quotient(head, sizes.kv_heads)
    return batch_index, head - batch_index * sizes.kv_heads, tile_index


def work_tile(variant: Variant, call: Call) -> WorkTile:
    sizes, (batch_index, kv_head, tile_index) = call.sizes, _place_in_grid(call)
    sequence, start, queries, tile = _locate_rows(variant, call, batch_index, tile_index)
    is_real, room = (sequence >= 0) & (sequence < sizes.sequences), sizes.key_tokens * sizes.pages
    first_key = load_index(call, "key_starts", sequence, room, 0, is_real)
    end_key = load_index(call, "key_ends", sequence, room, room, is_real)
    key_row = select(sizes.packed_keys != 0, Int32(0), sequence)
    key_row = load_index(call, "page_table", sequence, sizes.key_rows - 1, key_row, is_real)
    length = select(is_real, cutlass.max(end_key - first_key, 0), 0)
    reach = select(sizes.causal != 0, length - queries + 1, length)

    top = tile * variant.rows
    seen_by_all = clamped(quotient(top, variant.group) + reach, length)
    seen_by_any = clamped(quotient(top + variant.rows - 1, variant.group) + reach, length)
    key_tiles = quotient(seen_by_any + variant.keys - 1, variant.keys)
    share = quotient(key_tiles + sizes.splits - 1, sizes.splits)
    first = Int32(cute.arch.block_idx()[1]) * share
    end = cutlass.min(first + share, key_tiles)
    # A block with no keys takes one iteration, in which everything is masked.
    has_keys, iterations = end > first, cutlass.max(end - first, 1)
    masked = end - quotient(seen_by_all, variant.keys)
    masked_iterations = cutlass.max(cutlass.min(masked, iterations), 1)
    length, last_key_tile = select(has_keys, length, 0), select(has_keys, end - 1, 0)
    rows = (batch_index, kv_head, sequence, start, queries, tile)
    keys = (key_row, first_key, length, reach, last_key_tile, iterations, masked_iterations)
    # The compiler cannot see that lanes agree on what they have loaded.
    return WorkTile(*map(ptx.uniform, (*rows, *keys)))
