"""One chunk of a scan, forwards and backwards.

Columns of the state S are independent, so a program owns a block of them. It holds that block
transposed, in registers, where it and all that derives from it is the A operand of every MMA and
never passes through shared memory. The formulas below are written untransposed. Their u is the
*correction* that a token writes into the state, which fla calls `v_new`.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.mma import mma
from gdn_ops.delta_rule.chunked.prepare_triton import GAINS, unpack_triangle
from gdn_ops.delta_rule.chunked.tiles_triton import load_tile


@triton.jit
def load_gains(gains: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The key, query and carry gains as rows, and the state's. One load is faster than four."""
    rows = tl.arange(0, GAINS)[None, None, :] * CHUNK + tl.arange(0, CHUNK)[None, :, None]
    even, odd = tl.split(
        tl.reshape(tl.load(gains + chunk * (GAINS * CHUNK) + rows), (1, CHUNK, 2, 2))
    )
    key_gain, carry_gain = tl.split(even)
    query_gain, state_gain = tl.split(odd)
    return key_gain, query_gain, carry_gain, tl.max(state_gain, 1)[:, None]


@triton.jit
def load_triangle(
    descriptor: tl.tensor,
    position: tl.tensor,
    LEFT: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    tile = load_tile(descriptor, position, TMA, LEFT)
    if SPLIT:
        tile = unpack_triangle(tile, tile.shape[0])
    return tile


@triton.jit
def forward_step(
    state: tl.tensor,
    key: tl.tensor,
    k_state: tl.tensor,
    descriptors: tl.tensor,
    chunk: tl.tensor,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Given `k_state` = k S, return the next state, and o if OUTPUT or else u.

    u = inverse (v - key_gain k S)
    o = query_gain q S + scores u
    S = state_gain S + k^T (carry_gain u)
    """
    DTYPE: tl.constexpr = key.dtype
    CHUNK: tl.constexpr = key.shape[0]
    queries, values, triangles, gains = descriptors
    position = chunk * CHUNK
    value = tl.trans(load_tile(values, position, TMA))
    inverse = load_triangle(triangles, position, 0, TMA, SPLIT)
    if OUTPUT:
        query = load_tile(queries, position, TMA)
        q_state = mma(state, tl.trans(query), None, DTYPE, SPLIT)
    key_gain, query_gain, carry_gain, state_gain = load_gains(gains, chunk, CHUNK)

    correction = mma(value - k_state * key_gain, tl.trans(inverse), None, DTYPE, SPLIT)
    if OUTPUT:
        score = load_triangle(triangles, position, CHUNK, TMA, SPLIT)
        result = mma(correction, tl.trans(score), q_state * query_gain, DTYPE, SPLIT)
    else:
        result = correction
    return mma(correction * carry_gain, key, state * state_gain, DTYPE, SPLIT), result


@triton.jit
def backward_step(
    d_state: tl.tensor,
    key: tl.tensor,
    k_d_state: tl.tensor,
    descriptors: tl.tensor,
    chunk: tl.tensor,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Given `k_d_state` = k dS, return the entering state's gradient, and dv.

    dv = inverse^T (scores^T do + carry_gain k dS)
    dS = state_gain dS + q^T (query_gain do) - k^T (key_gain dv)
    """
    DTYPE: tl.constexpr = key.dtype
    CHUNK: tl.constexpr = key.shape[0]
    queries, d_outputs, triangles, gains = descriptors
    position = chunk * CHUNK
    query = load_tile(queries, position, TMA)
    d_output = tl.trans(load_tile(d_outputs, position, TMA))
    inverse = load_triangle(triangles, position, 0, TMA, SPLIT)
    score = load_triangle(triangles, position, CHUNK, TMA, SPLIT)
    key_gain, query_gain, carry_gain, state_gain = load_gains(gains, chunk, CHUNK)

    d_correction = mma(d_output, score, k_d_state * carry_gain, DTYPE, SPLIT)
    d_value = mma(d_correction, inverse, None, DTYPE, SPLIT)
    d_state = mma(d_output * query_gain, query, d_state * state_gain, DTYPE, SPLIT)
    return mma(d_value * key_gain * -1.0, key, d_state, DTYPE, SPLIT), d_value
