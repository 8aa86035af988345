"""How the kernel holds a chunk: in its threads, and in its smem.

Gradients are transposed, with a row for each channel, so each warp group has 64 channels. An MMA
may take the tokens in any order. In ours, token 16 c + 2 b + e is at *place* 8 b + 2 c + e, so that
lane 4 r + c of an accumulator has two channels of all 16 tokens of *block* c. Decays and their
gradients within a block are then plain products and sums in one thread.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import TILE_BYTES
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

THREADS = 2 * WARP_GROUP
BLOCK = 16
INNER_LEVELS, LEVELS = 4, 6  # those within a block come first
ROWS_BYTES = 2 * TILE_BYTES  # a chunk of q, k, v or their like, by place

READERS = 0  # do above dv, as one matrix
RESIDUALS = 2 * ROWS_BYTES  # in the order of the inverse's columns
INVERSE = [3 * ROWS_BYTES, 3 * ROWS_BYTES + TILE_BYTES]  # its high and its low part
STATE, D_STATE = 4 * ROWS_BYTES, 6 * ROWS_BYTES  # transposed, by halves of K
QUERIES, KEYS, WRITES = (ROWS_BYTES * i for i in range(8, 11))  # scaled fp16; the last is beta k
# Each level has the gradients of its pairs in scaled fp16: a row for each writer, and a column for
# each reader's query and then each reader's key. Within blocks, half of the tokens are either.
_INNER_PAIRS = 11 * ROWS_BYTES
_OUTER_PAIRS = _INNER_PAIRS + INNER_LEVELS * TILE_BYTES // 2
PAIRS = [*range(_INNER_PAIRS, _OUTER_PAIRS, TILE_BYTES // 2), _OUTER_PAIRS, 13 * ROWS_BYTES]
D_QUERIES, D_KEYS = PAIRS[INNER_LEVELS:]  # once those have been read
GATES = _OUTER_PAIRS  # before the pairs
D_GATES = WRITES  # at the end, if they have 16 bits
# In fp32, by token.
BETAS, OWN, WRITE_SCALE, D_BETAS = (14 * ROWS_BYTES + 4 * CHUNK * i for i in range(4))
MAXIMA = D_BETAS + 2 * WARPS * 4 * CHUNK  # these two have a share for each warp
SQUARE, BETA, PAIR, STATE_TERM = range(4)
SMEM_BYTES = MAXIMA + 4 * 4 * 2 * WARPS

FOURS = [range(first, first + 4) for first in range(0, BLOCK, 4)]  # of tokens: one ldmatrix

Block = list[list[Any]]  # a thread's numbers, by channel and token


def warp_in_block(thread: ThreadCoords) -> Int32:
    return WARPS * thread.warp_group + thread.warp


def thread_in_block(thread: ThreadCoords) -> Int32:
    return ptx.WARP * warp_in_block(thread) + thread.lane


def token_at(place: Int32) -> Int32:
    return 8 * (place & 6) + 2 * (place >> 3) + (place & 1)


def block_of(entries: Sequence[Any]) -> Block:
    """From an accumulator's order."""
    return [[x for i, x in enumerate(entries) if i // 2 % 2 == half] for half in range(2)]


def entries_of(block: Block, tokens: Sequence[int] = range(BLOCK)) -> list[Any]:
    """These tokens', in the order of an accumulator or an A operand."""
    return [row[t] for i in range(0, len(tokens), 2) for row in block for t in tokens[i : i + 2]]


def roles(level: int) -> tuple[list[int], list[int]]:
    """A block's writers and readers. Between blocks, each token is taken for both."""
    if level >= INNER_LEVELS:
        return list(range(BLOCK)), list(range(BLOCK))
    writers = [token for token in range(BLOCK) if not token >> level & 1]
    return writers, [token + (1 << level) for token in writers]


def parked(thread: ThreadCoords) -> Int32:
    """Room for a quad's four words during the levels: in the warp's share of D_BETAS."""
    return thread.smem + D_BETAS + 4 * CHUNK * warp_in_block(thread) + 4 * (thread.lane & 28)


def post_maximum(thread: ThreadCoords, kind: int, magnitude: Float32) -> None:
    bits = ptx.asm("mov.b32 $0, $1;", [Int32], magnitude, pure=True)[0]
    largest = ptx.asm("redux.sync.max.u32 $0, $1, 0xffffffff;", [Int32], bits)
    address = thread.smem + MAXIMA + 4 * (2 * WARPS * kind + warp_in_block(thread))
    ptx.store_shared(address, largest, only_if=thread.lane == 0)


def largest_exponent(thread: ThreadCoords, kind: int) -> Int32:
    """Of what the block's warps posted before a barrier."""
    address = thread.smem + MAXIMA + 4 * (2 * WARPS * kind + (thread.lane & 7))
    (bits,) = ptx.load_shared(address, Int32)
    return (ptx.asm("redux.sync.max.u32 $0, $1, 0xffffffff;", [Int32], bits)[0] >> 23 & 255) - 127


def power(exponent: Int32) -> Float32:
    return ptx.widen(Int32((127 + exponent) << 23), torch.float32)


def magnitude(x: Float32) -> Float32:
    return ptx.asm("abs.f32 $0, $1;", [Float32], x, pure=True)[0]


def keep_order(thread: ThreadCoords) -> None:
    """A loop that never repeats: it ends the basic block, within which ptxas moves instructions."""
    loop = "AGAIN: setp.lt.s32 p, $0, 0; @p nanosleep.u32 0; @p bra.uni AGAIN;"
    ptx.asm(f"{{.reg .pred p; {loop}}}", [], thread.warp_group)


def fence_and_sync() -> None:
    ptx.fence_proxy_async()
    cute.arch.sync_threads()


def zero_sparse_matrices(thread: ThreadCoords) -> None:
    """Once: every chunk writes the same entries of them."""
    for first, end in ((INVERSE[0], STATE), (_INNER_PAIRS, _OUTER_PAIRS)):
        for offset in range(first, end, 16 * THREADS):
            ptx.store_shared(thread.smem + offset + 16 * thread_in_block(thread), [Int32(0)] * 4)
