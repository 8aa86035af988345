"""How a warp group makes a record in its smem, and the prepare kernel, which stores records."""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import (
    WARPS,
    ThreadCoords,
    rematerialize,
    sync_warp_group,
    thread_coords,
)
from gdn_ops._device.cute.tiles import assign
from gdn_ops.delta_rule.chunked.sm90.channels import products_cute as products
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels.blocks_cute import (
    fetch_gates,
    load_block,
    pair_within_block,
    prefetch_chunk,
)
from gdn_ops.delta_rule.chunked.sm90.channels.route_cute import Recorded, load_recorded
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import Chunk, place_entry, record_of
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    HIGH_BYTES,
    IS_SPLIT,
    LOW_BYTES,
    Channels,
    ChannelVariant,
)
from gdn_ops.delta_rule.chunked.sm90.forward.routes_cute import checkpoints_until
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import load_checkpoint, span_of
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import is_leader
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call


@cute.jit
def _last_within(first: Int32, last: Int32, place: Int32, place_of: Constexpr) -> Int32:
    """The last index whose place is at most `place`, or else the first."""
    while first < last:
        middle = (first + last + 1) >> 1
        is_within = place_of(middle) <= place
        first, last = select(is_within, middle, first), select(is_within, last, middle - 1)
    return first


def _locate(
    variant: ChannelVariant, call: Call, place: Int32, recorded: Recorded | None = None
) -> tuple[Int32, ...]:
    """The first token of the chunk in this place, its leg's tokens from there, and its sequence's.

    A leg's first place is its first token over CHUNK, plus the number of legs before it. Of
    other sequences than the recorded ones, only the checkpoints count.
    """
    recorded = recorded or Recorded(Int64(0), call.sizes.sequences)

    def cuts_until(sequence: Int32, token: Int32) -> Int32:
        return Int32(0) if variant.pool is None else checkpoints_until(call, sequence, token)

    def place_of_sequence(rank: Int32) -> Int32:
        sequence = recorded.sequence(rank)
        start = span_of(call, sequence)[0]
        return start // CHUNK + rank + cuts_until(sequence, start)

    rank = _last_within(Int32(0), recorded.number - 1, place, place_of_sequence)
    sequence = recorded.sequence(rank)
    start, tokens = span_of(call, sequence)
    end, legs_before = start + tokens, rank
    if variant.pool is not None:
        first, last = cuts_until(sequence, start), cuts_until(sequence, end)

        def place_of_leg(cuts: Int32) -> Int32:
            return load_checkpoint(call, cuts - 1, cuts > 0).boundary // CHUNK + rank + cuts

        cuts = _last_within(first, last, place, place_of_leg)
        is_stepped = (tokens <= call.sizes.most_stepped) & (first == last)
        start = select(cuts > first, load_checkpoint(call, cuts - 1, cuts > first).boundary, start)
        end = select(cuts < last, load_checkpoint(call, cuts, cuts < last).boundary, end)
        end, legs_before = select(is_stepped, start, end), rank + cuts
    top = start + (place - start // CHUNK - legs_before) * CHUNK
    tokens_left = select(top >= start, end - top, 0)
    return ptx.uniform(top), ptx.uniform(cutlass.max(tokens_left, 0)), ptx.uniform(tokens)


def make_record(
    variant: ChannelVariant,
    call: Call,
    channels: Channels,
    thread: ThreadCoords,
    chunk: Chunk,
    is_short: Boolean,
    was_split: Int32,
    await_reader: Callable[[], None],
    kept: Any = None,
) -> Int32:
    """Return whether it is split. It may be read after the warp group's next barrier.

    `await_reader` waits until the previous record has been read. That is needed only half-way,
    unless either of them borrows the other's room.
    """
    here = functools.partial(rematerialize, thread)
    products.only_if(was_split != 0, await_reader)
    fetched = cute.make_rmem_tensor(4 * variant.g.itemsize, Int32)
    assign(fetched, fetch_gates(variant, call, channels, here(), chunk, 0))
    rate, repeats = load_block(variant, call, here(), chunk)
    # No token overwrites the part of a rounding error that lies outside the span of the keys. In
    # a long run of repeated keys those parts would add up, so a chunk within one is split.
    repeats = ~products.any_thread(thread, ~repeats)
    products.only_if(repeats, await_reader)
    own_scores, own_lower = (cute.make_rmem_tensor(8, Float32) for _ in range(2))
    pair_within_block(
        variant, call, channels, here(), chunk, fetched, rate, repeats, own_scores, own_lower
    )
    scores, lower = (
        products.row_of_blocks(thread, own_scores),
        cute.make_rmem_tensor(8 * (WARPS - 1), Float32),
    )
    lower.fill(0.0)
    await_reader()
    sync_warp_group(thread)
    products.share_decays(here())
    sync_warp_group(thread)
    products.pair_across_blocks(here(), scores, lower)
    sync_warp_group(thread)
    products.store_lower(here(), lower, own_lower)
    pairs = products.pair_operands(scores)
    grow, shrink = products.weight_powers(here())
    sync_warp_group(thread)
    products.carry_to_end(here(), repeats)
    # A short sequence's final state gets more than 16 bits.
    is_split = products.store_inverse(here(), grow, kept) | repeats | is_short
    flag = select(is_split, Int32(1), 0)
    ptx.store_shared(thread.smem + rows.RECORD + IS_SPLIT, [flag], only_if=is_leader(here()))
    products.store_products(here(), pairs, shrink, is_split, repeats)
    ptx.fence_proxy_async()
    return flag


@cute.jit
def _store_record(thread: ThreadCoords, record: Int64, is_split: Int32) -> None:
    sync_warp_group(thread)
    if thread.warp == 0:
        if is_split != 0:
            ptx.bulk_store(record + HIGH_BYTES, thread.smem + rows.LOW_RECORD, LOW_BYTES)
        ptx.bulk_store(record, thread.smem + rows.RECORD, HIGH_BYTES)


def _await_stores(thread: ThreadCoords) -> None:
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    sync_warp_group(thread)


def _chunk_at(
    variant: ChannelVariant, call: Call, recorded: Recorded, index: Int32
) -> tuple[Int32, ...]:
    """Its place and head, and what `_locate` finds."""
    heads = Uint32(call.sizes.value_heads)
    place, head = Int32(Uint32(index) // heads), Int32(Uint32(index) % heads)
    return place, head, *_locate(variant, call, place, recorded)


@cute.kernel
def prepare_kernel(
    variant: Constexpr, call: Call, channels: Channels, kept: Any = None, listed: Any = None
) -> None:
    """The blocks take turns at the places and heads: of the `listed` sequences, or else of all.

    The backward has each block of the inverses passed to `kept.of_chunk(...).store`.
    """
    thread, tidx, _ = thread_coords()
    block, blocks = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
    # A warp's work depends on its block of tokens. This spreads each kind over the schedulers.
    turn = Int32(Uint32(block) * Uint32(0x61C88647) >> 30)
    thread = thread._replace(warp_group=Int32(0), warp=(thread.warp + turn) & 3)
    ptx.wait_for_previous_grid()
    recorded = load_recorded(call, listed)
    end = select(recorded.number > 0, channels.places * call.sizes.value_heads, 0)
    if block < end:
        was_split, await_stores = Int32(0), functools.partial(_await_stores, thread)
        place, head, top, tokens, length = _chunk_at(variant, call, recorded, block)
        for index in cutlass.range(block + blocks, end + blocks, blocks, unroll=1):
            chunk, record = Chunk(top, tokens, head), record_of(call, channels, place, head)
            own = None if cutlass.const_expr(kept is None) else kept.of_chunk(call, place, chunk)
            is_first, is_short = (tokens > 0) & (head == 0) & (tidx == 0), length < CHUNK
            ptx.store_global(place_entry(call, channels, top), [place], only_if=is_first)
            place, head, top, tokens, length = _chunk_at(variant, call, recorded, index)
            following = Chunk(top, select(index < end, tokens, 0), head)
            prefetch_chunk(variant, call, channels, rematerialize(thread), following)
            if ptx.is_set(chunk.tokens):
                was_split = make_record(
                    variant, call, channels, thread, chunk, is_short, was_split, await_stores, own
                )
                _store_record(thread, record, was_split)
        cute.arch.cp_async_bulk_wait_group(0)
