"""The kernel's warps, and the shared memory and barriers between them.

A block counts its tiles of keys in *turns*, from its last tile back to its first.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from gdn_ops._device.cute.ptx import mbarrier
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, Seat
from gdn_ops.attention.sm90.variant import GROUP_ROWS, Variant

KEYS, VALUES = range(2)


class Stage(NamedTuple):
    """Where a turn's keys, or its values, lie."""

    tile: Int32
    loaded: cute.Pointer
    released: cute.Pointer
    phase: Int32


def threads(variant: Variant) -> int:
    return (variant.attenders + 1) * WARP_GROUP


def tile_bytes(variant: Variant) -> int:
    return 2 * variant.keys * variant.columns


def _first_tile(variant: Variant) -> int:
    return 2 * variant.rows * variant.columns


def _first_barrier(variant: Variant) -> int:
    return _first_tile(variant) + 2 * variant.stages * tile_bytes(variant)


def shared_bytes(variant: Variant) -> int:
    return _first_barrier(variant) + 2 * variant.stages * 16 + 8


def own_tile(variant: Variant, seat: Seat) -> Int32:
    """An attending group's queries. Its gates replace them, and then its output."""
    return seat.shared + seat.group * (2 * GROUP_ROWS * variant.columns)


def stage_of(variant: Variant, seat: Seat, kind: int, turn: Int32 | int) -> Stage:
    lap = Int32(Uint32(turn) // variant.stages)
    index = kind * variant.stages + Int32(Uint32(turn) % variant.stages)
    barriers = seat.shared + _first_barrier(variant) + 16 * index
    tile = seat.shared + _first_tile(variant) + index * tile_bytes(variant)
    return Stage(tile, mbarrier(barriers), mbarrier(barriers + 8), lap & 1)


def ragged_values_loaded(variant: Variant, seat: Seat) -> cute.Pointer:
    """For a first turn whose values run past the sequence, and are not yet fit to use."""
    return mbarrier(seat.shared + shared_bytes(variant) - 8)


def tensor_core_barrier(group: Int32) -> Int32:
    """Opens when it is this group's go at the tensor cores."""
    return 3 + group


def initialise_barriers(variant: Variant, seat: Seat) -> None:
    for kind in (KEYS, VALUES):
        for turn in range(variant.stages):
            stage = stage_of(variant, seat, kind, turn)
            cute.arch.mbarrier_init(stage.loaded, 1)
            cute.arch.mbarrier_init(stage.released, variant.attenders * WARPS)
    cute.arch.mbarrier_init(ragged_values_loaded(variant, seat), 1)
    cute.arch.mbarrier_init_fence()
