"""The scan kernel's warp groups, and the shared memory and barriers between them.

A block counts its chunks in *turns*, from 0 and across tasks. The two preparing groups take
alternate turns, and the two scanning groups each take half of V in every turn.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from gdn_ops._device.cute.ptx import WARP, load_shared, mbarrier
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, Seat
from gdn_ops._device.cute.tiles import TILE_BYTES, TensorMap
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

SCANNERS = PREPARERS = 2
THREADS = (SCANNERS + PREPARERS) * WARP_GROUP
STAGES = 4  # of q, k and the vectors: one being scanned, two being prepared and one arriving
BLOCK_BYTES = 16 * 16 * 2
LOWER_BYTES = 10 * BLOCK_BYTES  # the blocks of a chunk's triangle

# The vectors of a stage, in fp32. The gains are those of `prepare_triton`. An entry
# of a triangle is a product of rows times exp2(its row's exponent - its column's).
KEY_GAIN, QUERY_GAIN, CARRY_GAIN, COLUMN_EXPONENT, KEY_EXPONENT, QUERY_EXPONENT, STATE_GAIN = (
    4 * CHUNK * i for i in range(7)
)
IS_SPLIT = STATE_GAIN + 4  # 0 or 1
_VECTOR_BYTES = STATE_GAIN + 16

_KEYS = 0
_QUERIES = _KEYS + STAGES * 2 * TILE_BYTES
_VALUES = _QUERIES + STAGES * 2 * TILE_BYTES
_TRIANGLES = _VALUES + SCANNERS * 2 * TILE_BYTES
_LOW_TRIANGLES = _TRIANGLES + PREPARERS * 2 * TILE_BYTES
_LOWER = _LOW_TRIANGLES + 2 * TILE_BYTES
_VECTORS = _LOWER + PREPARERS * LOWER_BYTES
_SPARE = _VECTORS + STAGES * _VECTOR_BYTES
_KEYS_LOADED = _SPARE + PREPARERS * WARP_GROUP * 8
_VALUES_LOADED = _KEYS_LOADED + STAGES * 8
_PREPARED = _VALUES_LOADED + SCANNERS * 2 * 8
_SCANNED = _PREPARED + PREPARERS * 8
SHARED_BYTES = _SCANNED + PREPARERS * 8


class TensorMaps(NamedTuple):
    q: TensorMap
    k: TensorMap
    v: TensorMap
    output: TensorMap


def leads(seat: Seat) -> Boolean:
    return (seat.warp == 0) & (seat.lane == 0)


def keys(seat: Seat, turn: Int32) -> Int32:
    return seat.shared + _KEYS + (turn & 3) * (2 * TILE_BYTES)


def queries(seat: Seat, turn: Int32) -> Int32:
    return keys(seat, turn) + (_QUERIES - _KEYS)


def vectors(seat: Seat, turn: Int32) -> Int32:
    return seat.shared + _VECTORS + (turn & 3) * _VECTOR_BYTES


def spare_pair(seat: Seat) -> Int32:
    """A preparing thread's own 8 bytes, which nothing reads."""
    return seat.shared + _SPARE + 8 * (((seat.group & 1) * WARPS + seat.warp) * WARP + seat.lane)


def token_offset(token: Int32) -> Int32:
    """In a vector, 16 bytes hold the four of 16 tokens that are one thread's columns."""
    return 4 * (token & 0x31) + 8 * (token & 6) + (token & 8)


def own_columns(seat: Seat, turn: Int32, vector: int, block: int) -> list[Float32]:
    """A vector at the thread's four columns in a block of 16 of a product."""
    return load_shared(vectors(seat, turn) + vector + 16 * (seat.lane & 3) + 64 * block, Float32, 4)


def inverse(seat: Seat, turn: Int32) -> list[Int32]:
    """The high part and the low part. All split chunks share the room for low parts."""
    return [seat.shared + _TRIANGLES + (turn & 1) * (2 * TILE_BYTES), seat.shared + _LOW_TRIANGLES]


def scores(seat: Seat, turn: Int32) -> list[Int32]:
    return [address + TILE_BYTES for address in inverse(seat, turn)]


def lower(seat: Seat, turn: Int32) -> list[Int32]:
    """The matrix to invert. Its low part borrows the room of the scores, which come later."""
    return [seat.shared + _LOWER + (turn & 1) * LOWER_BYTES, scores(seat, turn)[0]]


def values(seat: Seat, step: Int32) -> Int32:
    """A scanner's half of v, which its output replaces. `step` counts the chunks it has scanned."""
    return seat.shared + _VALUES + (seat.group * 2 + (step & 1)) * TILE_BYTES


def keys_loaded(seat: Seat, turn: Int32) -> cute.Pointer:
    return mbarrier(seat.shared + _KEYS_LOADED + (turn & 3) * 8)


def values_loaded(seat: Seat, step: Int32) -> cute.Pointer:
    return mbarrier(seat.shared + _VALUES_LOADED + (seat.group * 2 + (step & 1)) * 8)


def prepared(seat: Seat, turn: Int32) -> cute.Pointer:
    return mbarrier(seat.shared + _PREPARED + (turn & 1) * 8)


def scanned(seat: Seat, turn: Int32) -> cute.Pointer:
    return mbarrier(seat.shared + _SCANNED + (turn & 1) * 8)


def wait_for_keys(seat: Seat, turn: Int32) -> None:
    cute.arch.mbarrier_wait(keys_loaded(seat, turn), (turn >> 2) & 1)


def wait_for_values(seat: Seat, step: Int32) -> None:
    cute.arch.mbarrier_wait(values_loaded(seat, step), (step >> 1) & 1)


def wait_until_prepared(seat: Seat, turn: Int32) -> None:
    cute.arch.mbarrier_wait(prepared(seat, turn), (turn >> 1) & 1)


def wait_until_scanned(seat: Seat, turn: Int32) -> None:
    """Turns -2 and -1 count as scanned, until turns 0 and 1 are."""
    cute.arch.mbarrier_wait(scanned(seat, turn), (turn >> 1) & 1)


def initialise_barriers(shared: Int32) -> None:
    """Every thread arrives: racecheck cannot follow one that arrives for its warp."""
    for first, number, arrivals in (
        (_KEYS_LOADED, STAGES, 1),
        (_VALUES_LOADED, SCANNERS * 2, 1),
        (_PREPARED, PREPARERS, WARP_GROUP),
        (_SCANNED, PREPARERS, SCANNERS * WARP_GROUP),
    ):
        for index in range(number):
            cute.arch.mbarrier_init(mbarrier(shared + first + 8 * index), arrivals)
    cute.arch.mbarrier_init_fence()
