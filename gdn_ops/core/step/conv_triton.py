"""A verify's first launch: the conv of the drafts, which leaves the windows as they are."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._runtime.launch import cdiv, pdl_options
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.window_triton import activate, apply_filter, channel_block, load_filter
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import MAX_DRAFTS, Sizes
from gdn_ops.core.step.windows_triton import WINDOW_GEOMETRY, load_window, window_arguments

BLOCK_CHANNELS, WARPS = 256, 4


@triton.jit(
    do_not_specialize=["tokens", "slots", "qkv_batch_stride", "qkv_token_stride", *WINDOW_GEOMETRY],
    do_not_specialize_on_alignment=["qkv", "conv_weight", "conv_bias", "conv_pool", "indices"],
)
def _draft_conv_kernel(
    qkv: tl.tensor,
    conv_weight: tl.tensor,
    conv_bias: tl.tensor,
    conv_pool: tl.tensor,
    indices: tl.tensor,
    conv_out: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    qkv_batch_stride: tl.tensor,
    qkv_token_stride: tl.tensor,
    conv_offset: tl.tensor,
    conv_slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DENSE_WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence, channels, mask = channel_block(CHANNELS, BLOCK)
    sequence = sequence.to(tl.int64)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    slot = tl.load(indices + sequence).to(tl.int64)
    if (slot < 0) | (slot >= slots):
        return
    taps, biases = load_filter(conv_weight, conv_bias, channels, mask, WIDTH)
    conv_pool += slot * conv_slot_stride + conv_offset
    strides = (channel_stride, column_stride)
    series = load_window(conv_pool, channels, mask, strides, WIDTH, COLUMNS, DENSE_WINDOW)
    qkv += sequence * qkv_batch_stride + channels
    for token in tl.static_range(BLOCK_T):
        series += (tl.load(qkv, mask & (token < tokens)).to(tl.float32),)
        qkv += qkv_token_stride
    conv_out += sequence * tokens * CHANNELS + channels
    for token in tl.static_range(BLOCK_T):
        if token < tokens:
            result = activate(apply_filter(taps, biases, series[token:]), True)
            tl.store(conv_out + token * CHANNELS, result, mask)


def launch_draft_conv(step: Step, sizes: Sizes, launch: Launch) -> Tensor:
    """Return q, k and v as `[N, T, C]` in fp32. Rows of padding are left unwritten."""
    qkv, conv_pool, pool = step.qkv, step.conv_pool, step.pool
    conv_out = launch.empty(qkv, qkv.shape, torch.float32)
    launch.triton(
        _draft_conv_kernel,
        (qkv.shape[0] * cdiv(sizes.channels, BLOCK_CHANNELS),),
        qkv=qkv,
        conv_weight=step.conv_weight,
        conv_bias=step.conv_bias,
        indices=step.indices,
        conv_out=conv_out,
        tokens=qkv.shape[1],
        slots=pool.shape[0],
        qkv_batch_stride=qkv.stride(0),
        qkv_token_stride=qkv.stride(1),
        CHANNELS=sizes.channels,
        WIDTH=int(step.conv_weight.shape[1]),
        BLOCK=BLOCK_CHANNELS,
        BLOCK_T=MAX_DRAFTS,
        num_warps=WARPS,
        **window_arguments(conv_pool),
        **pdl_options(pool),
    )
    return conv_out
