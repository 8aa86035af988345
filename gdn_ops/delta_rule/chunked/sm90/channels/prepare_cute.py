"""The prepare kernel: a block of four warps makes one record."""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    WARPS,
    ThreadCoords,
    rematerialize,
    thread_coords,
)
from gdn_ops._device.cute.tiles import assign
from gdn_ops.delta_rule.chunked.sm90.channels import products_cute as products
from gdn_ops.delta_rule.chunked.sm90.channels.blocks_cute import (
    fetch_gates,
    load_block,
    pair_within_block,
    prefetch_gates,
)
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import Chunk, place_entry, record_of
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    IS_SPLIT,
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


def _locate(variant: ChannelVariant, call: Call, place: Int32) -> tuple[Int32, ...]:
    """The first token of the chunk in this place, its leg's tokens from there, and its sequence's.

    A leg's first place is its first token over CHUNK, plus the number of legs before it.
    """

    def cuts_until(sequence: Int32, token: Int32) -> Int32:
        return Int32(0) if variant.pool is None else checkpoints_until(call, sequence, token)

    def place_of_sequence(sequence: Int32) -> Int32:
        start = span_of(call, sequence)[0]
        return start // CHUNK + sequence + cuts_until(sequence, start)

    sequence = _last_within(Int32(0), call.sizes.sequences - 1, place, place_of_sequence)
    start, tokens = span_of(call, sequence)
    end, legs_before = start + tokens, sequence
    if variant.pool is not None:
        first, last = cuts_until(sequence, start), cuts_until(sequence, end)

        def place_of_leg(cuts: Int32) -> Int32:
            return load_checkpoint(call, cuts - 1, cuts > 0).boundary // CHUNK + sequence + cuts

        cuts = _last_within(first, last, place, place_of_leg)
        is_stepped = (tokens <= call.sizes.most_stepped) & (first == last)
        start = select(cuts > first, load_checkpoint(call, cuts - 1, cuts > first).boundary, start)
        end = select(cuts < last, load_checkpoint(call, cuts, cuts < last).boundary, end)
        end, legs_before = select(is_stepped, start, end), sequence + cuts
    top = start + (place - start // CHUNK - legs_before) * CHUNK
    tokens_left = select(top >= start, end - top, 0)
    return ptx.uniform(top), ptx.uniform(cutlass.max(tokens_left, 0)), ptx.uniform(tokens)


def _prepare(
    variant: ChannelVariant,
    call: Call,
    channels: Channels,
    thread: ThreadCoords,
    chunk: Chunk,
    is_short: Any,
    kept: Any = None,
) -> None:
    here = functools.partial(rematerialize, thread)
    prefetch_gates(variant, call, channels, thread, chunk)
    rate, repeats = load_block(variant, call, thread, chunk)
    fetched = cute.make_rmem_tensor(4 * variant.g.itemsize, Int32)
    assign(fetched, fetch_gates(variant, call, channels, here(), chunk, 0))
    # No token overwrites the part of a rounding error that lies outside the span of the keys. In
    # a long run of repeated keys those parts would add up, so a chunk within one is split.
    repeats = ~ptx.named_barrier_any(Int32(0), WARP_GROUP, ~repeats)
    scores, lower = (cute.make_rmem_tensor(8 * WARPS, Float32) for _ in range(2))
    pair_within_block(variant, call, channels, here(), chunk, fetched, rate, repeats, scores, lower)
    for sums in (scores, lower):
        assign(sums, [Float32(0.0)] * (8 * WARPS - 8), 8)
    cute.arch.sync_threads()
    products.share_decays(here(), chunk)
    cute.arch.sync_threads()
    products.pair_across_blocks(here(), chunk, scores, lower)
    cute.arch.sync_threads()
    products.store_lower(here(), lower)
    grow, shrink = products.weight_powers(here())
    cute.arch.sync_threads()
    # A short sequence's final state gets more than 16 bits.
    is_split = products.store_inverse(here(), grow, kept) | repeats | is_short
    flag = select(is_split, Int32(1), 0)
    ptx.store_global(chunk.record + IS_SPLIT, [flag], only_if=is_leader(here()))
    products.store_scores(here(), chunk, scores, shrink, is_split)
    products.store_writes(here(), chunk, shrink, is_split, repeats)


@cute.kernel
def prepare_kernel(variant: Constexpr, call: Call, channels: Channels, kept: Any = None) -> None:
    """The backward has the inverses `kept`, as `backward.inverses_cute` does it."""
    thread, tidx, _ = thread_coords()
    index, heads = Uint32(cute.arch.block_idx()[0]), Uint32(call.sizes.value_heads)
    place, head = Int32(index // heads), Int32(index % heads)
    # A warp's work depends on its block of tokens. This spreads each kind over the schedulers.
    thread = thread._replace(warp=(thread.warp + Int32(index * Uint32(0x61C88647) >> 30)) & 3)
    ptx.wait_for_previous_grid()
    top, tokens, length = _locate(variant, call, place)
    chunk = Chunk(top, tokens, head, record_of(call, channels, place, head))
    is_first = (tokens > 0) & (head == 0) & (tidx == 0)
    ptx.store_global(place_entry(call, channels, top), [place], only_if=is_first)
    prepare = functools.partial(_prepare, variant, call, channels, thread, chunk, length < CHUNK)
    if cutlass.const_expr(kept is not None):
        prepare = functools.partial(prepare, kept.of_chunk(call, place, chunk))
    products.only_if(tokens > 0, prepare)
