"""How a warp group makes a record in its smem, and the prepare kernel, which stores records."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import (
    WARPS,
    ThreadCoords,
    sync_warp_group,
    thread_coords,
)
from gdn_ops.delta_rule.chunked.sm90.channels import products_cute as products
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels.blocks_cute import pair_within_block
from gdn_ops.delta_rule.chunked.sm90.channels.gates_cute import Gates
from gdn_ops.delta_rule.chunked.sm90.channels.inputs_cute import Inputs, RowMaps, row_maps
from gdn_ops.delta_rule.chunked.sm90.channels.route_cute import Recorded, load_recorded
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import (
    Chunk,
    only_if,
    place_entry,
    record_of,
)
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


class Progress(NamedTuple):
    """What a warp group knows from one chunk to the next."""

    phase: Int32  # of the barrier of q and k
    was_split: Int32
    is_requested: Int32  # whether the next chunk's q and k are


def make_record(
    inputs: Inputs,
    channels: Channels,
    thread: ThreadCoords,
    chunks: tuple[Chunk, Chunk],
    is_short: Boolean,
    progress: Progress,
    await_reader: Callable[[], None],
    kept: Any = None,
) -> Progress:
    """Of the first chunk. The second will follow, if it has tokens.

    `await_reader` waits until the previous record has been read. That is needed only half-way,
    unless either of them borrows the other's room.
    """
    (chunk, following), here = chunks, functools.partial(rows.afresh, thread)
    first, is_spare = here(), thread.warp == 0  # the first block has the least work
    gates = Gates(inputs.variant, inputs.call, channels, chunk)
    fetched = gates.fetch(first)

    def catch_up() -> None:
        only_if(progress.was_split != 0, await_reader)
        only_if(is_spare, lambda: inputs.request(thread, chunk))

    only_if(progress.is_requested == 0, catch_up)
    inputs.wait(progress.phase)
    measures, repeats = inputs.measure(first, chunk)
    gates.activate(first, fetched, zero=measures.key_grows[0] & 1).store(first)
    measures.store(first)
    # No token overwrites the part of a rounding error that lies outside the span of the keys. In
    # a long run of repeated keys those parts would add up, so a chunk within one is split.
    repeats = ~products.any_thread(thread, ~repeats)
    only_if(repeats, await_reader)
    gain = products.share_decays(first)
    own_scores, own_lower = (cute.make_rmem_tensor(8, Float32) for _ in range(2))
    pair_within_block(first, measures, repeats, own_scores, own_lower)

    second, scores = here(), products.row_of_blocks(thread, own_scores)
    lower = cute.make_rmem_tensor(8 * (WARPS - 1), Float32)
    lower.fill(0.0)
    await_reader()
    products.store_gain(second, gain)
    sync_warp_group(thread)
    products.pair_across_blocks(second, scores, lower)
    weights, (grow, shrink) = products.load_weights(second), products.weight_powers(second)
    ptx.fence_proxy_async()
    sync_warp_group(thread)
    requests, phase = (following.tokens > 0) & ~repeats, progress.phase ^ 1
    only_if(is_spare & requests, lambda: inputs.request(thread, following))
    products.store_lower(second, lower, own_lower, weights)
    pairs = products.pair_operands(scores)

    third, inverse = here(), products.inverse_tiles(thread, repeats)
    sync_warp_group(thread)
    only_if(is_spare, lambda: gates._replace(chunk=following).prefetch(third))
    products.carry_to_end(third, repeats)
    # A short sequence's final state gets more than 16 bits.
    is_split = products.store_inverse(third, inverse, grow, kept) | repeats | is_short
    is_wasted, flag = requests & is_split, select(is_split, Int32(1), 0)
    only_if(is_wasted, lambda: inputs.wait(phase))  # the low parts need that room
    ptx.store_shared(thread.smem + rows.RECORD + IS_SPLIT, [flag], only_if=is_leader(third))
    products.store_products(third, pairs, inverse, shrink, is_split, repeats)
    ptx.fence_proxy_async()
    is_requested = select(requests & ~is_split, Int32(1), 0)
    return Progress(select(is_wasted, progress.phase, phase), flag, is_requested)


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


def _prepare(
    inputs: Inputs,
    channels: Channels,
    thread: ThreadCoords,
    place: Int32,
    chunks: tuple[Chunk, Chunk],
    is_short: Boolean,
    progress: Progress,
    kept: Any,
) -> Progress:
    call, chunk = inputs.call, chunks[0]
    is_first = (chunk.head == 0) & is_leader(thread)
    ptx.store_global(place_entry(call, channels, chunk.top), [place], only_if=is_first)
    kept = None if kept is None else kept.of_chunk(call, place, chunk)
    await_stores = functools.partial(_await_stores, thread)
    progress = make_record(inputs, channels, thread, chunks, is_short, progress, await_stores, kept)
    _store_record(thread, record_of(call, channels, place, chunk.head), progress.was_split)
    return progress


@cute.kernel
def _prepare_kernel(
    variant: Constexpr, call: Call, channels: Channels, maps: RowMaps, kept: Any, listed: Any
) -> None:
    thread, tidx, _ = thread_coords()
    block, blocks = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
    # A warp's work depends on its block of tokens. This spreads each kind over the schedulers.
    turn = Int32(Uint32(block) * Uint32(0x61C88647) >> 30)
    thread = thread._replace(warp_group=Int32(0), warp=(thread.warp + turn) & 3)
    full = thread.smem + rows.WORK_BYTES
    if tidx == 0:
        cute.arch.mbarrier_init(ptx.mbarrier(full), 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    recorded = load_recorded(call, listed)
    end = select(recorded.number > 0, channels.places * call.sizes.value_heads, 0)
    if block < end:
        progress = Progress(Int32(0), Int32(0), Int32(0))
        place, head, top, tokens, length = _chunk_at(variant, call, recorded, block)
        for index in cutlass.range(block + blocks, end + blocks, blocks, unroll=1):
            own, chunk, is_short = place, Chunk(top, tokens, head), length < CHUNK
            place, head, top, tokens, length = _chunk_at(variant, call, recorded, index)
            chunks = (chunk, Chunk(top, select(index < end, tokens, 0), head))
            if ptx.is_set(chunk.tokens):
                inputs = Inputs(variant, call, maps, full)
                progress = _prepare(inputs, channels, thread, own, chunks, is_short, progress, kept)
        cute.arch.cp_async_bulk_wait_group(0)


def prepare_kernel(
    variant: ChannelVariant, call: Call, channels: Channels, kept: Any = None, listed: Any = None
) -> Any:
    """Its blocks take turns at the places and heads: of the `listed` sequences, or else of all.

    The backward has each block of the inverses passed to `kept.of_chunk(...).store`.
    """
    return _prepare_kernel(variant, call, channels, row_maps(variant, call), kept, listed)
