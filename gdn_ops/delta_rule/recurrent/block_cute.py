"""What the recurrence's CuTe DSL kernels share. Importing this module imports the DSL.

A block owns some columns of one head's state and moves them straight between global memory and
registers, in vectors along the pool's contiguous dimension. Its threads form a grid over K and V,
and all the sums over K that a token needs are taken in one exchange.

Tensors arrive as bare addresses and strides, which a launch passes far faster than tensors.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, const_expr
from cutlass.cute.runtime import nullptr

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, select
from gdn_ops._pools.assertions_cute import assert_cu_seqlens, assert_slots
from gdn_ops._runtime.launch import VECTOR_BYTES
from gdn_ops.delta_rule.recurrent.variant_cute import (
    Addresses,
    DraftGeometry,
    Geometry,
    Scalars,
    Variant,
)


class WorkCoords(NamedTuple):
    """What a thread works on."""

    sequence: Int64
    head: Int64
    key_thread: Int32
    value_thread: Int32
    first_key: Int32
    first_column: Int32


def scalar(address: cute.Pointer) -> cute.Tensor:
    return cute.make_tensor(address, cute.make_layout(1))


def vectors(address: cute.Pointer, width: int, layout: cute.Layout) -> cute.Tensor:
    """A global tensor that the compiler may access `width` elements at a time."""
    alignment = math.gcd(VECTOR_BYTES, width * address.dtype.width // 8)
    aligned = cute.make_ptr(
        address.dtype, address.toint(), cutlass.AddressSpace.gmem, assumed_align=alignment
    )
    return cute.make_tensor(aligned, layout)


def token_rows(
    variant: Variant,
    at: Addresses,
    geometry: Geometry,
    work: WorkCoords,
    origin: Int64,
    token: Int64,
) -> list[cute.Pointer]:
    """Where the block's head starts in q, k, v, a and b."""
    key_head = Int64(Uint32(work.head) // (variant.HV // variant.H))
    heads = (key_head, key_head, work.head, work.head, work.head)
    return [
        address + (origin * by_sequence + token * by_token + head * by_head)
        for address, head, (by_sequence, by_token, by_head) in zip(
            at[:5], heads, geometry.input_strides, strict=True
        )
    ]


def in_memory_order(registers: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(registers.iterator, cute.make_layout(cute.size(registers)))


def locate(variant: Variant, block: Int32) -> WorkCoords:
    tiling = variant.tiling
    tidx, block = Uint32(cute.arch.thread_idx()[0]), Uint32(block)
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


def key_layout(variant: Variant, by_key: int = 1) -> tuple[tuple[int, int], tuple[int, int]]:
    """Shape and strides of a thread's keys: runs of neighbours, interleaved with other threads'."""
    run, threads = variant.key_run, variant.tiling.key_threads
    return (run, variant.K // (run * threads)), (by_key, by_key * run * threads)


def state_tile(
    variant: Variant,
    pool: cute.Pointer,
    geometry: Geometry | DraftGeometry,
    work: WorkCoords,
    slot: Int64,
) -> cute.Tensor:
    """The thread's part of the pool, as (keys, columns)."""
    by_key, by_column = (1, variant.K) if variant.layout == "K" else (variant.V, 1)
    shape, strides = key_layout(variant, by_key)
    columns = variant.tiling.columns
    head = pool + (slot * geometry.pool_by_slot + work.head * geometry.pool_by_head)
    return vectors(
        head + (work.first_key * by_key + work.first_column * by_column),
        variant.key_run if variant.layout == "K" else columns,
        cute.make_layout((shape, columns), stride=(strides, by_column)),
    )


def fetch(sources: list[cute.Tensor], registers: list[cute.Tensor]) -> None:
    for source, register in zip(sources, registers, strict=True):
        cute.autovec_copy(source, register)


def make_reduction_buffer(variant: Variant) -> cute.Tensor | None:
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


def sum_over_keys(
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
def write_output(
    variant: Constexpr, o: cute.Pointer, work: WorkCoords, row: Int64, values: list[Float32]
) -> None:
    columns = variant.tiling.columns
    wide = cute.make_rmem_tensor(columns, Float32)
    for column in cutlass.range_constexpr(columns):
        wide[column] = values[column]
    if work.key_thread == 0:
        address = o + ((row * variant.HV + work.head) * variant.V + work.first_column)
        vectors(address, columns, wide.layout).store(wide.load().to(o.dtype))


def _load_cu_seqlen(at: Addresses, geometry: Geometry, index: Int64) -> Int64:
    """An entry of cu_seqlens, clamped to the tensor as in `gdn_ops._device.triton.sequences`."""
    entry = Int64(scalar(at.cu_seqlens + index)[0])
    return cutlass.min(cutlass.max(entry, Int64(0)), geometry.length)


def owned_rows(at: Addresses, geometry: Geometry) -> list[Int64]:
    """Where the first packed sequence starts, and the last one ends."""
    return [_load_cu_seqlen(at, geometry, n) for n in (Int64(0), geometry.sequences)]


def span(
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
def zero_unowned_rows(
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
        write_output(variant, at.o, work, row, [Float32(0.0)] * variant.tiling.columns)
        index += geometry.sequences


@cute.jit
def slot_of_block(variant: Constexpr, at: Addresses, block: Int32, blocks: Int32) -> Int64:
    """Negative past the last block. It bypasses L1, where a stale index must not linger."""
    slot = Int64(-1)
    if block < blocks:
        sequence = Uint32(block) // (variant.HV * variant.blocks_per_head)
        slot = Int64(cute.arch.load(at.indices + sequence, at.indices.dtype, cop="cg"))
    return slot


@cute.jit
def prefetch_share(
    variant: Constexpr, at: Addresses, geometry: Geometry, block: Int32, slot: Int64
) -> None:
    """Start a block's share of its head towards L2: one run of memory, whatever the layout."""
    blocks = variant.blocks_per_head
    share = variant.K * variant.V // blocks
    head, part = Int64(Uint32(block) // blocks % variant.HV), Int64(Uint32(block) % blocks)
    if (cute.arch.thread_idx()[0] == 0) & (slot >= 0) & (slot < geometry.slots):
        offset = slot * geometry.pool_by_slot + head * geometry.pool_by_head + part * share
        ptx.prefetch_bulk((at.pool + offset).toint(), share * at.pool.dtype.width // 8)


@cute.jit
def prefetch_own_and_wait(
    variant: Constexpr, at: Addresses, geometry: Geometry, block: Int32, blocks: Int32
) -> None:
    """The previous kernel may still write the index or the state; that only wastes a prefetch."""
    if const_expr(variant.prefetches):
        if (cute.arch.thread_idx()[0] == 0) & (block < geometry.lookahead):
            prefetch_share(variant, at, geometry, block, slot_of_block(variant, at, block, blocks))
        ptx.wait_for_previous_grid()


def assert_indices(variant: Variant, at: Addresses, geometry: Geometry) -> None:
    def cu_seqlen(n: Int32) -> Int64:
        return Int64(scalar(at.cu_seqlens + n)[0])

    def updated_slot(n: Int32) -> Int64:
        slot = Int64(scalar(at.indices + n)[0])
        if variant.tokens != "packed":
            return slot
        return select(cu_seqlen(n) < cu_seqlen(n + 1), slot, -1)

    sequences = Int32(geometry.sequences)
    if variant.tokens == "packed":
        assert_cu_seqlens(cu_seqlen, sequences, geometry.length, Int32(cute.arch.block_idx()[0]))
    assert_slots(updated_slot, sequences, geometry.slots, variant.tiling.threads)


def null_pointers(dtypes: Iterable[torch.dtype]) -> list[cute.Pointer]:
    """To compile with, as is `sample_numbers`."""
    return [nullptr(ELEMENT_TYPES[dtype], cutlass.AddressSpace.gmem) for dtype in dtypes]


def sample_numbers() -> tuple[Geometry, Scalars]:
    size = Int64(0)
    geometry = Geometry(size, size, size, size, size, ((size, size, size),) * 5, Int32(0))
    return geometry, Scalars(*[Float32(0.0)] * len(Scalars._fields))
