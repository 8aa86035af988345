"""The pooled update in CuTe DSL. Importing this module imports the DSL.

A block owns some columns of one head's state and moves them straight between global memory and
registers, in vectors along the pool's contiguous dimension. Its threads form a grid over K and V,
and all the sums over K that a token needs are taken in one exchange.

From sm_90 on, the kernel also keeps memory busy where loads alone cannot. Its first blocks start
while the previous kernel drains and prefetch their states, and blocks prefetch for later ones.

Tensors arrive as bare addresses and strides, which a launch passes far faster than tensors.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, const_expr
from cutlass.cute.runtime import make_fake_stream, nullptr

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, select
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops._pools.assertions_cute import assert_cu_seqlens, assert_slots
from gdn_ops._pools.rounding_cute import dither_words
from gdn_ops._runtime.launch import VECTOR_BYTES
from gdn_ops.delta_rule.recurrent.step_cute import advance, gates, partial_sums, widen
from gdn_ops.delta_rule.recurrent.variant_cute import Addresses, Geometry, Scalars, Variant


class WorkCoords(NamedTuple):
    """What a thread works on."""

    sequence: Int64
    head: Int64
    key_thread: Int32
    value_thread: Int32
    first_key: Int32
    first_column: Int32


def _scalar(address: cute.Pointer) -> cute.Tensor:
    return cute.make_tensor(address, cute.make_layout(1))


def _vectors(address: cute.Pointer, width: int, layout: cute.Layout) -> cute.Tensor:
    """A global tensor that the compiler may access `width` elements at a time."""
    alignment = math.gcd(VECTOR_BYTES, width * address.dtype.width // 8)
    aligned = cute.make_ptr(
        address.dtype, address.toint(), cutlass.AddressSpace.gmem, assumed_align=alignment
    )
    return cute.make_tensor(aligned, layout)


def _in_memory_order(registers: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(registers.iterator, cute.make_layout(cute.size(registers)))


def _locate(variant: Variant) -> WorkCoords:
    tiling = variant.tiling
    tidx, block = Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
    if variant.layout == "K":
        key_thread, value_thread = tidx % tiling.key_threads, tidx // tiling.key_threads
    else:
        key_thread, value_thread = tidx // tiling.value_threads, tidx % tiling.value_threads
    blocks = variant.blocks_per_head
    first_column = (block % blocks * tiling.value_threads + value_thread) * tiling.columns
    return WorkCoords(
        Int64(block // (blocks * variant.HV)),
        Int64(block // blocks % variant.HV),
        Int32(key_thread),
        Int32(value_thread),
        Int32(key_thread * variant.key_run),
        Int32(first_column),
    )


def _key_layout(variant: Variant, by_key: int = 1) -> tuple[tuple[int, int], tuple[int, int]]:
    """Shape and strides of a thread's keys: runs of neighbours, interleaved with other threads'."""
    run, threads = variant.key_run, variant.tiling.key_threads
    return (run, variant.K // (run * threads)), (by_key, by_key * run * threads)


def _state_tile(
    variant: Variant, at: Addresses, geometry: Geometry, work: WorkCoords, slot: Int64
) -> cute.Tensor:
    """The thread's part of the pool, as (keys, columns)."""
    by_key, by_column = (1, variant.K) if variant.layout == "K" else (variant.V, 1)
    shape, strides = _key_layout(variant, by_key)
    columns = variant.tiling.columns
    head = at.pool + (slot * geometry.pool_by_slot + work.head * geometry.pool_by_head)
    return _vectors(
        head + (work.first_key * by_key + work.first_column * by_column),
        variant.key_run if variant.layout == "K" else columns,
        cute.make_layout((shape, columns), stride=(strides, by_column)),
    )


def _token_inputs(
    variant: Variant,
    at: Addresses,
    geometry: Geometry,
    work: WorkCoords,
    origin: Int64,
    token: Int64,
) -> list[cute.Tensor]:
    """The thread's parts of q, k, v, a and b in global memory."""
    key_head = Int64(Uint32(work.head) // (variant.HV // variant.H))
    heads = (key_head, key_head, work.head, work.head, work.head)
    q, k, v, a, b = (
        address + (origin * by_sequence + token * by_token + head * by_head)
        for address, head, (by_sequence, by_token, by_head) in zip(
            at[:5], heads, geometry.input_strides, strict=True
        )
    )
    shape, strides = _key_layout(variant)
    keys, columns = cute.make_layout(shape, stride=strides), variant.tiling.columns
    return [
        _vectors(q + work.first_key, variant.key_run, keys),
        _vectors(k + work.first_key, variant.key_run, keys),
        _vectors(v + work.first_column, columns, cute.make_layout(columns)),
        _scalar(a),
        _scalar(b),
    ]


def _gate_parameters(variant: Variant, at: Addresses, work: WorkCoords) -> list[Any]:
    return [_scalar(x + work.head)[0] for x in (at.A_log, at.dt_bias) if variant.raw_gates]


def _fetch(sources: list[cute.Tensor], registers: list[cute.Tensor]) -> None:
    for source, register in zip(sources, registers, strict=True):
        cute.autovec_copy(source, register)


def _make_reduction_buffer(variant: Variant) -> cute.Tensor | None:
    """Smem for sums that span warps: (sums, value thread, warp, parity of the token).

    With a buffer for each parity, one barrier a token keeps writers from overtaking readers.
    """
    tiling = variant.tiling
    if variant.layout == "K" or tiling.threads <= WARP:
        return None
    sums = 2 * tiling.columns + 4  # those of `partial_sums`, padded to whole vectors
    layout = cute.make_layout((sums, tiling.value_threads, tiling.threads // WARP, 2))
    return cute.make_tensor(
        cute.arch.alloc_smem(Float32, cute.cosize(layout), VECTOR_BYTES), layout
    )


@cute.jit
def _sum_across_warps(
    variant: Constexpr,
    reduction_buffer: cute.Tensor,
    work: WorkCoords,
    parity: Int32,
    parts: list[Float32],
) -> list[Float32]:
    key_threads_per_warp = WARP // variant.tiling.value_threads
    sums = cute.make_rmem_tensor(reduction_buffer.shape[0], Float32)
    sums.fill(0.0)
    for i in cutlass.range_constexpr(len(parts)):
        sums[i] = parts[i]
    if work.key_thread % key_threads_per_warp == 0:
        warp = work.key_thread // key_threads_per_warp
        cute.autovec_copy(sums, reduction_buffer[None, work.value_thread, warp, parity])
    cute.arch.sync_threads()
    total = reduction_buffer[None, work.value_thread, 0, parity].load()
    for other in cutlass.range_constexpr(1, reduction_buffer.shape[2]):
        total += reduction_buffer[None, work.value_thread, other, parity].load()
    return [total[i] for i in range(len(parts))]


def _sum_over_keys(
    variant: Variant,
    reduction_buffer: cute.Tensor | None,
    work: WorkCoords,
    parity: Int32,
    parts: list[Float32],
) -> list[Float32]:
    """Give every thread the totals of the threads that share its columns."""
    tiling = variant.tiling
    distance = 1 if variant.layout == "K" else tiling.value_threads
    lanes = min(WARP, distance * tiling.key_threads)
    while distance < lanes:
        parts = [part + cute.arch.shuffle_sync_bfly(part, distance) for part in parts]
        distance *= 2
    if reduction_buffer is None:
        return parts
    return _sum_across_warps(variant, reduction_buffer, work, parity, parts)


@cute.jit
def _write_output(
    variant: Constexpr, o: cute.Pointer, work: WorkCoords, row: Int64, values: list[Float32]
) -> None:
    columns = variant.tiling.columns
    wide = cute.make_rmem_tensor(columns, Float32)
    for column in cutlass.range_constexpr(columns):
        wide[column] = values[column]
    if work.key_thread == 0:
        address = o + ((row * variant.HV + work.head) * variant.V + work.first_column)
        _vectors(address, columns, wide.layout).store(wide.load().to(o.dtype))


def _load_cu_seqlen(at: Addresses, geometry: Geometry, index: Int64) -> Int64:
    """An entry of cu_seqlens, clamped to the tensor as in `gdn_ops._device.triton.sequences`."""
    entry = Int64(_scalar(at.cu_seqlens + index)[0])
    return cutlass.min(cutlass.max(entry, Int64(0)), geometry.length)


def _span(
    variant: Variant, at: Addresses, geometry: Geometry, sequence: Int64
) -> tuple[Int64, Int32]:
    """A sequence's first row and its number of tokens."""
    if variant.tokens == "one":
        return sequence, Int32(1)
    if variant.tokens == "dense":
        return sequence * geometry.length, Int32(geometry.length)
    start = _load_cu_seqlen(at, geometry, sequence)
    return start, Int32(cutlass.max(_load_cu_seqlen(at, geometry, sequence + 1) - start, Int64(0)))


@cute.jit
def _zero_unowned_rows(
    variant: Constexpr,
    at: Addresses,
    geometry: Geometry,
    work: WorkCoords,
    first: Int64,
    end: Int64,
) -> None:
    """The sequences take turns at the rows before the first of them and after the last."""
    owned = cutlass.max(end - first, Int64(0))
    index = work.sequence
    while index < geometry.length - owned:
        row = select(index < first, index, index + owned)
        _write_output(variant, at.o, work, row, [Float32(0.0)] * variant.tiling.columns)
        index += geometry.sequences


@cute.jit
def _slot_of_block(variant: Constexpr, at: Addresses, block: Int32) -> Int64:
    """Negative past the grid's end. It bypasses L1, where a stale index must not linger."""
    slot = Int64(-1)
    if block < cute.arch.grid_dim()[0]:
        sequence = Uint32(block) // (variant.HV * variant.blocks_per_head)
        slot = Int64(cute.arch.load(at.indices + sequence, at.indices.dtype, cop="cg"))
    return slot


@cute.jit
def _prefetch_share(
    variant: Constexpr, at: Addresses, geometry: Geometry, block: Int32, slot: Int64
) -> None:
    """Start a block's share of its head towards L2: one run of memory, whatever the layout."""
    blocks = variant.blocks_per_head
    share = variant.K * variant.V // blocks
    head, part = Int64(Uint32(block) // blocks % variant.HV), Int64(Uint32(block) % blocks)
    if (cute.arch.thread_idx()[0] == 0) & (slot >= 0) & (slot < geometry.slots):
        offset = slot * geometry.pool_by_slot + head * geometry.pool_by_head + part * share
        ptx.prefetch_bulk((at.pool + offset).toint(), share * at.pool.dtype.width // 8)


def _assert_indices(variant: Variant, at: Addresses, geometry: Geometry) -> None:
    def cu_seqlen(n: Int32) -> Int64:
        return Int64(_scalar(at.cu_seqlens + n)[0])

    def updated_slot(n: Int32) -> Int64:
        slot = Int64(_scalar(at.indices + n)[0])
        if variant.tokens != "packed":
            return slot
        return select(cu_seqlen(n) < cu_seqlen(n + 1), slot, -1)

    sequences = Int32(geometry.sequences)
    if variant.tokens == "packed":
        assert_cu_seqlens(cu_seqlen, sequences, geometry.length, Int32(cute.arch.block_idx()[0]))
    assert_slots(updated_slot, sequences, geometry.slots, variant.tiling.threads)


@cute.kernel
def _update_kernel(variant: Constexpr, at: Addresses, geometry: Geometry, scalars: Scalars) -> None:
    work, block = _locate(variant), cute.arch.block_idx()[0]
    reduction_buffer = _make_reduction_buffer(variant)
    if const_expr(variant.prefetches):
        # The previous kernel may still write the index or the state; that only wastes a prefetch.
        if (cute.arch.thread_idx()[0] == 0) & (block < geometry.lookahead):
            _prefetch_share(variant, at, geometry, block, _slot_of_block(variant, at, block))
        ptx.wait_for_previous_grid()

    # Everything that does not depend on the slot is requested while the slot is on its way.
    slot = Int64(_scalar(at.indices + work.sequence)[0])
    if const_expr(variant.prefetches):
        later_block = block + geometry.lookahead
        later_slot = _slot_of_block(variant, at, later_block)
    start, size = _span(variant, at, geometry, work.sequence)
    origin = work.sequence
    if const_expr(variant.tokens == "packed"):
        origin = start
        first, end = (
            _load_cu_seqlen(at, geometry, Int64(0)),
            _load_cu_seqlen(at, geometry, geometry.sequences),
        )
    parameters = _gate_parameters(variant, at, work)
    sources = _token_inputs(variant, at, geometry, work, origin, Int64(0))
    inputs = [cute.make_fragment_like(source) for source in sources]
    if size > 0:
        _fetch(sources, inputs)
    cute.arch.sync_warp()  # or ptxas sinks these loads to their uses, one latency after another

    # An empty sequence may name a slot that another one is writing.
    live = (slot >= 0) & (slot < geometry.slots) & (size > 0)
    tile = _state_tile(variant, at, geometry, work, slot)
    stored = cute.make_fragment_like(tile)
    stored.fill(0.0)
    if live:
        cute.autovec_copy(tile, stored)
    if const_expr(variant.prefetches):
        _prefetch_share(variant, at, geometry, later_block, later_slot)
    state = cute.make_fragment_like(stored, Float32)
    words = _in_memory_order(cute.recast_tensor(stored, Int32))
    assign(_in_memory_order(state), ptx.widen_words(elements(words), variant.dtypes.pool))

    for token in cutlass.range(size, unroll=1):
        q, k, v, (a,), (b,) = [widen(registers) for registers in inputs]
        decay, beta = gates(a, b, parameters, scalars)
        parts = partial_sums(state, q, k)
        sums = _sum_over_keys(variant, reduction_buffer, work, token & 1, parts)
        o = advance(state, k, v, decay, beta, sums, variant.l2norm_qk)
        o = [select(live, x * scalars.scale, 0.0) for x in o]
        _write_output(variant, at.o, work, start + token, o)
        if token + 1 < size:
            _fetch(_token_inputs(variant, at, geometry, work, origin, Int64(token + 1)), inputs)

    if live:
        assign(words, list(dither_words(elements(_in_memory_order(state)), variant.dtypes.pool)))
        cute.autovec_copy(stored, tile)
    if const_expr(variant.tokens == "packed"):
        _zero_unowned_rows(variant, at, geometry, work, first, end)
    _assert_indices(variant, at, geometry)


@cute.jit
def _launch(
    variant: Constexpr, at: Addresses, geometry: Geometry, scalars: Scalars, stream: Any
) -> None:
    _update_kernel(variant, at, geometry, scalars).launch(
        grid=(Int32(geometry.sequences) * (variant.HV * variant.blocks_per_head), 1, 1),
        block=(variant.tiling.threads, 1, 1),
        stream=stream,
        min_blocks_per_mp=variant.blocks_per_sm,
        preferred_smem_carveout=25,  # per cent; left out, the DSL would ask a GPU at compile time
        use_pdl=variant.prefetches,
    )


def compile_update(variant: Variant, options: str) -> Any:
    """Return a function of `(Addresses, Geometry, Scalars, stream)`, all as plain numbers."""
    at = Addresses(
        *(nullptr(ELEMENT_TYPES[dtype], cutlass.AddressSpace.gmem) for dtype in variant.dtypes)
    )
    size = Int64(0)
    geometry = Geometry(size, size, size, size, size, ((size, size, size),) * 5, Int32(0))
    scalars = Scalars(*[Float32(0.0)] * len(Scalars._fields))
    return cute.compile(
        _launch, variant, at, geometry, scalars, make_fake_stream(), options=options
    )
