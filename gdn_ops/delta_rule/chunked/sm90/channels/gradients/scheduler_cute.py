"""Which chunk and head a block takes next. An *item* is a chunk index, a key and a value head."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.copy_cute import Chunk
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.table_triton import FIELDS
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import Call, Variant


def fetch_entry(call: Call, thread: ThreadCoords, index: Int32) -> list[Int32]:
    """A lane loads one field. If all loaded the same, ptxas would wait to make it uniform."""
    address = call.at.table + 4 * (FIELDS.value * Int64(index) + Int64(thread.lane & 3))
    return ptx.load_global_or_zero(address, index < call.sizes.max_chunks, 1)


def chunk_of(item: Sequence[Int32], entry: Int32) -> Chunk:
    fields = (Int32(cute.arch.shuffle_sync(entry, lane)) for lane in range(FIELDS.value))
    return Chunk(*item, *fields)


def _next_key_head(call: Call, chunk: Chunk) -> list[Int32]:
    """The block's next chunk index and key head, with its first value head."""
    sizes = call.sizes
    index, key_head = chunk.index + sizes.chunk_step, chunk.key_head + sizes.head_step
    wraps = key_head >= sizes.key_heads
    index, key_head = select(wraps, index + 1, index), key_head - select(wraps, sizes.key_heads, 0)
    return [index, key_head, key_head * sizes.group]


def next_item(variant: Variant, call: Call, chunk: Chunk) -> list[Int32]:
    if not variant.is_grouped:
        return _next_key_head(call, chunk)
    beside = (chunk.index, chunk.key_head, chunk.head + 1)
    is_last = chunk.head + 1 == (chunk.key_head + 1) * call.sizes.group
    return [select(is_last, *x) for x in zip(_next_key_head(call, chunk), beside, strict=True)]


def _is_idle(call: Call, fields: cute.Tensor) -> Boolean:
    chunk = Chunk(*elements(fields))
    return cute.arch.vote_any_sync((chunk.tokens == 0) & (chunk.index < call.sizes.max_chunks))


@cute.jit
def _skip_idle(call: Call, thread: ThreadCoords, fields: cute.Tensor) -> None:
    while _is_idle(call, fields):
        item = _next_key_head(call, Chunk(*elements(fields)))
        assign(fields, chunk_of(item, *fetch_entry(call, thread, item[0])))


def first_busy(call: Call, thread: ThreadCoords, chunk: Chunk, fields: cute.Tensor) -> Chunk:
    """From this one on. It is also left in `fields`. Past the last, it has no tokens."""
    assign(fields, chunk)
    _skip_idle(call, thread, fields)
    assign(fields, [ptx.uniform(x) for x in elements(fields)])
    return Chunk(*elements(fields))
