"""A block's smem: the matrices that it holds, a ring of those that stream past, and exchanges.

A block of keys holds v and k, and streams dO and q. A block of queries holds dO and q, and streams
v and k. An iteration takes two places of the ring, which may have an odd number.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, select
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import TILE_BYTES
from gdn_ops.attention.sm90.backward.variant import CONSUMERS, TILE, Variant

# The order of the two tensors that a block holds, or streams. The first is released earlier.
D_OUTPUT, QUERIES = VALUES, KEYS = range(2)
MATRICES_BYTES = 224 << 10
MOST_PLACES = 8
TERMS_BYTES = 4 * TILE
FP32_TILE_BYTES = 2 * TILE_BYTES
EXCHANGES = 3  # at most
_BARRIERS = MATRICES_BYTES + MOST_PLACES * TERMS_BYTES
SMEM_BYTES = _BARRIERS + 8 * (2 * MOST_PLACES + EXCHANGES + 1)


class Layout(NamedTuple):
    matrix_bytes: int
    held: int  # matrices of each of the two tensors
    places: int
    exchanges: int  # buffers, in which consumers pass on P in fp32, or both their tiles of dS


def layout_of(variant: Variant, holds_keys: bool) -> Layout:
    matrix_bytes = 2 * TILE * variant.dim
    if variant.is_wide:
        return Layout(matrix_bytes, 1, 4, 2) if holds_keys else Layout(matrix_bytes, 2, 3, 0)
    if variant.adds_dq:
        return Layout(matrix_bytes, 2, 5, EXCHANGES)
    return Layout(matrix_bytes, 2, MOST_PLACES, 0)


class Place(NamedTuple):
    matrix: Int32
    terms: Int32  # the log-sums that come with q, or the deltas that come with dO
    full: cute.Pointer
    empty: cute.Pointer
    phase: Int32


class Exchange(NamedTuple):
    buffer: Int32
    full: cute.Pointer
    phase: Int32


def _barrier(thread: ThreadCoords, index: Int32 | int) -> cute.Pointer:
    return ptx.mbarrier(thread.smem + _BARRIERS + 8 * index)


def _around(count: Int32, size: int) -> tuple[Int32, Int32]:
    """The index in a ring, and the parity of the lap."""
    lap = Int32(Uint32(count) // size)
    return count - lap * size, lap & 1


def held_matrix(layout: Layout, thread: ThreadCoords, tensor: int, index: Int32 | int = 0) -> Int32:
    return thread.smem + (tensor * layout.held + index) * layout.matrix_bytes


def held_full(thread: ThreadCoords) -> cute.Pointer:
    return _barrier(thread, 2 * MOST_PLACES + EXCHANGES)


def place_of(layout: Layout, thread: ThreadCoords, tensor: int, iteration: Int32) -> Place:
    index, phase = _around(2 * iteration + tensor, layout.places)
    matrix = thread.smem + (2 * layout.held + index) * layout.matrix_bytes
    terms = thread.smem + MATRICES_BYTES + index * TERMS_BYTES
    full, empty = _barrier(thread, index), _barrier(thread, MOST_PLACES + index)
    return Place(matrix, terms, full, empty, phase)


def wait_for_place(layout: Layout, thread: ThreadCoords, tensor: int, iteration: Int32) -> Place:
    place = place_of(layout, thread, tensor, iteration)
    cute.arch.mbarrier_wait(place.full, place.phase)
    return place


def _exchanges_start(layout: Layout) -> int:
    return (2 * layout.held + layout.places) * layout.matrix_bytes


def exchange_of(layout: Layout, thread: ThreadCoords, iteration: Int32) -> Exchange:
    """Iteration -1 has a buffer too, which counts as full from the start."""
    index, phase = _around(iteration + 2 * layout.exchanges, layout.exchanges)
    buffer = thread.smem + _exchanges_start(layout) + index * FP32_TILE_BYTES
    return Exchange(buffer, _barrier(thread, 2 * MOST_PLACES + index), phase)


def dq_rows(layout: Layout, thread: ThreadCoords) -> Int32:
    """A warp's 16 rows of 64 columns in fp32, on their way to the sums."""
    first = thread.smem + _exchanges_start(layout) + layout.exchanges * FP32_TILE_BYTES
    return first + (thread.warp_group * WARPS + thread.warp) * (FP32_TILE_BYTES // WARPS)


def init_barriers(variant: Variant, thread: ThreadCoords, holds_keys: Boolean) -> None:
    for index in range(MOST_PLACES):
        # Each of the producer's lanes also arrives for its share of the terms.
        cute.arch.mbarrier_init(_barrier(thread, index), select(holds_keys, Int32(1 + WARP), 1))
        cute.arch.mbarrier_init(_barrier(thread, MOST_PLACES + index), CONSUMERS * WARPS)
    writers = WARPS if variant.is_wide else CONSUMERS * WARPS
    for index in range(EXCHANGES):
        cute.arch.mbarrier_init(_barrier(thread, 2 * MOST_PLACES + index), writers)
    cute.arch.mbarrier_init(held_full(thread), 1)
    cute.arch.mbarrier_init_fence()
