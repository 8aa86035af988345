"""How the prepare kernel holds a chunk: in its threads, and in its smem.

Warp w has *block* w, which is 16 tokens. It takes the channels in *groups* of 32. Lane 4 r + c has
tokens r and r + 8 of the block, its two *halves*, and channels 8 c to 8 c + 7 of a group: four
words, which it moves to and from global memory at once. An MMA may sum over channels in any order,
so its *step* s takes words s and s + 2 as they lie.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import load_at_rows
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    CHUNK_RECORD_BYTES,
    HIGH_BYTES,
    LOW_WRITES,
    Channels,
)
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import BLOCK_BYTES, LOWER_BYTES
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

BLOCK = CHUNK // WARPS
GROUP = 32
GROUPS = DIM // GROUP

# In fp16: q and k decayed from their block's start, and k decayed to its end.
QUERIES, KEYS, CARRIED = (2 * CHUNK * DIM * i for i in range(3))
# Once the first two have been read, their room has these. The triangles have two parts.
LOWER = [QUERIES, QUERIES + LOWER_BYTES]
INVERSE = [x + 2 * LOWER_BYTES for x in LOWER]
STAGING = [QUERIES + 4 * LOWER_BYTES, LOWER[0]]  # of the scores, which come after the inverse
# In fp32: for each block and channel, the decay over the block and that before it.
OVER = CARRIED + 2 * CHUNK * DIM
BEFORE = OVER + 4 * WARPS * DIM
BIASES = BEFORE + 4 * WARPS * DIM
# In fp32, for each token. Rows are scaled to suit fp16, and their factors restore them.
QUERY_FACTORS = BIASES + 4 * DIM  # with the scale
KEY_FACTORS = QUERY_FACTORS + 4 * CHUNK
WEIGHTS = KEY_FACTORS + 4 * CHUNK  # beta times the key's factor
OWN = WEIGHTS + 4 * CHUNK  # q . k
SMEM_BYTES = OWN + 4 * CHUNK


class Chunk(NamedTuple):
    top: Int32
    tokens: Int32  # from there to the end of its sequence, or to a checkpoint
    head: Int32
    record: Int64


def record_of(call: Call, channels: Channels, place: Int32, head: Int32) -> Int64:
    return channels.records + (Int64(place) * call.sizes.value_heads + head) * CHUNK_RECORD_BYTES


def place_entry(call: Call, channels: Channels, token: Int32) -> Int64:
    """Where a chunk that begins with this token has its place noted."""
    return record_of(call, channels, channels.places, Int32(0)) + 4 * Int64(token)


def operand(thread: ThreadCoords, matrix: int, block: Int32, group: Int32, step: int) -> Int32:
    """The address of 16 bytes a lane, which hold a block's A operand for one step."""
    return thread.smem + matrix + ((block * GROUPS + group) * 2 + step) * BLOCK_BYTES


def low_carried(thread: ThreadCoords, chunk: Chunk, block: Int32, group: Int32, step: int) -> Int64:
    """What rounding took from repeated keys in CARRIED. It waits in the room of the low writes."""
    offset = ((group * WARPS + block) * 2 + step) * BLOCK_BYTES + 16 * thread.lane
    return chunk.record + Int64(offset) + (HIGH_BYTES + LOW_WRITES)


def load_by_token(
    thread: ThreadCoords, vector: int, factor: Float32 | float = 1.0
) -> list[Float32]:
    """At the thread's two tokens."""
    return [x * factor for x in load_at_rows(thread, thread.smem + vector)]


def load_decays(thread: ThreadCoords, vector: int, block: Int32, group: Int32) -> list[Float32]:
    """At the thread's eight channels."""
    first = thread.smem + vector + 4 * (block * DIM + group * GROUP + 8 * (thread.lane & 3))
    return ptx.load_shared(first, Float32, 4) + ptx.load_shared(first + 16, Float32, 4)
