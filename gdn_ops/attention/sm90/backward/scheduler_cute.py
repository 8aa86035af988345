"""What a block holds, and the order in which the other operand streams past it.

The grid has the blocks of keys first. They are few and long, and the blocks of queries fill the
SMs that they leave idle.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops.attention.backward.plan_triton import Record
from gdn_ops.attention.sm90.backward.variant import CONSUMERS, TILE, Call, Sizes, Variant
from gdn_ops.attention.sm90.scheduler_cute import clamped, quotient


class Block(NamedTuple):
    record: Record
    kv_head: Int32
    part: Int32  # a block of keys' split, or a block of queries' number in its slot


class Matrix(NamedTuple):
    """Of q or dO."""

    first: Int32  # position in the sequence
    head: Int32


def key_blocks(sizes: Sizes) -> Int32:
    return sizes.key_slots * sizes.kv_heads * sizes.splits


def _block_index() -> Int32:
    return Int32(cute.arch.block_idx()[0])


def holds_keys(variant: Variant, call: Call) -> Boolean:
    return Boolean(True) if variant.adds_dq else _block_index() < key_blocks(call.sizes)


def locate_block(variant: Variant, call: Call) -> Block:
    sizes, of_keys = call.sizes, holds_keys(variant, call)
    index = _block_index() - select(of_keys, Int32(0), key_blocks(sizes))
    parts = select(of_keys, sizes.splits, variant.slot_blocks)
    head_of_slot = quotient(index, parts)
    slot = quotient(head_of_slot, sizes.kv_heads)
    address = Int64(slot + select(of_keys, Int32(0), sizes.key_slots)) * (4 * len(Record._fields))
    words = [x for at in (0, 16) for x in ptx.load_global(call.at.records + address + at, Int32, 4)]
    kv_head, part = head_of_slot - slot * sizes.kv_heads, index - head_of_slot * parts
    # The compiler cannot see that lanes agree on what they have loaded.
    return Block(Record(*map(ptx.uniform, words)), ptx.uniform(kv_head), ptx.uniform(part))


def _tiles(tokens: Int32) -> Int32:
    return quotient(cutlass.max(tokens, 0) + TILE - 1, TILE)


def _matrix(variant: Variant, block: Block, first: Int32, number: Int32) -> Matrix:
    """Matrices are numbered by tile, and within it by the heads of the group."""
    tile = quotient(number, variant.group)
    return Matrix(first + tile * TILE, (block.kv_head - tile) * variant.group + number)


class QueryStream(NamedTuple):
    """The matrices that a block of keys takes. Those on the diagonal come first."""

    first: Int32
    iterations: Int32
    on_diagonal: Int32
    descends: Int32  # whether the others come last to first


def query_stream(variant: Variant, call: Call, block: Block) -> QueryStream:
    """The blocks of an even wave start together, and those of an odd one end together.

    So one starts from the last query and the other ends there, and both share their reads in L2.
    """
    record, splits = block.record, call.sizes.splits
    tiles = _tiles(record.queries - cutlass.max(record.first - record.reach, 0))
    first = record.queries - tiles * TILE
    diagonal = clamped(_tiles(record.first + variant.block_keys - 1 - record.reach - first), tiles)
    shares = (
        quotient(x * variant.group + splits - 1 - block.part, splits) for x in (tiles, diagonal)
    )
    descends = quotient(_block_index(), call.sizes.wave) & 1 ^ 1
    return QueryStream(*map(ptx.uniform, (first, *shares, descends)))


def streamed_queries(
    variant: Variant, call: Call, block: Block, stream: QueryStream, iteration: Int32
) -> Matrix:
    is_mirrored = (stream.descends != 0) & (iteration >= stream.on_diagonal)
    mirrored = stream.iterations - 1 + stream.on_diagonal - iteration
    number = select(is_mirrored, mirrored, iteration) * call.sizes.splits + block.part
    return _matrix(variant, block, stream.first, number)


def held_queries(variant: Variant, block: Block, consumer: Int32 | int) -> Matrix:
    return _matrix(variant, block, block.record.first, block.part * CONSUMERS + consumer)


class KeyStream(NamedTuple):
    """The tiles that a block of queries takes: the ragged one, and then from the diagonal back."""

    end: Int32
    iterations: Int32  # 0 if the block has no query
    masked: Int32


def key_stream(variant: Variant, block: Block) -> KeyStream:
    record, beyond = block.record, held_queries(variant, block, CONSUMERS - 1).first + TILE
    end = select(beyond > 0, cutlass.min(beyond + record.reach, record.keys), 0)
    return KeyStream(end, _tiles(end), cutlass.min(_tiles(end), 1 + variant.slot_queries // TILE))


def streamed_keys(stream: KeyStream, iteration: Int32) -> Int32:
    """The first position."""
    return stream.end - TILE * select(iteration == 0, stream.iterations, iteration)
