"""How a warp group holds the chunk that it prepares: in its threads, and in its smem.

Warp w has *block* w, which is 16 tokens, or two *halves* of 8. It takes the channels in *steps* of
16, as A operands: a word for each half, first of one *piece* of 8 channels and then of the other.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import load_at_rows
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, swizzled_offset
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    CHUNK_RECORD_BYTES,
    HIGH_BYTES,
    SCORES,
    WRITES,
    Channels,
)
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import LOWER_BYTES
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

BLOCK = CHUNK // WARPS
STEPS = DIM // 16

# Swizzled tiles. They start as q, k and the gates. Then they are, in fp16, q and k decayed from
# their block's start, and k decayed to its end.
QUERIES, KEYS, CARRIED = (2 * TILE_BYTES * i for i in range(3))
LOW_RECORD = QUERIES  # once the first two have been read: the low parts of a split chunk
RECORD = CARRIED + 2 * TILE_BYTES
LOW_CARRIED = RECORD + WRITES  # until the writes come: what rounding took from repeated keys
# The matrix to invert, in two parts. It borrows the room of the scores and of the next vector.
LOWER = [RECORD + SCORES, RECORD + SCORES + LOWER_BYTES]
# Vectors for blocks, with their channels in the order of `channel_offset`.
BEFORE = RECORD + HIGH_BYTES  # fp32: the sum of the block's gates, then the decay before it
AFTER = BEFORE + 4 * WARPS * DIM  # fp16: the decay after each but the last
ACROSS = AFTER + 2 * (WARPS - 2) * DIM  # fp16: that across each but the first and the last
# In fp32, for each token. Rows are scaled to suit fp16, and their factors restore them.
QUERY_FACTORS = ACROSS + 2 * (WARPS - 1) * DIM  # with the scale
KEY_FACTORS = QUERY_FACTORS + 4 * CHUNK
WEIGHTS = KEY_FACTORS + 4 * CHUNK  # beta, and then that times the key's factor
WORK_BYTES = WEIGHTS + 4 * CHUNK  # a multiple of a tile's alignment
SMEM_BYTES = WORK_BYTES + 8  # of the prepare kernel, with its barrier


class Chunk(NamedTuple):
    top: Int32
    tokens: Int32  # from there to the end of its sequence, or to a checkpoint
    head: Int32


def record_of(call: Call, channels: Channels, place: Int32, head: Int32) -> Int64:
    return channels.records + (Int64(place) * call.sizes.value_heads + head) * CHUNK_RECORD_BYTES


def place_entry(call: Call, channels: Channels, token: Int32) -> Int64:
    """Where a chunk that begins with this token has its place noted."""
    return record_of(call, channels, channels.places, Int32(0)) + 4 * Int64(token)


@cute.jit
def only_if(condition: Boolean, work: Constexpr) -> None:
    """For a condition that all lanes share, and work that changes only tensors and memory."""
    if cute.arch.vote_any_sync(condition):
        work()


def afresh(thread: ThreadCoords) -> ThreadCoords:
    """As `rematerialize`, but ptxas cannot read the lane again at each use, which is slow."""
    lane = Int32(cute.arch.shuffle_sync(thread.lane, thread.lane))
    return thread._replace(warp=ptx.opaque(thread.warp), lane=lane)


def fragment_offset(lane: Int32) -> Int32:
    """For ldmatrix and stmatrix, of a block's first step."""
    return swizzled_offset(lane & 15, lane >> 4)


def at_step(thread: ThreadCoords, offset: Int32, block: Int32 | int, step: Int32 | int) -> Int32:
    """From an offset in the first block and step to its address in another, but for the matrix."""
    first = thread.smem + block * (BLOCK * ROW_BYTES) + (step >> 2) * TILE_BYTES
    return first + (offset ^ (32 * (step & 3)))


def channel_offset(channel: Int32) -> Int32:
    """In elements. The four channels that a thread has of a step lie together."""
    return (channel & 0x71) + 2 * (channel & 6) + ((channel & 8) >> 2)


def load_by_token(
    thread: ThreadCoords, vector: int, factor: Float32 | float = 1.0
) -> list[Float32]:
    """At the thread's two tokens."""
    return [x * factor for x in load_at_rows(thread, thread.smem + vector)]


def load_decays(
    thread: ThreadCoords, vector: int, block: Int32 | int, step: Int32 | int
) -> list[Int32]:
    """Of an fp16 vector, for each word of a step."""
    first = thread.smem + vector + 2 * (block * DIM + 16 * step) + 8 * (thread.lane & 3)
    return [word for word in ptx.load_shared(first, Int32, 2) for _ in range(2)]
