"""Device functions for a window that slides along the tokens of a block of channels.

A window is a tuple of fp32 vectors, oldest token first. It stays in registers, so each input is
loaded and widened once, and no value crosses threads.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._device.triton.sequences import unowned_rows


@triton.jit
def channel_block(
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's item of work, its channels, and their mask."""
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if CHANNELS % BLOCK == 0:
        mask = tl.full([BLOCK], True, tl.int1)
    else:
        mask = channels < CHANNELS
    return tl.program_id(0) // blocks, channels, mask


@triton.jit
def load_filter(
    weight: tl.tensor, bias: tl.tensor, channels: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        taps += (tl.load(weight + channels * WIDTH + tap, mask).to(tl.float32),)
    if bias is None:
        biases = tl.zeros(channels.shape, tl.float32)
    else:
        biases = tl.load(bias + channels, mask).to(tl.float32)
    return taps, biases


@triton.jit
def state_columns(
    state: tl.tensor,
    slot: tl.tensor,
    channels: tl.tensor,
    slot_stride: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:
    """Pointers to the oldest column of one state."""
    return state + tl.cast(slot, tl.int64) * slot_stride + channels.to(tl.int64) * stride


@triton.jit
def load_input(
    x: tl.tensor,
    token_stride: tl.tensor,
    state: tl.tensor,
    column_stride: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One token of a sequence. Before token 0 come the state's COLUMNS columns, then zeros."""
    value = tl.load(x + token * token_stride, mask & (token >= 0), 0.0).to(tl.float32)
    if COLUMNS > 0:
        if (token < 0) & (token >= -COLUMNS):
            column = tl.cast(token + COLUMNS, tl.int64)
            value = tl.load(state + column * column_stride, mask).to(tl.float32)
    return value


@triton.jit
def slide(window: tl.tuple, newest: tl.tensor) -> tl.tuple:
    return window[1:] + (newest,)


@triton.jit
def apply_filter(taps: tl.tuple, biases: tl.tensor, window: tl.tuple) -> tl.tensor:
    total = biases
    for tap in tl.static_range(len(taps)):
        total = tl.fma(taps[tap], window[tap], total)
    return total


@triton.jit
def fast_sigmoid(z: tl.tensor) -> tl.tensor:
    # A squared rsqrt is as accurate as Triton's division and spares its range checks.
    root = tl.rsqrt(1.0 + tl.exp2(z * -LOG2_E))
    return root * root


@triton.jit
def activate(z: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    return z * fast_sigmoid(z) if SILU else z


@triton.jit
def zero_unowned_tokens(
    rows: tl.tensor,
    mask: tl.tensor,
    cu_seqlens: tl.tensor,
    chunk_index: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Zero those of this chunk index's block of packed tokens that no sequence owns."""
    _, _, any_unowned = unowned_rows(cu_seqlens, chunk_index, sequences, length, CHUNK)
    if any_unowned:
        first, end = tl.load(cu_seqlens), tl.load(cu_seqlens + sequences)
        top = tl.cast(chunk_index, tl.int64) * CHUNK
        for token in range(top, tl.minimum(top + CHUNK, length)):
            tl.store(rows + token * CHANNELS, 0.0, mask & ((token < first) | (token >= end)))
