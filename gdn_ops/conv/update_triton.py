"""The convolution's decoding step: a few tokens a sequence, with the states in a pool."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._pools.assertions_triton import assert_slots
from gdn_ops._runtime.launch import cdiv, pdl_options
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.arguments import ConvUpdate
from gdn_ops.conv.window_triton import (
    activate,
    apply_filter,
    channel_block,
    load_filter,
    slide,
    state_columns,
)

BLOCK_CHANNELS = 128  # one a thread, so that no value changes layout
STEP_ROWS = 4  # sequences that share a program, and so its loads of the filter


@triton.jit(
    debug=True,
    do_not_specialize=[
        "tokens",
        "sequence_stride",
        "token_stride",
        "x_channel_stride",
        "index_stride",
        "slots",
        "pool_offset",
        "slot_stride",
        "channel_stride",
        "column_stride",
    ],
    do_not_specialize_on_alignment=["x", "pool", "indices", "weight", "bias"],
)
def conv_update_kernel(
    x: tl.tensor,
    pool: tl.tensor,
    indices: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    sequence_stride: tl.tensor,
    token_stride: tl.tensor,
    x_channel_stride: tl.tensor,
    index_stride: tl.tensor,
    slots: tl.tensor,
    pool_offset: tl.tensor,
    slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    armed: tl.tensor,
) -> None:
    sequence, channels, mask = channel_block(CHANNELS, BLOCK)
    sequence = sequence.to(tl.int64)
    slot = tl.load(indices + sequence * index_stride)
    x += sequence * sequence_stride + channels.to(tl.int64) * x_channel_stride
    y += sequence * tokens * CHANNELS + channels
    newest = tl.load(x, mask)  # issued now, so that it overlaps the load of the index
    taps, biases = load_filter(weight, bias, channels, mask, WIDTH)
    live = (slot >= 0) & (slot < slots)
    state = state_columns(pool + pool_offset, slot, channels, slot_stride, channel_stride)
    column_stride = tl.cast(column_stride, tl.int64)

    window: tl.tuple = (biases,)  # a placeholder that the first token pushes out
    for column in tl.static_range(COLUMNS - WIDTH + 1, COLUMNS):
        window += (tl.load(state + column * column_stride, mask & live).to(tl.float32),)
    for left in range(tokens - 1, -1, -1):
        window = slide(window, newest.to(tl.float32))
        x += token_stride
        newest = tl.load(x, mask & (left > 0))
        result = activate(apply_filter(taps, biases, window), SILU)
        tl.store(y, tl.where(live, result, 0.0), mask)
        y += CHANNELS
    tl.debug_barrier()  # the compiler may give a column's load and its store to different threads
    for column in tl.static_range(COLUMNS):
        tl.store(state + column * column_stride, window[WIDTH - COLUMNS + column], mask & live)
    if is_armed(armed):
        sequences = tl.num_programs(0) // tl.cdiv(CHANNELS, BLOCK)
        assert_slots(indices, index_stride, None, sequences, slots)


@triton.jit
def load_either(
    is_first: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """In the dtype of `second`. With two loads for each, ptxas waits for some to free registers."""
    if first.dtype == second.dtype:
        result = tl.load(tl.where(is_first, first, second), mask)
    else:
        result = tl.load(first, mask & is_first).to(second.dtype.element_ty)
        result = tl.where(is_first, result, tl.load(second, mask & ~is_first))
    return result


@triton.jit(
    debug=True,
    do_not_specialize=[
        "sequences",
        "sequence_stride",
        "index_stride",
        "slots",
        "pool_offset",
        "slot_stride",
        "column_stride",
    ],
    do_not_specialize_on_alignment=["x", "pool", "indices", "weight", "bias"],
)
def conv_step_kernel(
    x: tl.tensor,
    pool: tl.tensor,
    indices: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    sequences: tl.tensor,
    sequence_stride: tl.tensor,
    index_stride: tl.tensor,
    slots: tl.tensor,
    pool_offset: tl.tensor,
    slot_stride: tl.tensor,
    column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DENSE: tl.constexpr,
    PDL: tl.constexpr,
    armed: tl.tensor,
) -> None:
    """One token for each of ROWS sequences, whose states are DENSE or have adjacent channels.

    Storing a column of a DENSE state would write every memory sector COLUMNS times. So it is
    gathered in memory order: each element is its successor, or x in a channel's last column.
    """
    group, channels, mask = channel_block(CHANNELS, BLOCK)
    lanes = tl.arange(0, BLOCK)
    if DENSE:
        elements, part_stride = (channels - lanes) * COLUMNS + lanes, BLOCK
        oldest, column_stride = channels * COLUMNS, 1
    else:
        column_stride = tl.cast(column_stride, tl.int64)
        elements, part_stride, oldest = channels, column_stride, channels
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    group -= tl.cast(tl.cdiv(sequences, tl.cdiv(CHANNELS, BLOCK)), tl.int32)
    if group < 0:  # the first programs only assert, beside the others' work
        if is_armed(armed):
            assert_slots(indices, index_stride, None, sequences, slots)
        return
    taps, biases = load_filter(weight, bias, channels, mask, WIDTH)

    loaded: tl.tuple = ()
    for row in tl.static_range(ROWS):
        sequence = group.to(tl.int64) * ROWS + row
        present = sequence < sequences
        slot = tl.load(indices + sequence * index_stride, present, -1)
        live = (slot >= 0) & (slot < slots)
        state = pool + pool_offset + slot.to(tl.int64) * slot_stride
        token = x + sequence * sequence_stride
        window: tl.tuple = ()
        shifted: tl.tuple = ()
        for column in tl.static_range(COLUMNS - WIDTH + 1, COLUMNS):
            kept = tl.load(state + oldest + column * column_stride, mask & live)
            window += (kept.to(tl.float32),)
        window += (tl.load(token + channels, mask & present).to(tl.float32),)
        if DENSE:
            for part in tl.static_range(COLUMNS):
                element = elements + part * BLOCK
                inside = live & (element < CHANNELS * COLUMNS)
                last = element % COLUMNS == COLUMNS - 1
                newest, successor = token + element // COLUMNS, state + element + 1
                shifted += (load_either(last, newest, successor, inside),)
        else:
            shifted = window[WIDTH - COLUMNS :]
        loaded += ((state, live, window, shifted),)

    tl.debug_barrier()  # threads overwrite what their neighbours read
    for row in tl.static_range(ROWS):
        sequence = group.to(tl.int64) * ROWS + row
        state, live, window, shifted = loaded[row]
        result = tl.where(live, activate(apply_filter(taps, biases, window), SILU), 0.0)
        tl.store(y + sequence * CHANNELS + channels, result, mask & (sequence < sequences))
        for part in tl.static_range(COLUMNS):
            element = elements + part * part_stride
            inside = element < CHANNELS * COLUMNS if DENSE else mask
            tl.store(state + element, shifted[part], live & inside)


def launch_conv_update(call: ConvUpdate, launch: Launch) -> Tensor:
    """x and the result are `[N, T, C]`."""
    x, pool, indices, weight = call.x, PoolView.of(call.pool), call.indices, call.weight
    channels, width = map(int, weight.shape)
    (sequences, tokens, _), columns = x.shape, int(pool.shape[2])
    y = launch.empty(x, x.shape)
    if x.numel() == 0:
        return y
    bias = None if call.bias is None else call.bias.contiguous()
    tensors = (x, pool.base, indices, weight.contiguous(), bias, y)
    addressing = (indices.stride(0), pool.shape[0], pool.offset)
    blocks = cdiv(channels, BLOCK_CHANNELS)
    constants = {
        "CHANNELS": channels,
        "WIDTH": width,
        "COLUMNS": columns,
        "SILU": call.activation == "silu",
        "BLOCK": BLOCK_CHANNELS,
        "num_warps": BLOCK_CHANNELS // 32,
    }
    is_dense = bool(pool.strides[1:] == (columns, 1))
    if tokens == 1 and x.stride(2) == 1 and (is_dense or pool.strides[1] == 1):
        launch.triton(
            conv_step_kernel,
            ((cdiv(sequences, blocks) + cdiv(sequences, STEP_ROWS)) * blocks,),
            *tensors,
            sequences,
            x.stride(0),
            *addressing,
            pool.strides[0],
            pool.strides[2],
            ROWS=STEP_ROWS,
            DENSE=is_dense,
            **pdl_options(x),
            **constants,
        )
    else:
        launch.triton(
            conv_update_kernel,
            (sequences * blocks,),
            *tensors,
            tokens,
            *x.stride(),
            *addressing,
            *pool.strides,
            **constants,
        )
    return y
