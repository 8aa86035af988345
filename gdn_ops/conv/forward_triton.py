"""The convolution over whole sequences: one pass over x, in chunks of tokens."""

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._device.triton.sequences import assert_cu_seqlens, locate_chunk
from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.arguments import Conv
from gdn_ops.conv.layout import (
    Tiling,
    readable,
    sequences_with_chunks,
    state_strides,
    state_width_of,
    stride_unit,
)
from gdn_ops.conv.window_triton import (
    activate,
    apply_filter,
    channel_block,
    load_filter,
    load_input,
    slide,
    state_columns,
    zero_unowned_tokens,
)

FORWARD_TILING = Tiling(tokens=32, channels=512, warps=4, group=16, stages=1)


@triton.jit
def convolve_tokens(
    x: tl.tensor,
    stride: tl.tensor,
    y: tl.tensor,
    span: tl.tuple,
    mask: tl.tensor,
    taps: tl.tuple,
    biases: tl.tensor,
    window: tl.tuple,
    CHANNELS: tl.constexpr,
    SILU: tl.constexpr,
    GROUP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """x and y point at a sequence's first token. `window` holds the inputs before `span`."""
    position, end = span
    for first in tl.range(position, end, GROUP, num_stages=STAGES):
        inputs, outputs = x + first * stride, y + tl.cast(first, tl.int64) * CHANNELS
        # All the loads come first: the compiler cannot move one above a store.
        rows: tl.tuple = ()
        for i in tl.static_range(GROUP):
            rows += (tl.load(inputs + i * stride, mask & (first + i < end)),)
        for i in tl.static_range(GROUP):
            window = slide(window, rows[i].to(tl.float32))
            result = activate(apply_filter(taps, biases, window), SILU)
            tl.store(outputs + i * CHANNELS, result, mask & (first + i < end))


@triton.jit(
    debug=True,
    do_not_specialize=[
        "sequences",
        "length",
        "batch_stride",
        "token_stride",
        "slot_stride",
        "channel_stride",
        "column_stride",
    ],
    do_not_specialize_on_alignment=["weight", "bias", "initial_state", "cu_seqlens"],
)
def conv_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial_state: tl.tensor,
    y: tl.tensor,
    final_state: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    INITIAL_COLUMNS: tl.constexpr,
    FINAL_COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    STAGES: tl.constexpr,
    armed: tl.tensor,
) -> None:
    if cu_seqlens is not None and is_armed(armed):
        assert_cu_seqlens(cu_seqlens, sequences, length, tl.program_id(0), tl.num_programs(0))
    chunk_index, channels, mask = channel_block(CHANNELS, BLOCK)
    taps, biases = load_filter(weight, bias, channels, mask, WIDTH)
    sequence, start, seqlen, position = locate_chunk(
        cu_seqlens, chunk_index, sequences, length, CHUNK
    )
    stride = tl.cast(token_stride, tl.int64) * UNIT
    if cu_seqlens is None:
        x += sequence.to(tl.int64) * batch_stride * UNIT + channels
    else:
        x += start * stride + channels
        zero_unowned_tokens(
            y + channels, mask, cu_seqlens, chunk_index, sequences, length, CHANNELS, CHUNK
        )
    if (position >= seqlen) & (position > 0):
        return
    state = x
    if initial_state is not None:
        state = state_columns(initial_state, sequence, channels, slot_stride, channel_stride)

    window: tl.tuple = (biases,)  # a placeholder that the first token pushes out
    for back in tl.static_range(WIDTH - 1, 0, -1):
        window += (
            load_input(x, stride, state, column_stride, position - back, mask, INITIAL_COLUMNS),
        )
    y += start * CHANNELS + channels
    end = tl.minimum(position + CHUNK, seqlen)
    span = (position, end)
    convolve_tokens(x, stride, y, span, mask, taps, biases, window, CHANNELS, SILU, GROUP, STAGES)

    if final_state is not None:
        if end == seqlen:
            final = state_columns(
                final_state, sequence, channels, CHANNELS * FINAL_COLUMNS, FINAL_COLUMNS
            )
            for column in tl.static_range(FINAL_COLUMNS):
                kept = seqlen - FINAL_COLUMNS + column
                value = load_input(x, stride, state, column_stride, kept, mask, INITIAL_COLUMNS)
                tl.store(final + column, value, mask)


def launch_conv_forward(call: Conv, launch: Launch) -> tuple[Tensor, Tensor | None]:
    x, weight, bias, initial_state = call.x, call.weight, call.bias, call.initial_state
    (channels, width), tiling = map(int, weight.shape), FORWARD_TILING
    sequences = sequences_with_chunks(x, call.cu_seqlens)
    y, final_state = call.new_outputs(launch)
    if sequences.number == 0 or channels == 0:
        return y.zero_(), final_state
    x, batch_stride, token_stride = readable(x)
    grid = (sequences.max_chunks(tiling.tokens) * cdiv(channels, tiling.channels),)
    launch.triton(
        conv_forward_kernel,
        grid,
        x,
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        initial_state,
        y,
        final_state,
        *sequences,
        batch_stride,
        token_stride,
        *state_strides(initial_state),
        CHANNELS=channels,
        WIDTH=width,
        INITIAL_COLUMNS=state_width_of(initial_state),
        FINAL_COLUMNS=call.final_width,
        SILU=call.activation == "silu",
        UNIT=stride_unit(channels),
        **tiling.constants,
    )
    return y, final_state
