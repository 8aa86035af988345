"""The conv pool as the step kernels see it.

Where a window is written, each value head's program takes an equal share of the channels. It goes
through them in the order of a dense pool, so that each memory sector is written once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.core.step.layout import Sizes

WINDOW_GEOMETRY = ["window_offset", "window_by_slot", "window_by_channel", "window_by_column"]


def window_arguments(conv_pool: Tensor) -> dict[str, Any]:
    view, columns = PoolView.of(conv_pool), int(conv_pool.shape[2])
    return {
        "conv_pool": view.base,
        **dict(zip(WINDOW_GEOMETRY, (view.offset, *view.strides), strict=True)),
        "COLUMNS": columns,
        "DENSE_WINDOW": bool(view.strides[1:] == (columns, 1)),
    }


def share_arguments(sizes: Sizes) -> dict[str, Any]:
    return {"SHARE": next_power_of_2(cdiv(sizes.channels, sizes.HV)), "INPUTS_AT": sizes.inputs_at}


@triton.jit
def window_offsets(
    channels: tl.tensor,
    columns: tl.tensor,
    by_channel: tl.tensor,
    by_column: tl.tensor,
    COLUMNS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    if DENSE:
        offsets = channels * COLUMNS + columns
    else:
        offsets = channels.to(tl.int64) * by_channel + columns * tl.cast(by_column, tl.int64)
    return offsets


@triton.jit
def load_window(
    window: tl.tensor,
    channels: tl.tensor,
    exists: tl.tensor,
    by_channel: tl.tensor,
    by_column: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tuple:
    """The last WIDTH - 1 inputs in fp32, oldest first."""
    columns: tl.tuple = ()
    for column in tl.static_range(COLUMNS - WIDTH + 1, COLUMNS):
        at = window_offsets(channels, column, by_channel, by_column, COLUMNS, DENSE)
        columns += (tl.load(window + at, exists).to(tl.float32),)
    return columns


@triton.jit
def window_part(
    head: tl.tensor, part: tl.constexpr, SHARE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The channel and column of each element in one of the COLUMNS parts of a head's share."""
    elements = part * SHARE + tl.arange(0, SHARE)
    return head * SHARE + elements // COLUMNS, elements % COLUMNS
