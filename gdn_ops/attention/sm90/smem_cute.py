"""The kernel's smem: the queries, and the pipelines of keys and of values with their barriers.

The consumer warp groups come first, and the producer last. The mainloop's iterations go from the
block's last tile of keys back to its first.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, ThreadCoords
from gdn_ops.attention.sm90.variant import GROUP_ROWS, Variant

KEYS, VALUES = range(2)


class Stage(NamedTuple):
    """A pipeline stage of keys, or of values."""

    tile: Int32
    full: cute.Pointer
    empty: cute.Pointer
    phase: Int32


def threads(variant: Variant) -> int:
    return (variant.consumers + 1) * WARP_GROUP


def tile_bytes(variant: Variant) -> int:
    return 2 * variant.keys * variant.columns


def _first_tile(variant: Variant) -> int:
    return 2 * variant.rows * variant.columns


def _first_barrier(variant: Variant) -> int:
    return _first_tile(variant) + 2 * variant.stages * tile_bytes(variant)


def smem_bytes(variant: Variant) -> int:
    return _first_barrier(variant) + 2 * variant.stages * 16 + 8


def own_tile(variant: Variant, thread: ThreadCoords) -> Int32:
    """A consumer's queries. Its gates replace them, and then its output."""
    return thread.smem + thread.warp_group * (2 * GROUP_ROWS * variant.columns)


def stage_of(variant: Variant, thread: ThreadCoords, kind: int, iteration: Int32 | int) -> Stage:
    lap = Int32(Uint32(iteration) // variant.stages)
    index = kind * variant.stages + Int32(Uint32(iteration) % variant.stages)
    barriers = thread.smem + _first_barrier(variant) + 16 * index
    tile = thread.smem + _first_tile(variant) + index * tile_bytes(variant)
    return Stage(tile, ptx.mbarrier(barriers), ptx.mbarrier(barriers + 8), lap & 1)


def ragged_values_full(variant: Variant, thread: ThreadCoords) -> cute.Pointer:
    """For a first iteration whose values run past the sequence, and are not yet fit to use."""
    return ptx.mbarrier(thread.smem + smem_bytes(variant) - 8)


def init_barriers(variant: Variant, thread: ThreadCoords) -> None:
    for kind in (KEYS, VALUES):
        for iteration in range(variant.stages):
            stage = stage_of(variant, thread, kind, iteration)
            cute.arch.mbarrier_init(stage.full, 1)
            cute.arch.mbarrier_init(stage.empty, variant.consumers * WARPS)
    cute.arch.mbarrier_init(ragged_values_full(variant, thread), 1)
    cute.arch.mbarrier_init_fence()
