"""Fills smem: the conv's results, the gates, the pending entries and the Gram matrix.

Each `fetch_` only requests its inputs, so that all of them travel together.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.gates import exp, log1p_exp, sigmoid
from gdn_ops._device.cute.ptx import select
from gdn_ops.core.step.sm90.block_cute import WHOLE_WARP, Block, reduce_scatter
from gdn_ops.core.step.sm90.variant import DIM, WARPS


class Cursor(NamedTuple):
    pending: Int32
    first: Int32  # the entry that the first token takes
    is_full: cutlass.Boolean  # whether the pending entries must go into the pool to make room


class Channel(NamedTuple):
    """One of the conv's, as bits."""

    index: Int32
    taps: list[Int32]
    bias: list[Int32]
    inputs: list[Int32]


def _fetch(block: Block, name: str, index: Int32, first: Int64 | None = None) -> Int32:
    dtype = getattr(block.variant.dtypes, name)
    first = getattr(block.call.at, name) if first is None else first
    return ptx.load_bits(first + dtype.itemsize * Int64(index), dtype)


def _widen(block: Block, name: str, bits: list[Int32]) -> list[Float32]:
    return [ptx.widen(x, getattr(block.variant.dtypes, name)) for x in bits]


def fetch_cursor(block: Block) -> Float32:
    """All heads of a group have the same."""
    if not block.variant.ring_size:
        return Float32(0.0)
    at = block.in_ring(0, block.variant.sizes.pending_at + block.value_head(0))
    return ptx.load_global(at, Float32)[0]


def read_cursor(block: Block, stored: Float32) -> Cursor:
    """One that holds garbage may give wrong numbers, but never a stray access."""
    size = block.variant.ring_size
    pending = Int32(select(stored > 0.0, Float32(cute.arch.fmin(stored, float(size))), 0.0))
    pending = ptx.uniform(pending)
    is_full = pending + block.count > size
    return Cursor(pending, select(is_full, Int32(0), pending), is_full)


def fetch_channel(block: Block, index: Int32) -> Channel:
    variant = block.variant
    return Channel(
        index,
        [_fetch(block, "conv_weight", index * variant.width + i) for i in range(variant.width)],
        [] if variant.dtypes.conv_bias is None else [_fetch(block, "conv_bias", index)],
        [_fetch(block, "qkv", index, block.in_tokens("qkv", t)) for t in range(variant.tokens)],
    )


def _window(block: Block, channel: Channel) -> list[Int64]:
    by_slot, by_channel, by_column = block.call.by.conv_pool
    first = block.call.at.conv_pool + block.slot * by_slot + Int64(channel.index) * by_channel
    return [first + column * by_column for column in range(block.variant.columns)]


def fetch_window(block: Block, channel: Channel) -> list[Int32]:
    last = _window(block, channel)[1 - block.variant.width :]
    return [ptx.load_bits(address, block.variant.dtypes.conv_pool) for address in last]


def convolve(block: Block, channel: Channel, window: list[Int32], cursor: Cursor) -> list[Float32]:
    """Return each token's result. Move the window or, for drafts, save their inputs in the ring."""
    variant, dtype = block.variant, block.variant.dtypes.conv_pool
    inputs = _widen(block, "qkv", channel.inputs)
    series = _widen(block, "conv_pool", window) + inputs
    if variant.drafts:
        for token, x in enumerate(inputs):
            saved = block.in_ring(cursor.first + token, variant.sizes.inputs_at)
            saved += dtype.itemsize * Int64(channel.index)
            ptx.store_rounded(saved, x, dtype, token < block.count)
    else:
        for address, x in zip(_window(block, channel), series[-variant.columns :], strict=True):
            ptx.store_rounded(address, x, dtype)
    results = []
    for token in range(variant.tokens):
        total = sum(_widen(block, "conv_bias", channel.bias), Float32(0.0))
        for tap, x in zip(_widen(block, "conv_weight", channel.taps), series[token:], strict=False):
            total += tap * x
        results.append(total * sigmoid(total))
    return results


def fetch_norm_gates(block: Block, head: Int32, column: Int32) -> list[Int32]:
    index = block.value_head(head) * DIM + column
    gates = [
        _fetch(block, "z", index, block.in_tokens("z", t)) for t in range(block.variant.tokens)
    ]
    return [_fetch(block, "norm_weight", column), *gates]


def norm_gates(block: Block, fetched: list[Int32]) -> list[Float32]:
    (weight,), gates = _widen(block, "norm_weight", fetched[:1]), _widen(block, "z", fetched[1:])
    is_silu = block.variant.gate_activation == "silu"
    return [weight * (z * sigmoid(z) if is_silu else sigmoid(z)) for z in gates]


def _own_head(block: Block) -> Int32:
    """Warp h sees to the gates of head h, with a lane for each token or entry."""
    return block.value_head(Int32(cutlass.min(block.warp, block.variant.group - 1)))


def fetch_gates(block: Block) -> list[Int32]:
    head, by = _own_head(block), block.call.by
    a = block.in_tokens("a", block.lane) + Int64(head) * by.a[2]
    b = block.in_tokens("b", block.lane) + Int64(head) * by.b[2]
    raw = [ptx.load_bits(a, block.variant.dtypes.a), ptx.load_bits(b, block.variant.dtypes.b)]
    return [*raw, _fetch(block, "A_log", head), _fetch(block, "dt_bias", head)]


def store_gates(block: Block, fetched: list[Int32], cursor: Cursor) -> None:
    variant, lane = block.variant, block.lane
    names = ("a", "b", "A_log", "dt_bias")
    a, b, A_log, dt_bias = (_widen(block, n, [x])[0] for n, x in zip(names, fetched, strict=True))
    gate = -exp(A_log) * log1p_exp(a + dt_bias)
    own = block.at("gates", 2 * (block.warp * variant.tokens + lane))
    ptx.store_shared(
        own, [exp(gate), block.call.scalars.beta_scale * sigmoid(b)], lane < variant.tokens
    )
    if variant.ring_size:
        index = variant.sizes.gates_at + _own_head(block)
        entry = cutlass.min(lane, cutlass.max(cursor.pending - 1, Int32(0)))
        later = select(
            lane < cursor.pending, ptx.load_global(block.in_ring(entry, index), Float32)[0], 0.0
        )
        # Gates are only ever added: a difference of sums would lose small ones behind a huge one.
        for distance in (1, 2, 4, 8):
            later += cute.arch.shuffle_sync_down(later, distance)
        address = decay_address(block, block.warp, lane)
        ptx.store_shared(address, [exp(later)], lane <= variant.ring_size)
        ptx.store_global(block.in_ring(cursor.first + lane, index), [gate], lane < block.count)


def decay_address(block: Block, head: Int32, entry: Int32 | int) -> Int32:
    return block.at("decays", head * (block.variant.ring_size + 1) + entry)


def request_entry(block: Block, entry: Int32) -> None:
    """A warp copies a pending entry's key and corrections. `cp_async_wait_all` follows."""
    variant, own = block.variant, 4 * block.lane
    key = variant.sizes.keys_at + block.key_head * DIM
    copies: list[tuple[Any, Any]] = [(block.at("rows", (variant.vectors + entry) * DIM + own), key)]
    for head in range(variant.group):
        target = block.at("corrections", (entry * variant.group + head) * DIM + own)
        copies.append((target, block.value_head(head) * DIM))
    for target, index in copies:
        ptx.cp_async(target, block.in_ring(entry, index + own))


def _row(block: Block, row: Int32 | int) -> list[Float32]:
    return ptx.load_shared(block.at("rows", row * DIM + 4 * block.lane), Float32, 4)


def _gram_row(block: Block, row: Int32) -> None:
    own, vectors = _row(block, row), block.variant.vectors
    parts = [
        sum((x * y for x, y in zip(own, _row(block, vector), strict=True)), Float32(0.0))
        for vector in range(vectors)
    ]
    total, vector = reduce_scatter(parts, block.lane, WHOLE_WARP)
    is_first = block.lane & (32 // vectors - 1) == 0
    ptx.store_shared(block.at("gram", row * vectors + vector), total, is_first)


@cute.jit
def compute_gram(block: Constexpr, cursor: Cursor) -> None:
    for row in cutlass.range(block.warp, block.variant.vectors + cursor.pending, WARPS, unroll=1):
        _gram_row(block, row)


@cute.jit
def append_keys(block: Constexpr, cursor: Cursor) -> None:
    """Warp t appends the key of token t, and the first threads move their heads' cursors."""
    if block.warp < block.count:
        _append_key(block, cursor.first + block.warp)
    if block.tidx < block.variant.group:
        _move_cursors(block, cursor.first)


def _append_key(block: Block, entry: Int32) -> None:
    index = block.variant.sizes.keys_at + block.key_head * DIM + 4 * block.lane
    factor = block.l2norm_factor(2 * block.warp)
    ptx.store_global(block.in_ring(entry, index), [x * factor for x in _row(block, 2 * block.warp)])


def _move_cursors(block: Block, first: Int32) -> None:
    sizes, head = block.variant.sizes, block.value_head(block.tidx)
    pending, drafted = (first, block.count) if block.variant.drafts else (first + 1, 0.0)
    ptx.store_global(block.in_ring(0, sizes.pending_at + head), [Float32(pending)])
    ptx.store_global(block.in_ring(0, sizes.drafted_at + head), [Float32(drafted)])
