"""One sequence's rows of a tensor, moved a chunk at a time by TMA or through pointers.

A descriptor ends with the sequence. So a last, partial chunk reads zeros rather than its neighbour,
whose NaN would spread as 0 * NaN, and writes nothing over it.
"""

import triton
import triton.language as tl

from gdn_ops._runtime.launch import STRIDE_UNIT


@triton.jit
def describe(
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """`rows` must be positive. Tiles are CHUNK x BLOCK, and zero beyond `columns`."""
    if TMA:
        descriptor = tl.make_tensor_descriptor(first, [rows, columns], [stride, 1], [CHUNK, BLOCK])
    else:
        column = tl.arange(0, BLOCK)[None, :]
        row = tl.arange(0, CHUNK)[:, None]
        descriptor = (first, row, column, rows, column < columns, tl.cast(stride, tl.int32))
    return descriptor


@triton.jit
def load_tile(
    descriptor: tl.tensor, position: tl.tensor, TMA: tl.constexpr, LEFT: tl.constexpr = 0
) -> tl.tensor:
    """A tile that starts at a column LEFT > 0 must lie within the descriptor's columns."""
    if TMA:
        tile = descriptor.load([position, LEFT])
    else:
        first, row, column, rows, in_width, stride = descriptor
        pointers = first + LEFT + tl.cast(position, tl.int64) * stride + (row * stride + column)
        tile = tl.load(pointers, (row < rows - position) & in_width, 0.0)
    return tile


@triton.jit
def store_tile(
    descriptor: tl.tensor, position: tl.tensor, tile: tl.tensor, TMA: tl.constexpr
) -> None:
    if TMA:
        descriptor.store([position, 0], tile)
    else:
        first, row, column, rows, in_width, stride = descriptor
        pointers = first + tl.cast(position, tl.int64) * stride + (row * stride + column)
        tl.store(pointers, tile, (row < rows - position) & in_width)


@triton.jit
def load_state(
    states: tl.tensor,
    strides: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
    K_CONTIGUOUS: tl.constexpr,
) -> tl.tensor:
    """Transposed, and zero if there are no `states`."""
    sequence, head, column, channel = place
    if states is None:
        state = tl.zeros(mask.shape, tl.float32)
    else:
        states += (sequence * strides[0] + head * strides[1]) * STRIDE_UNIT
        pitch = tl.cast(strides[2], tl.int64) * STRIDE_UNIT
        entry = column * pitch + channel if K_CONTIGUOUS else column + channel * pitch
        state = tl.load(states + entry, mask, 0.0).to(tl.float32)
    return state


@triton.jit
def zero_rows(rows: tl.tensor, chosen: tl.tensor, WIDTH: tl.constexpr) -> None:
    """`rows` points at each row's first element. WIDTH is a multiple of 16."""
    for column in range(0, WIDTH, 16):
        tl.store(rows[:, None] + column + tl.arange(0, 16)[None, :], 0.0, chosen[:, None])
