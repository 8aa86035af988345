"""The convolution over whole sequences, with their states in a pool.

Only the program of a sequence's first chunk needs its source. That one also stores its checkpoints
and its last state, which it reads from x, so no program overwrites what another has yet to read.
"""

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences, locate_chunk
from gdn_ops._pools.table_triton import FIELDS, FIRST_SEGMENT, LAST_SEGMENT, SOURCE, Table
from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.arguments import ConvPrefill
from gdn_ops.conv.columns_triton import load_dense_filter
from gdn_ops.conv.forward_triton import convolve_tokens
from gdn_ops.conv.layout import Tiling, readable, stride_unit
from gdn_ops.conv.window_triton import channel_block, state_columns, zero_unowned_tokens

# One warp a program, so that none waits for another where a state changes layout.
TILING = Tiling(tokens=32, channels=128, warps=1, group=16, stages=1)
SHORT_GROUP = tl.constexpr(2)


@triton.jit
def inputs_before(
    x: tl.tensor,
    stride: tl.tensor,
    history: tl.tuple,
    end: tl.tensor,
    mask: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """The COUNT inputs before a sequence's token `end`. Before token 0 comes its `history`."""
    inputs: tl.tuple = ()
    for back in tl.static_range(COUNT, 0, -1):
        token = end - back
        value = tl.load(x + token * stride, mask & (token >= 0), 0.0).to(tl.float32)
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
        "slot_stride",
        "channel_stride",
        "column_stride",
    ],
    do_not_specialize_on_alignment=["bias", "pool"],
)
def pooled_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cu_seqlens: tl.tensor,
    records: tl.tensor,
    segment_cu_seqlens: tl.tensor,
    targets: tl.tensor,
    pool: tl.tensor,
    y: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    pool_offset: tl.tensor,
    slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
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
    chunk_index, channels, mask = channel_block(CHANNELS, BLOCK)
    taps, biases = load_dense_filter(weight, bias, channels, mask, CHANNELS, WIDTH)
    zero_unowned_tokens(
        y + channels, mask, cu_seqlens, chunk_index, sequences, tokens, CHANNELS, CHUNK
    )
    sequence, start, seqlen, position = locate_chunk(
        cu_seqlens, chunk_index, sequences, tokens, CHUNK
    )
    if (position >= seqlen) & (position > 0):
        return
    stride, column_stride = tl.cast(token_stride, tl.int64) * UNIT, tl.cast(column_stride, tl.int64)
    x += start * stride + channels

    if position > 0:
        window = inputs_before(x, stride, (), position, mask, WIDTH - 1)
    else:
        record = records + sequence * FIELDS
        slot = tl.load(record + SOURCE)
        source = state_columns(pool + pool_offset, slot, channels, slot_stride, channel_stride)
        history: tl.tuple = ()
        for column in tl.static_range(COLUMNS):
            kept = tl.load(source + column * column_stride, mask & (slot >= 0), 0.0)
            history += (kept.to(tl.float32),)
        window = history[COLUMNS - WIDTH + 1 :]
        tl.debug_barrier()  # the compiler may give a column's load and store to different threads
        for segment in range(tl.load(record + FIRST_SEGMENT), tl.load(record + LAST_SEGMENT) + 1):
            slot = tl.load(targets + segment)
            reached = tl.maximum(tl.load(segment_cu_seqlens + segment + 1) - start, 0)
            latest = inputs_before(x, stride, history, reached, mask, COLUMNS)
            target = state_columns(pool + pool_offset, slot, channels, slot_stride, channel_stride)
            for column in tl.static_range(COLUMNS):
                tl.store(target + column * column_stride, latest[column], mask & (slot >= 0))

    span = (position, tl.minimum(position + CHUNK, seqlen))
    y += start * CHANNELS + channels
    window = (biases,) + window  # a placeholder that the first token pushes out
    # A group costs as much for one token as for all of its own, and a mixed batch has many singles.
    if seqlen - position <= SHORT_GROUP:
        convolve_tokens(
            x, stride, y, span, mask, taps, biases, window, CHANNELS, SILU, SHORT_GROUP, 1
        )
    else:
        convolve_tokens(
            x, stride, y, span, mask, taps, biases, window, CHANNELS, SILU, GROUP, STAGES
        )


def launch_conv_prefill(call: ConvPrefill, table: Table, launch: Launch) -> Tensor:
    x, pool, weight, bias = call.x, PoolView.of(call.pool), call.weight, call.bias
    channels, width = map(int, weight.shape)
    y = launch.empty(x, x.shape)
    x, _, token_stride = readable(x.flatten(0, 1)[None])
    sequences = Sequences(table.cu_seqlens, table.records.shape[0], x.shape[1])
    grid = (sequences.max_chunks(TILING.tokens) * cdiv(channels, TILING.channels),)
    launch.triton(
        pooled_conv_kernel,
        grid,
        x,
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        table.cu_seqlens,
        table.records,
        table.segment_cu_seqlens,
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
        SILU=call.activation == "silu",
        UNIT=stride_unit(channels),
        **TILING.constants,
    )
    return y
