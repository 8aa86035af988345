"""Device functions that find a program's chunk and head, and move its tiles."""

import triton
import triton.language as tl

from gdn_ops._device.triton.mma import mma
from gdn_ops._device.triton.sequences import locate_chunk, unowned_rows
from gdn_ops._runtime.launch import STRIDE_UNIT

# Also for narrow heads, since wgmma's tiles need one width: see the traps in docs/contributing.md.
BLOCK = tl.constexpr(64)


@triton.jit
def find_chunk(
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's indices along B, T (its first) and heads, and its number of tokens.

    An idle program has none, or fewer.
    """
    chunk_index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    sequence, start, seqlen, position = locate_chunk(
        cu_seqlens, chunk_index, sequences, length, CHUNK
    )
    if cu_seqlens is None:
        batch, token = sequence.to(tl.int64), position.to(tl.int64)
    else:
        batch, token = tl.cast(0, tl.int64), start + position
    return batch, token, head, tl.minimum(seqlen - position, CHUNK)


@triton.jit
def zero_unowned(
    output: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Zero this program's share of the tokens that no sequence owns in `[T, HEADS, WIDTH]`."""
    if cu_seqlens is not None:
        chunk_index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
        rows, unowned, any_unowned = unowned_rows(cu_seqlens, chunk_index, sequences, length, CHUNK)
        if any_unowned:
            for first in range(0, WIDTH, 16):
                columns = first + tl.arange(0, 16)[None, :]
                offsets = (rows[:, None] * HEADS + head) * WIDTH + columns
                tl.store(output + offsets, 0.0, unowned[:, None] & (columns < WIDTH))


@triton.jit
def strided_rows(
    x: tl.tensor,
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """A column of pointers to one head's rows of a chunk, in an input of any outer strides."""
    tokens = token + tl.arange(0, CHUNK)[:, None]
    units = batch * batch_stride + tokens * token_stride + tl.cast(head, tl.int64) * head_stride
    return x + units * STRIDE_UNIT


@triton.jit
def load_tile(
    rows: tl.tensor, valid: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """BLOCK columns of rows of WIDTH elements, which are zero beyond those."""
    column = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + column, valid[:, None] & (column < WIDTH), 0.0)


@triton.jit
def store_tile(
    rows: tl.tensor, valid: tl.tensor, first: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    column = first + tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows + column, tile, valid[:, None] & (column < WIDTH))


@triton.jit
def load_matrix(rows: tl.tensor, valid: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """A chunk's square matrix, whose columns beyond a partial chunk are as the caller left them."""
    return tl.load(rows + tl.arange(0, CHUNK)[None, :], valid[:, None], 0.0)


@triton.jit
def load_valid_matrix(rows: tl.tensor, valid: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    matrix = load_matrix(rows, valid, CHUNK)
    return tl.where(valid[None, :], matrix, tl.zeros_like(matrix))


@triton.jit
def row_products(
    left: tl.tensor, right: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`left @ right.T` in fp32, for two columns of pointers to rows of WIDTH elements."""
    acc = tl.zeros([valid.shape[0], valid.shape[0]], tl.float32)
    for first in range(0, WIDTH, BLOCK):
        tile = load_tile(left, valid, first, WIDTH)
        acc = mma(tile, tl.trans(load_tile(right, valid, first, WIDTH)), acc, tile.dtype)
    return acc
