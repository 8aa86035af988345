"""The kernel. A block owns all that it writes: its channels, its heads and their ring entries."""

import dataclasses
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, asm, select
from gdn_ops._device.cute.threads import dynamic_smem
from gdn_ops._device.cute.tiles import assign
from gdn_ops._pools.assertions_cute import assert_slots
from gdn_ops.core.step.sm90 import operands_cute as operands
from gdn_ops.core.step.sm90.block_cute import WHOLE_WARP, Block, reduce_scatter, regions
from gdn_ops.core.step.sm90.operands_cute import Channel, Cursor
from gdn_ops.core.step.sm90.state_cute import advance_head, fetch_state
from gdn_ops.core.step.sm90.variant import (
    DIM,
    THREADS,
    WARPS,
    Addresses,
    Call,
    Geometry,
    Scalars,
    Variant,
)

BLOCKS_PER_SM = 2  # one computes while the other's state arrives


def _with_slot(block: Block) -> Block:
    """The load bypasses L1, where an index from before the last kernel's end must not linger."""
    size = block.variant.dtypes.indices.itemsize
    address = block.call.at.indices + size * block.sequence
    (slot,) = asm(f"ld.global.cg.s{8 * size} $0, [$1];", [Int32 if size == 4 else Int64], address)
    return dataclasses.replace(block, slot=Int64(slot))


@cute.jit
def _prefetch_state(block: Constexpr, head: Int32) -> None:
    if (block.tidx == 0) & (head < block.variant.group):
        ptx.prefetch_bulk(block.in_pool(head), DIM * DIM * block.variant.dtypes.pool.itemsize)


def _prefetch_entry(block: Block, entry: Int32) -> None:
    sizes, group = block.variant.sizes, block.variant.group
    ptx.prefetch_bulk(block.in_ring(entry, block.value_head(0) * DIM), 4 * group * DIM)
    ptx.prefetch_bulk(block.in_ring(entry, sizes.keys_at + block.key_head * DIM), 4 * DIM)
    ptx.prefetch_bulk(block.in_ring(entry, sizes.gates_at), 4 * (sizes.inputs_at - sizes.gates_at))


@cute.jit
def _prefetch_start(block: Constexpr) -> None:
    """With blocks waiting for an SM, more than the first head would only crowd L2."""
    if block.is_live():
        _prefetch_state(block, Int32(0))
        if block.call.by.is_one_wave != 0:
            _prefetch_state(block, Int32(1))
            if (block.lane == 0) & (block.warp < block.variant.ring_size):
                _prefetch_entry(block, block.warp)


def _fetch_values(block: Block, first_head: int) -> tuple[Int32, Channel, list[Int32]]:
    """Half of the threads take each of two heads. Past the last head, they only load."""
    column, head = block.tidx & (DIM - 1), first_head + (block.warp >> 2)
    loaded = Int32(cutlass.min(head, block.variant.group - 1))
    index = (2 * block.variant.sizes.H + block.value_head(loaded)) * DIM + column
    gates = operands.fetch_norm_gates(block, loaded, column)
    return head, operands.fetch_channel(block, index), gates


def _store_rows(first: Int32, step: int, values: list[Float32]) -> None:
    for row, x in enumerate(values):
        ptx.store_shared(first + 4 * DIM * step * row, [x])


def _early_window(block: Block, first_head: int, channel: Channel) -> list[Int32]:
    """Empty if half of the threads have no head: they would read what the others write."""
    return operands.fetch_window(block, channel) if first_head + 1 < block.variant.group else []


def _convolve(block: Block, channel: Channel, window: list[Int32], cursor: Cursor) -> list[Float32]:
    window = window or operands.fetch_window(block, channel)
    return operands.convolve(block, channel, window, cursor)


@cute.jit
def _store_values(
    block: Constexpr, fetched: Constexpr, window: list[Int32], cursor: Cursor
) -> None:
    head, column = fetched[0], block.tidx & (DIM - 1)
    if head < block.variant.group:
        values = _convolve(block, fetched[1], window, cursor)
        _store_rows(block.at_token("values", head, 0, column), 1, values)
        gates = operands.norm_gates(block, fetched[2])
        _store_rows(block.at_token("norm_gates", head, 0, column), 1, gates)


def _write_row(block: Block, row: Int32, values: list[Float32]) -> None:
    """A warp's row of the result, by head and then token."""
    variant, dtype = block.variant, block.variant.dtypes.y
    head, token = row // variant.tokens, row % variant.tokens
    index = (block.sequence * block.count + token) * variant.sizes.HV + block.value_head(head)
    first = block.call.at.y + dtype.itemsize * (index * DIM + block.lane)
    for i, x in enumerate(values):
        ptx.store_rounded(first + dtype.itemsize * WARP * i, x, dtype, token < block.count)


def _normed_row(block: Block, row: Int32) -> list[Float32]:
    outputs, gates = (
        [
            ptx.load_shared(block.at(region, row * DIM + block.lane + i), Float32)[0]
            for i in range(0, DIM, WARP)
        ]
        for region in ("values", "norm_gates")
    )
    (squares,), _ = reduce_scatter([sum(x * x for x in outputs)], block.lane, WHOLE_WARP)
    factor = cute.math.rsqrt(squares * (1 / DIM) + block.call.scalars.norm_eps, fastmath=True)
    return [x * factor * gate for x, gate in zip(outputs, gates, strict=True)]


@cute.jit
def _step(block: Constexpr) -> None:
    variant, rows = block.variant, block.variant.group * block.variant.tokens
    # Half of the threads convolve the key, and half the query.
    column, is_query = block.tidx & (DIM - 1), block.warp >> 2
    index = (select(is_query == 0, Int32(variant.sizes.H), 0) + block.key_head) * DIM + column
    channel, values = operands.fetch_channel(block, index), _fetch_values(block, 0)
    gates = operands.fetch_gates(block)
    if block.is_live():
        _advance(block, channel, values, gates)
        for row in cutlass.range(block.warp, rows, WARPS, unroll=1):
            _write_row(block, row, _normed_row(block, row))
    else:
        for row in cutlass.range(block.warp, rows, WARPS, unroll=1):
            _write_row(block, row, [Float32(0.0)] * (DIM // WARP))


@cute.jit
def _advance(block: Constexpr, channel: Constexpr, values: Constexpr, gates: Constexpr) -> None:
    stored_cursor = operands.fetch_cursor(block)
    windows = operands.fetch_window(block, channel), _early_window(block, 0, values[1])
    words = fetch_state(block, 0)
    state = cute.make_rmem_tensor(len(words), Int32)
    assign(state, words)
    cursor = operands.read_cursor(block, stored_cursor)
    if cutlass.const_expr(block.variant.ring_size > 0):
        for entry in cutlass.range(block.warp, cursor.pending, WARPS, unroll=1):
            operands.request_entry(block, entry)

    vectors = operands.convolve(block, channel, windows[0], cursor)
    _store_rows(block.at("rows", block.tidx), 2, vectors)
    _store_values(block, values, windows[1], cursor)
    for head in cutlass.range_constexpr(2, block.variant.group, 2):
        more = _fetch_values(block, head)
        _store_values(block, more, _early_window(block, head, more[1]), cursor)
    if block.warp < block.variant.group:
        operands.store_gates(block, gates, cursor)
    ptx.cp_async_wait_all()
    cute.arch.sync_threads()
    operands.compute_gram(block, cursor)
    cute.arch.sync_threads()

    if cutlass.const_expr(block.variant.ring_size > 0):
        operands.append_keys(block, cursor)
    for own in cutlass.range(block.variant.group, unroll=1):
        _prefetch_state(block, own + 1)
        advance_head(block, own, state, cursor)
    cute.arch.sync_threads()


def _prefetch_and_step(block: Block) -> None:
    # The last kernel may still write the index or the state; that only wastes a prefetch.
    _prefetch_start(_with_slot(block))
    ptx.wait_for_previous_grid()
    _step(_with_slot(block))
    by, size = block.call.by, block.variant.dtypes.indices.itemsize

    def updated_slot(n: Int32) -> Int64:
        return ptx.load_integer(block.call.at.indices, n, Int32(size))

    assert_slots(updated_slot, Int32(by.sequences), by.slots, THREADS)


@cute.kernel
def _step_kernel(variant: Constexpr, call: Call) -> None:
    tidx, index = Int32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
    warp = ptx.uniform(cute.arch.warp_idx())
    smem = dynamic_smem(alignment=16)
    sequence, key_head = Int64(index // variant.sizes.H), Int32(index % variant.sizes.H)
    _prefetch_and_step(Block(variant, call, smem, tidx, warp, sequence, key_head, Int64(0)))


@cute.jit
def _launch(variant: Constexpr, at: Addresses, by: Geometry, scalars: Scalars, stream: Any) -> None:
    _step_kernel(variant, Call(at, by, scalars)).launch(
        grid=(Int32(by.sequences) * variant.sizes.H, 1, 1),
        block=(THREADS, 1, 1),
        smem=sum(regions(variant).values()),
        stream=stream,
        min_blocks_per_mp=BLOCKS_PER_SM,
        preferred_smem_carveout=50,  # per cent; left out, the DSL would ask a GPU at compile time
        use_pdl=True,
    )


def compile_step(variant: Variant, options: str) -> Any:
    """Return a function of the fields of `Call` and a stream, all as plain numbers."""
    wide = Int64(0)
    two, three = (wide,) * 2, (wide,) * 3
    call = Call(
        Addresses(*[wide] * len(Addresses._fields)),
        Geometry(wide, Int32(0), wide, two, two, three, three, three, two, wide, Int32(0)),
        Scalars(*[Float32(0.0)] * len(Scalars._fields)),
    )
    return cute.compile(_launch, variant, *call, make_fake_stream(), options=options)
