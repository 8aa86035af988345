"""One chunk of a scan with per-channel gates, in the terms of this folder's prepare kernel.

As for scalar gates, the state is held transposed and the formulas are written untransposed.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.mma import mma
from gdn_ops.delta_rule.chunked.channels.prepare_triton import READS, WRITES
from gdn_ops.delta_rule.chunked.steps_triton import reciprocal_power
from gdn_ops.delta_rule.chunked.tiles_triton import load_tile


@triton.jit
def load_in_parts(
    descriptor: tl.tensor,
    position: tl.tensor,
    LEFT: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    tile = load_tile(descriptor, position, TMA, LEFT)
    if SPLIT:
        low = load_tile(descriptor, position, TMA, LEFT + tile.shape[1])
        tile = tile.to(tl.float32) + low.to(tl.float32)
    return tile


@triton.jit
def decayed(state: tl.tensor, gains: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    BLOCK_K: tl.constexpr = state.shape[1]
    return state * tl.load(gains + chunk * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]


@triton.jit
def channel_forward_step(
    state: tl.tensor,
    keys: tl.tensor,
    descriptors: tl.tensor,
    chunk: tl.tensor,
    CHUNK: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The next state, and o if OUTPUT or else the residual r.

    r = v + reads S
    o = queries S + scores r
    S = gains S + writes^T r
    """
    BLOCK_K: tl.constexpr = state.shape[1]
    queries, values, triangles, gains, shrink = descriptors
    position = chunk * CHUNK
    reads = load_tile(keys, position, TMA, READS * BLOCK_K)
    DTYPE: tl.constexpr = reads.dtype
    writes = load_in_parts(keys, position, WRITES * BLOCK_K, TMA, SPLIT)
    value = tl.trans(load_tile(values, position, TMA)).to(tl.float32)
    if OUTPUT and DTYPE == tl.float16:
        value *= shrink
    residual = mma(state, tl.trans(reads), value, DTYPE, SPLIT)
    result = residual
    if OUTPUT:
        result = mma(state, tl.trans(load_tile(queries, position, TMA)), None, DTYPE, SPLIT)
        scores = load_in_parts(triangles, position, 0, TMA, SPLIT)
        result = mma(residual, tl.trans(scores), result, DTYPE, SPLIT)
    state = mma(residual, writes, decayed(state, gains, chunk), DTYPE, SPLIT)
    if OUTPUT and DTYPE == tl.float16:
        result *= reciprocal_power(shrink)
    return state, result


@triton.jit
def channel_backward_step(
    d_state: tl.tensor,
    keys: tl.tensor,
    descriptors: tl.tensor,
    chunk: tl.tensor,
    CHUNK: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The entering state's gradient, and dv.

    dv = scores^T do + writes dS
    dS = gains dS + queries^T do + reads^T dv
    """
    BLOCK_K: tl.constexpr = d_state.shape[1]
    queries, d_outputs, triangles, gains, _ = descriptors
    position = chunk * CHUNK
    reads = load_tile(keys, position, TMA, READS * BLOCK_K)
    DTYPE: tl.constexpr = reads.dtype
    writes = load_in_parts(keys, position, WRITES * BLOCK_K, TMA, SPLIT)
    scores = load_in_parts(triangles, position, 0, TMA, SPLIT)
    d_output = tl.trans(load_tile(d_outputs, position, TMA))
    query = load_tile(queries, position, TMA)

    d_value = mma(d_output, scores, None, DTYPE, SPLIT)
    d_value = mma(d_state, tl.trans(writes), d_value, DTYPE, SPLIT)
    d_state = mma(d_output, query, decayed(d_state, gains, chunk), DTYPE, SPLIT)
    return mma(d_value, reads, d_state, DTYPE, SPLIT), d_value
