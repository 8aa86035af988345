"""Device functions that move a few columns of a block of channels between memory and a tuple.

Where a channel's columns are ADJACENT, one column is a few bytes of every memory sector. So all of
them move as one tile, which touches each sector once.
"""

import triton
import triton.language as tl

from gdn_ops.conv.window_triton import load_filter


@triton.jit
def split_columns(tile: tl.tensor) -> tl.tuple:
    """Of `[BLOCK, 2 or 4]`, in fp32."""
    if tile.shape[1] == 2:
        first, second = tl.split(tile)
        columns: tl.tuple = (first.to(tl.float32), second.to(tl.float32))
    else:
        even, odd = tl.split(tl.reshape(tile, [tile.shape[0], 2, 2]))
        evens, odds = split_columns(even), split_columns(odd)
        columns = (evens[0], odds[0], evens[1], odds[1])
    return columns


@triton.jit
def load_dense_filter(
    weight: tl.tensor,
    bias: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """As `load_filter`, in whole vectors: a program with few tokens has as many taps as inputs."""
    taps, biases = load_filter(weight, bias, channels, mask, WIDTH)
    if WIDTH != 3:
        BLOCK: tl.constexpr = channels.shape[0]
        block = tl.program_id(0) % tl.cdiv(CHANNELS, BLOCK)
        elements = block * (BLOCK * WIDTH) + tl.arange(0, BLOCK * WIDTH)
        flat = tl.load(weight + elements, elements < CHANNELS * WIDTH)
        taps = split_columns(tl.reshape(flat, [BLOCK, WIDTH]))
    return taps, biases


@triton.jit
def load_columns(
    first: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    COUNT: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tuple:
    """Up to 4, in fp32. `first` points to each channel's first column."""
    if ADJACENT:
        lanes = tl.arange(0, 4)[None, :]
        tile = tl.load(first[:, None] + lanes, mask[:, None] & (lanes < COUNT), 0.0)
        columns = split_columns(tile)[:COUNT]
    else:
        columns = ()
        for column in tl.static_range(COUNT):
            columns += (
                tl.load(first + column * tl.cast(stride, tl.int64), mask, 0.0).to(tl.float32),
            )
    return columns


@triton.jit
def join_columns(columns: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """`[BLOCK, n]`, where n is the next power of 2."""
    COUNT: tl.constexpr = triton.next_power_of_2(len(columns))
    parts: tl.tuple = ()
    for column in tl.static_range(COUNT):
        parts += (columns[column % len(columns)].to(dtype),)
    for _ in tl.static_range(COUNT.bit_length() - 1):
        pairs: tl.tuple = ()
        for part in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[part], parts[part + len(parts) // 2]),)
        parts = pairs
    return tl.reshape(parts[0], [columns[0].shape[0], COUNT])


@triton.jit
def store_columns(
    first: tl.tensor,
    stride: tl.tensor,
    columns: tl.tuple,
    count: tl.tensor,
    mask: tl.tensor,
    ADJACENT: tl.constexpr,
) -> None:
    """The first `count` of them."""
    if ADJACENT:
        tile = join_columns(columns, first.dtype.element_ty)
        lanes = tl.arange(0, tile.shape[1])[None, :]
        tl.store(first[:, None] + lanes, tile, mask[:, None] & (lanes < count))
    else:
        for column in tl.static_range(len(columns)):
            pointers = first + column * tl.cast(stride, tl.int64)
            tl.store(pointers, columns[column], mask & (column < count))
