"""The convolution over a few drafts a sequence, keeping the window after each of them.

The grid's first programs compute nothing. They assert the indices and zero the tokens that no
sequence owns, beside the others, so that neither job adds to the latency of a small batch.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._device.triton.sequences import (
    Sequences,
    assert_cu_seqlens,
    load_cu_seqlen,
    sequence_span,
)
from gdn_ops._pools.assertions_triton import SOURCE_OUTSIDE, assert_slots
from gdn_ops._runtime.launch import cdiv, pdl_options
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.arguments import ConvVerify
from gdn_ops.conv.columns_triton import load_columns, load_dense_filter, store_columns
from gdn_ops.conv.layout import readable, stride_unit
from gdn_ops.conv.window_triton import activate, apply_filter, channel_block, state_columns

THREAD_CHANNELS = 2  # whose taps are one vector
TREE_GROUP = 5  # the most drafts of a tree that share a program

TOO_LONG = tl.constexpr("cu_seqlens must not give a sequence more drafts than its slot can keep")
OFFSET_OUTSIDE = tl.constexpr("offsets must leave a whole window inside the pool")
PARENT_LATE = tl.constexpr("parents must name earlier drafts, or be negative for none")


@triton.jit
def assert_drafts(
    indices: tl.tensor,
    sources: tl.tensor,
    cu_seqlens: tl.tensor,
    offsets: tl.tensor,
    parents: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    source_slots: tl.tensor,
    LAST_OFFSET: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """Program n takes sequence n, with the rules of `ConvVerify.check_values`."""
    n = tl.program_id(0)
    assert_slots(indices, 1, cu_seqlens, sequences, slots)
    if cu_seqlens is not None:
        assert_cu_seqlens(cu_seqlens, sequences, length, n, sequences)
    if n < sequences:
        slot, seqlen = tl.load(indices + n), sequence_span(cu_seqlens, n, length)[1]
        tl.device_assert(seqlen <= DRAFTS, TOO_LONG)
        if (slot >= 0) & (seqlen > 0):
            if sources is not None:
                tl.device_assert(tl.load(sources + n) < source_slots, SOURCE_OUTSIDE)
            if offsets is not None:
                offset = tl.load(offsets + n)
                tl.device_assert((offset >= 0) & (offset <= LAST_OFFSET), OFFSET_OUTSIDE)
            if parents is not None:
                for first in range(0, DRAFTS, 128):
                    drafts = first + tl.arange(0, 128)
                    present = drafts < tl.minimum(seqlen, DRAFTS)
                    parent = tl.load(parents + n * DRAFTS + drafts, present, -1)
                    tl.device_assert(parent < drafts, PARENT_LATE)


@triton.jit
def verify_chain(
    x: tl.tensor,
    token_stride: tl.tensor,
    y: tl.tensor,
    target: tl.tensor,
    column_stride: tl.tensor,
    history: tl.tuple,
    taps: tl.tuple,
    biases: tl.tensor,
    seqlen: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    DRAFTS: tl.constexpr,
    SILU: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    inputs = history
    for draft in tl.static_range(DRAFTS):
        inputs += (tl.load(x + draft * token_stride, mask & (draft < seqlen), 0.0).to(tl.float32),)
    for draft in tl.static_range(DRAFTS):
        result = activate(apply_filter(taps, biases, inputs[draft:]), SILU)
        tl.store(y + draft * CHANNELS, tl.where(live, result, 0.0), mask & (draft < seqlen))
    tl.debug_barrier()  # the compiler may give a column's load and its store to different threads
    count = tl.where(live, len(history) - 1 + seqlen, 0)
    store_columns(target, column_stride, inputs[1:], count, mask, ADJACENT)


@triton.jit
def inputs_along(
    x: tl.tensor,
    token_stride: tl.tensor,
    parents: tl.tensor,
    history: tl.tuple,
    draft: tl.tensor,
    present: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    """A draft's input and the W - 1 before it on its branch, oldest first."""
    inputs: tl.tuple = ()
    for back in tl.static_range(len(history) + 1):
        is_draft = present & (draft >= 0)
        value = tl.load(x + draft * token_stride, mask & is_draft, 0.0).to(tl.float32)
        for column in tl.static_range(len(history) - back, len(history)):
            value = tl.where(draft == column - len(history), history[column], value)
        inputs = (value,) + inputs
        if parents is None:
            draft -= 1
        else:
            parent = tl.maximum(tl.load(parents + draft, is_draft, draft), -1)
            draft = tl.where(draft >= 0, tl.minimum(parent, draft - 1).to(tl.int32), draft - 1)
    return inputs


@triton.jit(
    debug=True,
    do_not_specialize=[
        "sequences",
        "length",
        "sequence_stride",
        "token_stride",
        "slots",
        "source_slots",
    ],
    do_not_specialize_on_alignment=["indices", "sources", "cu_seqlens", "offsets", "parents"],
)
def conv_verify_kernel(
    x: tl.tensor,
    pool: tl.tensor,
    source_pool: tl.tensor,
    indices: tl.tensor,
    sources: tl.tensor,
    cu_seqlens: tl.tensor,
    offsets: tl.tensor,
    parents: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    sequence_stride: tl.tensor,
    token_stride: tl.tensor,
    slots: tl.tensor,
    pool_offset: tl.tensor,
    slot_stride: tl.tensor,
    draft_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    source_slots: tl.tensor,
    source_slot_stride: tl.tensor,
    source_channel_stride: tl.tensor,
    source_column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAST_OFFSET: tl.constexpr,
    DRAFTS: tl.constexpr,
    GROUP: tl.constexpr,
    ADJACENT: tl.constexpr,
    SOURCE_ADJACENT: tl.constexpr,
    SILU: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
    armed: tl.tensor,
) -> None:
    """A GROUP of 0 stores a chain's windows as one row. ADJACENT: a channel's columns are."""
    item, channels, mask = channel_block(CHANNELS, BLOCK)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    y += channels
    reserved = tl.cdiv(sequences, tl.cdiv(CHANNELS, BLOCK))
    if item < reserved:
        if cu_seqlens is not None:
            for token in range(item, load_cu_seqlen(cu_seqlens, 0, length), reserved):
                tl.store(y + token * CHANNELS, 0.0, mask)
            end = load_cu_seqlen(cu_seqlens, sequences, length)
            for token in range(end + item, length, reserved):
                tl.store(y + token * CHANNELS, 0.0, mask)
        if is_armed(armed):
            assert_drafts(
                indices,
                sources,
                cu_seqlens,
                offsets,
                parents,
                sequences,
                length,
                slots,
                source_slots,
                LAST_OFFSET,
                DRAFTS,
            )
        return

    groups: tl.constexpr = (DRAFTS + GROUP - 1) // GROUP if GROUP else 1
    n = (item - reserved) // groups
    slot = tl.load(indices + n).to(tl.int64)
    start, seqlen = sequence_span(cu_seqlens, n, length)
    seqlen = tl.minimum(seqlen, DRAFTS)
    taps, biases = load_dense_filter(weight, bias, channels, mask, CHANNELS, WIDTH)
    live = (slot >= 0) & (slot < slots) & (seqlen > 0)
    target = state_columns(pool + pool_offset, slot, channels, slot_stride, channel_stride)
    if source_pool is None:
        state, has_state = target, live
    else:
        slot = tl.load(sources + n).to(tl.int64)
        state = state_columns(
            source_pool, slot, channels, source_slot_stride, source_channel_stride
        )
        has_state = (slot >= 0) & (slot < source_slots)
    if offsets is not None:
        offset = tl.minimum(tl.maximum(tl.load(offsets + n), 0), LAST_OFFSET)
        state += offset.to(tl.int64) * source_column_stride
    history = load_columns(
        state, source_column_stride, mask & has_state, WIDTH - 1, SOURCE_ADJACENT
    )

    token_stride = tl.cast(token_stride, tl.int64) * UNIT
    if cu_seqlens is None:
        x += n.to(tl.int64) * sequence_stride * UNIT + channels
    else:
        x += start * token_stride + channels
    y += start * CHANNELS
    if GROUP == 0:
        verify_chain(
            x,
            token_stride,
            y,
            target,
            column_stride,
            history,
            taps,
            biases,
            seqlen,
            live,
            mask,
            CHANNELS,
            DRAFTS,
            SILU,
            ADJACENT,
        )
    else:
        first = (item - reserved) % groups * GROUP
        if parents is not None:
            parents += n * DRAFTS
        windows: tl.tuple = ()
        for k in tl.static_range(GROUP):
            draft = first + k
            windows += (
                inputs_along(x, token_stride, parents, history, draft, draft < seqlen, mask),
            )
        for k in tl.static_range(GROUP):
            draft = (first + k).to(tl.int64)
            result = activate(apply_filter(taps, biases, windows[k]), SILU)
            tl.store(y + draft * CHANNELS, tl.where(live, result, 0.0), mask & (draft < seqlen))
            count = tl.where(live & (draft < seqlen), WIDTH - 1, 0)
            columns = target + draft * draft_stride
            store_columns(columns, column_stride, windows[k][1:], count, mask, ADJACENT)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def launch_conv_verify(call: ConvVerify, launch: Launch) -> Tensor:
    channels, width = map(int, call.weight.shape)
    pool, source_pool = PoolView.of(call.pool), call.read_pool
    y, sequences = launch.empty(call.x, call.x.shape), Sequences.of(call.x, call.cu_seqlens)
    x, sequence_stride, token_stride = readable(call.x)
    has_rows, drafts = len(pool.shape) == 3, call.most_drafts
    groups = 1 if has_rows else cdiv(drafts, TREE_GROUP)
    group = 0 if has_rows else cdiv(drafts, groups)  # even, since an absent draft costs as much
    # Two warps transpose a long row faster than four. Less work would wait for the block scheduler.
    warps = 2 if has_rows and drafts >= 4 and pool.strides[-1] == 1 else 4
    block = THREAD_CHANNELS * 32 * warps
    blocks = cdiv(channels, block)
    items = cdiv(sequences.number, blocks) + sequences.number * groups
    launch.triton(
        conv_verify_kernel,
        (items * blocks,),
        x,
        pool.base,
        call.source_pool,
        call.indices.contiguous(),
        _dense(call.sources),
        sequences.cu_seqlens,
        *map(_dense, (call.offsets, call.parents, call.weight, call.bias)),
        y,
        sequences.number,
        sequences.length,
        sequence_stride,
        token_stride,
        pool.shape[0],
        pool.offset,
        pool.strides[0],
        0 if has_rows else pool.strides[1],
        *pool.strides[-2:],
        source_pool.shape[0],
        *source_pool.stride(),
        CHANNELS=channels,
        WIDTH=width,
        LAST_OFFSET=call.last_offset,
        DRAFTS=drafts,
        GROUP=group,
        ADJACENT=bool(pool.strides[-1] == 1),
        SOURCE_ADJACENT=bool(source_pool.stride(2) == 1),
        SILU=call.activation == "silu",
        UNIT=stride_unit(channels),
        BLOCK=block,
        num_warps=warps,
        **pdl_options(x),
    )
    return y
