"""The scan kernel's smem: its pipeline stages, and their full and empty barriers.

A block's iterations count its chunks, from 0 and across tasks. Its first two warp groups are the
consumers, which each take half of V in every iteration. The two producers take alternate ones.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords
from gdn_ops._device.cute.tiles import TILE_BYTES, TensorMap
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

CONSUMERS = PRODUCERS = 2
THREADS = (CONSUMERS + PRODUCERS) * WARP_GROUP
STAGES = 4  # of q, k and the vectors: one being scanned, two being prepared and one arriving
BLOCK_BYTES = 16 * 16 * 2
LOWER_BYTES = 10 * BLOCK_BYTES  # the blocks of a chunk's triangle

# The vectors of a stage, in fp32. The gains are those of `prepare_triton`. An entry
# of a triangle is a dot product of rows times exp2(its row's exponent - its column's).
VECTOR_STEP = 4 * CHUNK
KEY_GAIN, CARRY_GAIN, KEY_EXPONENT, COLUMN_EXPONENT, QUERY_GAIN, QUERY_EXPONENT, STATE_GAIN = (
    VECTOR_STEP * i for i in range(7)
)
IS_SPLIT = STATE_GAIN + 4  # 0 or 1
_VECTOR_BYTES = STATE_GAIN + 16

_KEYS = 0
_QUERIES = _KEYS + STAGES * 2 * TILE_BYTES
_VALUES = _QUERIES + STAGES * 2 * TILE_BYTES
_TRIANGLES = _VALUES + CONSUMERS * 2 * TILE_BYTES
_LOW_TRIANGLES = _TRIANGLES + PRODUCERS * 2 * TILE_BYTES
_LOWER = _LOW_TRIANGLES + 2 * TILE_BYTES
_VECTORS = _LOWER + PRODUCERS * LOWER_BYTES
_OUTPUT_PLACES = _VECTORS + STAGES * _VECTOR_BYTES
_QK_FULL = _OUTPUT_PLACES + PRODUCERS * 16
_CHUNK_FULL = _QK_FULL + STAGES * 8
_CHUNK_EMPTY = _CHUNK_FULL + PRODUCERS * 8
SMEM_BYTES = _CHUNK_EMPTY + PRODUCERS * 8
_TURNS = 1 + CONSUMERS + PRODUCERS  # named barriers, after the block's and the warp groups'


class TensorMaps(NamedTuple):
    q: TensorMap
    k: TensorMap
    v: TensorMap
    output: TensorMap


def is_leader(thread: ThreadCoords) -> Boolean:
    return (thread.warp == 0) & (thread.lane == 0)


def keys(thread: ThreadCoords, iteration: Int32) -> Int32:
    return thread.smem + _KEYS + (iteration & 3) * (2 * TILE_BYTES)


def queries(thread: ThreadCoords, iteration: Int32) -> Int32:
    return keys(thread, iteration) + (_QUERIES - _KEYS)


def vectors(thread: ThreadCoords, iteration: Int32) -> Int32:
    return thread.smem + _VECTORS + (iteration & 3) * _VECTOR_BYTES


def token_offset(token: Int32) -> Int32:
    """In a vector, 16 bytes hold the four of 16 tokens that are one thread's columns."""
    return 4 * (token & 0x31) + 8 * (token & 6) + (token & 8)


def load_vector(thread: ThreadCoords, iteration: Int32, vector: int, block: int) -> list[Float32]:
    """A vector at the thread's four columns in a block of 16 of an accumulator."""
    address = vectors(thread, iteration) + vector + 16 * (thread.lane & 3) + 64 * block
    return ptx.load_shared(address, Float32, 4)


def inverse(thread: ThreadCoords, iteration: Int32) -> list[Int32]:
    """The high part and the low part. All split chunks share the room for low parts."""
    high = thread.smem + _TRIANGLES + (iteration & 1) * (2 * TILE_BYTES)
    return [high, thread.smem + _LOW_TRIANGLES]


def scores(thread: ThreadCoords, iteration: Int32) -> list[Int32]:
    return [address + TILE_BYTES for address in inverse(thread, iteration)]


def lower(thread: ThreadCoords, iteration: Int32) -> list[Int32]:
    """The matrix to invert. Its low part borrows the room of the scores, which come later."""
    return [thread.smem + _LOWER + (iteration & 1) * LOWER_BYTES, scores(thread, iteration)[0]]


def values(thread: ThreadCoords, iteration: Int32, half: Int32 | int) -> Int32:
    """A half of v, which its output replaces."""
    return thread.smem + _VALUES + ((iteration & 1) * CONSUMERS + half) * TILE_BYTES


def output_place(thread: ThreadCoords) -> Int32:
    """Four words, in which a producer notes where the output of its latest chunk belongs."""
    return thread.smem + _OUTPUT_PLACES + (thread.warp_group & 1) * 16


def qk_full(thread: ThreadCoords, iteration: Int32) -> cute.Pointer:
    return ptx.mbarrier(thread.smem + _QK_FULL + (iteration & 3) * 8)


def chunk_full(thread: ThreadCoords, iteration: Int32) -> cute.Pointer:
    return ptx.mbarrier(thread.smem + _CHUNK_FULL + (iteration & 1) * 8)


def chunk_empty(thread: ThreadCoords, iteration: Int32) -> cute.Pointer:
    return ptx.mbarrier(thread.smem + _CHUNK_EMPTY + (iteration & 1) * 8)


def wait_qk_full(thread: ThreadCoords, iteration: Int32) -> None:
    cute.arch.mbarrier_wait(qk_full(thread, iteration), (iteration >> 2) & 1)


def wait_chunk_full(thread: ThreadCoords, iteration: Int32) -> None:
    cute.arch.mbarrier_wait(chunk_full(thread, iteration), (iteration >> 1) & 1)


def wait_chunk_empty(thread: ThreadCoords, iteration: Int32) -> None:
    """Iterations -2 and -1 count as consumed, until 0 and 1 are."""
    cute.arch.mbarrier_wait(chunk_empty(thread, iteration), (iteration >> 1) & 1)


def wait_for_turn(thread: ThreadCoords) -> None:
    """The consumers start a chunk in turn, so that one multiplies while the other does the rest."""
    ptx.named_barrier_sync(_TURNS + thread.warp_group, CONSUMERS * WARP_GROUP)


def pass_turn(thread: ThreadCoords) -> None:
    ptx.asm(f"bar.arrive $0, {CONSUMERS * WARP_GROUP};", [], _TURNS + (thread.warp_group ^ 1))


def init_barriers(smem: Int32) -> None:
    """Every thread arrives: racecheck cannot follow one that arrives for its warp."""
    for first, number, arrivals in (
        (_QK_FULL, STAGES, 1),
        (_CHUNK_FULL, PRODUCERS, WARP_GROUP),
        (_CHUNK_EMPTY, PRODUCERS, CONSUMERS * WARP_GROUP),
    ):
        for index in range(number):
            cute.arch.mbarrier_init(ptx.mbarrier(smem + first + 8 * index), arrivals)
    cute.arch.mbarrier_init_fence()
