"""The convolution's gradients: one pass over x and dy, then a sum of the filter's partial sums.

Each program walks its chunk backwards and carries the gradient of its window. That starts as the
final state's gradient, sheds one token of dx a step, and ends as the initial state's gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.sequences import locate_chunk
from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.arguments import ConvBackward
from gdn_ops.conv.layout import (
    Tiling,
    readable,
    sequences_with_chunks,
    state_strides,
    state_width_of,
    stride_unit,
)
from gdn_ops.conv.window_triton import (
    apply_filter,
    channel_block,
    fast_sigmoid,
    load_filter,
    load_input,
    state_columns,
    zero_unowned_tokens,
)

BACKWARD_TILING = Tiling(tokens=128, channels=128, warps=1, group=4, stages=3)


@triton.jit
def block_of_parts(
    CHANNELS: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """As `channel_block`, with no block across the channels where dy's later parts start.

    After the item come the part, and the channels within it.
    """
    SECOND_BLOCK: tl.constexpr = (SECOND + BLOCK - 1) // BLOCK
    THIRD_BLOCK: tl.constexpr = SECOND_BLOCK + (THIRD - SECOND + BLOCK - 1) // BLOCK
    BLOCKS: tl.constexpr = THIRD_BLOCK + (CHANNELS - THIRD + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % BLOCKS
    part = (block >= SECOND_BLOCK).to(tl.int32) + (block >= THIRD_BLOCK).to(tl.int32)
    block -= tl.where(part == 0, 0, tl.where(part == 1, SECOND_BLOCK, THIRD_BLOCK))
    within = block * BLOCK + tl.arange(0, BLOCK)
    channels = tl.where(part == 0, 0, tl.where(part == 1, SECOND, THIRD)) + within
    if (SECOND | THIRD | CHANNELS) % BLOCK == 0:
        mask = tl.full([BLOCK], True, tl.int1)
    else:
        mask = channels < tl.where(part == 0, SECOND, tl.where(part == 1, THIRD, CHANNELS))
    return tl.program_id(0) // BLOCKS, part, within, channels, mask


@triton.jit
def step_back(
    taps: tl.tuple,
    biases: tl.tensor,
    window: tl.tuple,
    d_window: tl.tuple,
    dy: tl.tensor,
    SILU: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """Undo one token: return dz (before the activation), dx and the older window's gradient."""
    dz = dy.to(tl.float32)
    if SILU:
        z = apply_filter(taps, biases, window)
        gate = fast_sigmoid(z)
        dz *= gate * tl.fma(z, 1.0 - gate, 1.0)
    last: tl.constexpr = len(taps) - 1
    d_older: tl.tuple = (tl.zeros_like(dz),)
    for tap in tl.static_range(last):
        d_older += (tl.fma(taps[tap], dz, d_window[tap]),)
    return dz, tl.fma(taps[last], dz, d_window[last]), d_older


@triton.jit
def add_filter_gradient(
    sums: tl.tuple, window: tl.tuple, dz: tl.tensor, counts: tl.tensor
) -> tl.tuple:
    """`sums` holds one gradient a tap, then the bias's."""
    dz = tl.where(counts, dz, 0.0)
    updated: tl.tuple = ()
    for tap in tl.static_range(len(window)):
        updated += (tl.fma(window[tap], dz, sums[tap]),)
    return updated + (sums[len(window)] + dz,)


@triton.jit(
    do_not_specialize=[
        "sequences",
        "length",
        "x_batch_stride",
        "x_token_stride",
        "dy_batch_stride",
        "dy_token_stride",
        "dy1_batch_stride",
        "dy1_token_stride",
        "dy2_batch_stride",
        "dy2_token_stride",
        "slot_stride",
        "channel_stride",
        "column_stride",
    ],
    do_not_specialize_on_alignment=["weight", "bias", "initial_state", "d_final", "cu_seqlens"],
)
def conv_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial_state: tl.tensor,
    dy: tl.tensor,
    dy1: tl.tensor,
    dy2: tl.tensor,
    d_final: tl.tensor,
    dx: tl.tensor,
    partial_sums: tl.tensor,
    d_initial: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    x_batch_stride: tl.tensor,
    x_token_stride: tl.tensor,
    dy_batch_stride: tl.tensor,
    dy_token_stride: tl.tensor,
    dy1_batch_stride: tl.tensor,
    dy1_token_stride: tl.tensor,
    dy2_batch_stride: tl.tensor,
    dy2_token_stride: tl.tensor,
    slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    SECOND_PART: tl.constexpr,
    THIRD_PART: tl.constexpr,
    WIDTH: tl.constexpr,
    INITIAL_COLUMNS: tl.constexpr,
    FINAL_COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # Inductor makes a length of 1 a constant, and Triton 3.6 crashes on the loop that then never
    # runs. Multiplying by the grid's unused axis, which is 1, hides it.
    length = length * tl.num_programs(1)
    chunk_index, part, within, channels, mask = block_of_parts(
        CHANNELS, SECOND_PART, THIRD_PART, BLOCK
    )
    dy_batch_stride = tl.cast(dy_batch_stride, tl.int64)
    dy_stride = tl.cast(dy_token_stride, tl.int64)
    if dy1 is not None:
        if part == 1:
            dy, dy_stride = dy1, tl.cast(dy1_token_stride, tl.int64)
            dy_batch_stride = tl.cast(dy1_batch_stride, tl.int64)
    if dy2 is not None:
        if part == 2:
            dy, dy_stride = dy2, tl.cast(dy2_token_stride, tl.int64)
            dy_batch_stride = tl.cast(dy2_batch_stride, tl.int64)
    taps, biases = load_filter(weight, bias, channels, mask, WIDTH)
    sequence, start, seqlen, position = locate_chunk(
        cu_seqlens, chunk_index, sequences, length, CHUNK
    )
    x_stride = tl.cast(x_token_stride, tl.int64) * UNIT
    dy_stride *= UNIT
    if cu_seqlens is None:
        x += sequence.to(tl.int64) * x_batch_stride * UNIT + channels
        dy += sequence.to(tl.int64) * dy_batch_stride * UNIT + within
    else:
        x += start * x_stride + channels
        dy += start * dy_stride + within
        zero_unowned_tokens(
            dx + channels, mask, cu_seqlens, chunk_index, sequences, length, CHANNELS, CHUNK
        )
    dx += start * CHANNELS + channels
    state = x
    if initial_state is not None:
        state = state_columns(initial_state, sequence, channels, slot_stride, channel_stride)
    zero = tl.zeros([BLOCK], tl.float32)
    sums = (zero,) * (WIDTH + 1)

    if (position < seqlen) | (position == 0):
        end = tl.minimum(position + CHUNK, seqlen)
        reach = tl.minimum(end + GROUP, seqlen)  # the next W - 1 outputs see this chunk too
        window: tl.tuple = ()
        for back in tl.static_range(WIDTH - 1, 0, -1):
            window += (
                load_input(x, x_stride, state, column_stride, reach - back, mask, INITIAL_COLUMNS),
            )
        window += (zero,)  # a placeholder that the first token pushes out
        d_window = (zero,) * (WIDTH - FINAL_COLUMNS)
        for column in tl.static_range(FINAL_COLUMNS):
            final = state_columns(
                d_final, sequence, channels, CHANNELS * FINAL_COLUMNS, FINAL_COLUMNS
            )
            d_window += (tl.load(final + column, mask & (reach == seqlen), 0.0).to(tl.float32),)

        # Whole groups first. The loop after takes the rest, and windows that reach into the state.
        groups = tl.maximum(reach - tl.maximum(position, WIDTH - 1), 0) // GROUP
        for group in tl.range(0, groups, num_stages=STAGES):
            top = reach - 1 - group * GROUP
            x_top, dy_top = x + (top - WIDTH + 1) * x_stride, dy + top * dy_stride
            dx_top = dx + top.to(tl.int64) * CHANNELS
            x_rows: tl.tuple = ()
            dy_rows: tl.tuple = ()
            for i in tl.static_range(GROUP):
                x_rows += (tl.load(x_top - i * x_stride, mask),)
                dy_rows += (tl.load(dy_top - i * dy_stride, mask),)
            for i in tl.static_range(GROUP):
                window = (x_rows[i].to(tl.float32),) + window[: WIDTH - 1]
                dz, dx_row, d_window = step_back(taps, biases, window, d_window, dy_rows[i], SILU)
                sums = add_filter_gradient(sums, window, dz, top - i < end)
                tl.store(dx_top - i * CHANNELS, dx_row, mask & (top - i < end))
        for left in range(reach - groups * GROUP - position, 0, -1):
            token = position + left - 1
            oldest = load_input(
                x, x_stride, state, column_stride, token - WIDTH + 1, mask, INITIAL_COLUMNS
            )
            window = (oldest,) + window[: WIDTH - 1]
            dy_row = tl.load(dy + token * dy_stride, mask)
            dz, dx_row, d_window = step_back(taps, biases, window, d_window, dy_row, SILU)
            sums = add_filter_gradient(sums, window, dz, token < end)
            tl.store(dx + token.to(tl.int64) * CHANNELS, dx_row, mask & (token < end))

        if d_initial is not None:
            if position == 0:
                initial = state_columns(
                    d_initial, sequence, channels, CHANNELS * INITIAL_COLUMNS, INITIAL_COLUMNS
                )
                for column in tl.static_range(INITIAL_COLUMNS):
                    tl.store(initial + column, d_window[WIDTH - INITIAL_COLUMNS + column], mask)

    partial_sums += chunk_index.to(tl.int64) * ((WIDTH + 1) * CHANNELS) + channels
    for tap in tl.static_range(WIDTH + 1):
        tl.store(partial_sums + tap * CHANNELS, sums[tap], mask)


@triton.jit(do_not_specialize=["max_chunks"])
def conv_filter_gradient_kernel(
    partial_sums: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    max_chunks: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds up the chunks' partial sums in a fixed order."""
    tap, channels, mask = channel_block(CHANNELS, BLOCK)
    partial_sums += tap * CHANNELS + channels[None, :]
    totals = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, max_chunks, ROWS):
        rows = (first + tl.arange(0, ROWS))[:, None]
        offsets = rows.to(tl.int64) * ((WIDTH + 1) * CHANNELS)
        totals += tl.load(partial_sums + offsets, (rows < max_chunks) & mask[None, :], 0.0)
    total = tl.sum(totals, 0)
    tl.store(d_weight + channels * WIDTH + tap, total, mask & (tap < WIDTH))
    if d_bias is not None:
        tl.store(d_bias + channels, total, mask & (tap == WIDTH))


def launch_conv_backward(backward: ConvBackward, launch: Launch) -> list[Tensor]:
    d_final, call = backward.d_final, backward.forward
    x, weight, bias, initial_state = call.x, call.weight, call.bias, call.initial_state
    (channels, width), tiling = map(int, weight.shape), BACKWARD_TILING
    sequences = sequences_with_chunks(x, call.cu_seqlens)
    dx, d_weight, d_bias, d_initial = gradients = backward.new_gradients(launch)
    if sequences.number == 0 or channels == 0:
        return [gradient.zero_() for gradient in gradients]
    x, *x_strides = readable(x)
    parts, widths = backward.parts, [int(dy.shape[2]) for dy in backward.parts]
    if any(stride_unit(each) != stride_unit(channels) for each in widths):
        parts, widths = [torch.cat(parts, -1)], [channels]
    dys = [*map(readable, parts), *[(None, 0, 0)] * (3 - len(parts))]
    max_chunks = sequences.max_chunks(tiling.tokens)
    partial_sums = launch.empty(x, (max_chunks, width + 1, channels), torch.float32)
    launch.triton(
        conv_backward_kernel,
        (max_chunks * sum(cdiv(each, tiling.channels) for each in widths),),
        x,
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        initial_state,
        *(dy[0] for dy in dys),
        None if d_final is None else d_final.contiguous(),
        dx,
        partial_sums,
        None if initial_state is None else d_initial,
        *sequences,
        *x_strides,
        *(stride for dy in dys for stride in dy[1:]),
        *state_strides(initial_state),
        CHANNELS=channels,
        SECOND_PART=widths[0],
        THIRD_PART=sum(widths[:2]),
        WIDTH=width,
        INITIAL_COLUMNS=state_width_of(initial_state),
        FINAL_COLUMNS=state_width_of(d_final),
        SILU=call.activation == "silu",
        UNIT=stride_unit(channels),
        **tiling.constants,
    )
    block, rows = 64, 64
    launch.triton(
        conv_filter_gradient_kernel,
        ((width + (bias is not None)) * cdiv(channels, block),),
        partial_sums,
        d_weight,
        None if bias is None else d_bias,
        max_chunks,
        CHANNELS=channels,
        WIDTH=width,
        BLOCK=block,
        ROWS=rows,
    )
    return gradients
