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

# The rule is linear in S and v together, so with fp16 operands a large S is scanned at a smaller
# scale. Entries below 2^11 leave room for their sums. Beyond 2^-12, v would vanish instead.
LARGEST_EXPONENT = tl.constexpr(10)
MOST_HALVINGS = tl.constexpr(12)


@triton.jit
def fp16_state_scale(state: tl.tensor) -> tl.tensor:
    """A power of two for each column of S, which is 1 unless the column is large."""
    exponent = (tl.max(tl.abs(state), 1).to(tl.int32, bitcast=True) >> 23) - 127
    halvings = tl.minimum(tl.maximum(exponent - LARGEST_EXPONENT, 0), MOST_HALVINGS)
    return ((127 - halvings) << 23).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def reciprocal_power(power: tl.tensor) -> tl.tensor:
    return ((254 << 23) - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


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
    queries, values, triangles, gains, shrink = descriptors
    position = chunk * CHUNK
    value = tl.trans(load_tile(values, position, TMA))
    if OUTPUT and DTYPE == tl.float16:
        value *= shrink
    inverse = load_triangle(triangles, position, 0, TMA, SPLIT)
    if OUTPUT:
        query = load_tile(queries, position, TMA)
        q_state = mma(state, tl.trans(query), None, DTYPE, SPLIT)
    key_gain, query_gain, carry_gain, state_gain = load_gains(gains, chunk, CHUNK)

    correction = mma(value - k_state * key_gain, tl.trans(inverse), None, DTYPE, SPLIT)
    if OUTPUT:
        score = load_triangle(triangles, position, CHUNK, TMA, SPLIT)
        result = mma(correction, tl.trans(score), q_state * query_gain, DTYPE, SPLIT)
        if DTYPE == tl.float16:
            result *= reciprocal_power(shrink)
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
    queries, d_outputs, triangles, gains, _ = descriptors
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
