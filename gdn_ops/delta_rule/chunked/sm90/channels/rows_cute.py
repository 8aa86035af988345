"""How the prepare kernel holds a chunk: in its threads, and in its smem.

Warp w has *block* w, which is 16 tokens. It takes the channels in *groups* of 32. Lane 4 r + c has
tokens r and r + 8 of the block, its two *halves*, and channels 8 c to 8 c + 7 of a group: four
words, which it moves to and from global memory at once. An MMA may sum over channels in any order,
so its *step* s takes words s and s + 2 as they lie.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row, load_at_rows
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, swizzled_offset
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    CHUNK_RECORD_BYTES,
    HIGH_BYTES,
    SCORES,
    WRITES,
    Channels,
)
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import BLOCK_BYTES, LOWER_BYTES
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

BLOCK = CHUNK // WARPS
GROUP = 32
GROUPS = DIM // GROUP

# In fp16: q and k decayed from their block's start, and k decayed to its end. The first two lie as
# `operand` says, and the third as `step_address` does.
QUERIES, KEYS, CARRIED = (2 * CHUNK * DIM * i for i in range(3))
# Once the first two have been read, their room has these, in two parts ...
INVERSE = [QUERIES, QUERIES + TILE_BYTES]
LOWER = [KEYS, KEYS + LOWER_BYTES]
LOW_RECORD = QUERIES  # ... and then the low parts of a split chunk
OVER = CARRIED + 2 * CHUNK * DIM  # in fp32: for each block and channel, the sum of its gates
BIASES = OVER + 4 * WARPS * DIM
# In fp32, for each token. Rows are scaled to suit fp16, and their factors restore them.
QUERY_FACTORS = BIASES + 4 * DIM  # with the scale
KEY_FACTORS = QUERY_FACTORS + 4 * CHUNK
WEIGHTS = KEY_FACTORS + 4 * CHUNK  # beta times the key's factor
OWN = WEIGHTS + 4 * CHUNK  # q . k
SPARE = OWN + 4 * CHUNK
RECORD = SPARE + 512  # on a tile's boundary
SMEM_BYTES = RECORD + HIGH_BYTES
# These borrow the room of the record's last matrices to be made. For each block and channel: the
# decay before it in fp32, and those across it and after it in fp16.
BEFORE = RECORD + SCORES
ACROSS = BEFORE + 4 * WARPS * DIM
AFTER = ACROSS + 2 * WARPS * DIM
LOW_CARRIED = RECORD + WRITES  # what rounding took from repeated keys


class Chunk(NamedTuple):
    top: Int32
    tokens: Int32  # from there to the end of its sequence, or to a checkpoint
    head: Int32


def record_of(call: Call, channels: Channels, place: Int32, head: Int32) -> Int64:
    return channels.records + (Int64(place) * call.sizes.value_heads + head) * CHUNK_RECORD_BYTES


def place_entry(call: Call, channels: Channels, token: Int32) -> Int64:
    """Where a chunk that begins with this token has its place noted."""
    return record_of(call, channels, channels.places, Int32(0)) + 4 * Int64(token)


def operand(thread: ThreadCoords, matrix: int, block: Int32, group: Int32, step: int) -> Int32:
    """The address of 16 bytes a lane, which hold a block's A operand for one step."""
    return thread.smem + matrix + ((block * GROUPS + group) * 2 + step) * BLOCK_BYTES


def step_address(
    thread: ThreadCoords, matrix: int, block: Int32 | int, group: Int32 | int, step: int
) -> Int32:
    """For ldmatrix and stmatrix, in tiles whose columns are the channels in the steps' order."""
    lane, tile = thread.lane, thread.smem + matrix + (group >> 1) * TILE_BYTES
    offset = swizzled_offset(lane & 15, lane >> 4) ^ (64 * (group & 1) + 32 * step)
    return tile + block * (BLOCK * ROW_BYTES) + offset


def piece_address(thread: ThreadCoords, matrix: int, group: Int32 | int, half: int) -> Int32:
    """Where a matrix of the record has the thread's eight channels."""
    offset = swizzled_offset(first_row(thread), thread.lane & 3) ^ (64 * (group & 1))
    return thread.smem + (group >> 1) * TILE_BYTES + offset + (matrix + 8 * half * ROW_BYTES)


def load_by_token(
    thread: ThreadCoords, vector: int, factor: Float32 | float = 1.0
) -> list[Float32]:
    """At the thread's two tokens."""
    return [x * factor for x in load_at_rows(thread, thread.smem + vector)]


def load_decays(thread: ThreadCoords, vector: int, block: Int32, group: Int32) -> list[Float32]:
    """At the thread's eight channels."""
    first = thread.smem + vector + 4 * (block * DIM + group * GROUP + 8 * (thread.lane & 3))
    return ptx.load_shared(first, Float32, 4) + ptx.load_shared(first + 16, Float32, 4)


def load_decay_words(
    thread: ThreadCoords, vector: int, block: Int32 | int, group: Int32 | int
) -> list[Int32]:
    """Of an fp16 vector, for each word of the A operands of the group's two steps."""
    first = thread.smem + vector + 2 * (block * DIM + group * GROUP + 8 * (thread.lane & 3))
    words = ptx.load_shared(first, Int32, 4)
    return [words[i // 4 + (i & 2)] for i in range(8)]
