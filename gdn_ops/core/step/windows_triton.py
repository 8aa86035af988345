"""The conv pool as the step kernels see it.

Where a window is written, each value head's program takes an equal block of the channels. It goes
through them in the order of a dense pool, so that each memory sector is written once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.core.step.layout import Sizes

WINDOW_GEOMETRY = ["conv_offset", "conv_slot_stride", "channel_stride", "column_stride"]


def window_arguments(conv_pool: Tensor) -> dict[str, Any]:
    view, columns = PoolView.of(conv_pool), int(conv_pool.shape[2])
    return {
        "conv_pool": view.base,
        **dict(zip(WINDOW_GEOMETRY, (view.offset, *view.strides), strict=True)),
        "COLUMNS": columns,
        "DENSE_WINDOW": bool(view.strides[1:] == (columns, 1)),
    }


def channel_block_arguments(sizes: Sizes) -> dict[str, Any]:
    return {
        "BLOCK_C": next_power_of_2(cdiv(sizes.channels, sizes.HV)),
        "INPUTS_AT": sizes.inputs_at,
    }


@triton.jit
def window_offsets(
    channels: tl.tensor,
    columns: tl.tensor,
    strides: tl.tuple,
    COLUMNS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    channel_stride, column_stride = strides
    if DENSE:
        offsets = channels * COLUMNS + columns
    else:
        offsets = channels.to(tl.int64) * channel_stride + columns * tl.cast(
            column_stride, tl.int64
        )
    return offsets


@triton.jit
def load_window(
    window: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    strides: tl.tuple,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tuple:
    """The last WIDTH - 1 inputs in fp32, oldest first."""
    columns: tl.tuple = ()
    for column in tl.static_range(COLUMNS - WIDTH + 1, COLUMNS):
        at = window_offsets(channels, column, strides, COLUMNS, DENSE)
        columns += (tl.load(window + at, mask).to(tl.float32),)
    return columns


@triton.jit
def window_part(
    head: tl.tensor, part: tl.constexpr, BLOCK_C: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The channel and column of each element in one of the COLUMNS parts of a head's block."""
    elements = part * BLOCK_C + tl.arange(0, BLOCK_C)
    return head * BLOCK_C + elements // COLUMNS, elements % COLUMNS
