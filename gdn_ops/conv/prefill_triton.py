"""The convolution over whole sequences, with their states in a pool.

Only the program of a sequence's first chunk needs its source. That one also stores its checkpoints
and its last state, which it reads from x, so no program overwrites what another has yet to read.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.sequences import Sequences, locate_chunk
from gdn_ops._pools.table_triton import FIELDS, FIRST_SEGMENT, LAST_SEGMENT, SOURCE, Table
from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.conv.forward_triton import FORWARD_TILING, convolve_tokens
from gdn_ops.conv.layout import Tiling, readable, stride_unit
from gdn_ops.conv.window_triton import (
    channel_block,
    load_filter,
    state_columns,
    zero_unowned_tokens,
)


@triton.jit
def inputs_before(
    x: tl.tensor,
    step: tl.tensor,
    history: tl.tuple,
    end: tl.tensor,
    exists: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """The COUNT inputs before a sequence's token `end`. Before token 0 comes its `history`."""
    inputs: tl.tuple = ()
    for back in tl.static_range(COUNT, 0, -1):
        token = end - back
        value = tl.load(x + token * step, exists & (token >= 0), 0.0).to(tl.float32)
        for column in tl.static_range(len(history)):
            value = tl.where(token == column - len(history), history[column], value)
        inputs += (value,)
    return inputs


@triton.jit(
    do_not_specialize=[
        "sequences",
        "tokens",
        "token_stride",
        "pool_offset",
        "by_slot",
        "by_channel",
        "by_column",
    ],
    do_not_specialize_on_alignment=["weight", "bias", "pool"],
)
def pooled_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    bounds: tl.tensor,
    records: tl.tensor,
    edges: tl.tensor,
    targets: tl.tensor,
    pool: tl.tensor,
    y: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    pool_offset: tl.tensor,
    by_slot: tl.tensor,
    by_channel: tl.tensor,
    by_column: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    chunk, channels, exists = channel_block(CHANNELS, BLOCK)
    taps, shift = load_filter(weight, bias, channels, exists, WIDTH)
    zero_unowned_tokens(y + channels, exists, bounds, chunk, sequences, tokens, CHANNELS, CHUNK)
    sequence, start, size, position = locate_chunk(bounds, chunk, sequences, tokens, CHUNK)
    if (position >= size) & (position > 0):
        return
    step, by_column = tl.cast(token_stride, tl.int64) * UNIT, tl.cast(by_column, tl.int64)
    x += start * step + channels

    if position > 0:
        window = inputs_before(x, step, (), position, exists, WIDTH - 1)
    else:
        record = records + sequence * FIELDS
        slot = tl.load(record + SOURCE)
        source = state_columns(pool + pool_offset, slot, channels, by_slot, by_channel)
        history: tl.tuple = ()
        for column in tl.static_range(COLUMNS):
            kept = tl.load(source + column * by_column, exists & (slot >= 0), 0.0)
            history += (kept.to(tl.float32),)
        window = history[COLUMNS - WIDTH + 1 :]
        tl.debug_barrier()  # the compiler may give a column's load and store to different threads
        for segment in range(tl.load(record + FIRST_SEGMENT), tl.load(record + LAST_SEGMENT) + 1):
            slot = tl.load(targets + segment)
            reached = tl.maximum(tl.load(edges + segment + 1) - start, 0)
            latest = inputs_before(x, step, history, reached, exists, COLUMNS)
            target = state_columns(pool + pool_offset, slot, channels, by_slot, by_channel)
            for column in tl.static_range(COLUMNS):
                tl.store(target + column * by_column, latest[column], exists & (slot >= 0))

    span = (position, tl.minimum(position + CHUNK, size))
    y += start * CHANNELS + channels
    window = (shift,) + window  # a placeholder that the first token pushes out
    convolve_tokens(x, step, y, span, exists, taps, shift, window, CHANNELS, SILU, GROUP, STAGES)


def launch_pooled_conv(
    x: Tensor,
    pool: PoolView,
    table: Table,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    tiling: Tiling = FORWARD_TILING,
) -> Tensor:
    channels, width = map(int, weight.shape)
    y = x.new_empty(x.shape)
    x, _, token_stride = readable(x.flatten(0, 1)[None])
    sequences = Sequences(table.bounds, table.records.shape[0], x.shape[1])
    grid = (sequences.chunk_slots(tiling.tokens) * cdiv(channels, tiling.channels),)
    wrap_triton(pooled_conv_kernel)[grid](
        x,
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        table.bounds,
        table.records,
        table.edges,
        table.targets,
        pool.base,
        y,
        sequences.number,
        sequences.length,
        token_stride,
        pool.offset,
        *pool.strides,
        CHANNELS=channels,
        WIDTH=width,
        COLUMNS=int(pool.shape[2]),
        SILU=silu,
        UNIT=stride_unit(channels),
        CHUNK=tiling.tokens,
        BLOCK=tiling.channels,
        GROUP=tiling.group,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
    )
    return y
