"""One chunk of the serial pass, forwards and backwards.

Columns of the state S are independent, so a program owns a block of them. It holds that block
transposed, in registers, where it and all that derives from it is the left operand of every product
and never passes through shared memory. The formulas below are written untransposed.
"""

import triton
import triton.language as tl

from gdn_ops._runtime.products import product
from gdn_ops.chunk.prepare_triton import CARRY_GAIN, GAINS, KEY_GAIN, QUERY_GAIN, unpack_triangle
from gdn_ops.chunk.tiles_triton import load_tile


@triton.jit
def load_gain(
    gains: tl.tensor, chunk: tl.tensor, ROW: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    return tl.load(gains + (chunk * GAINS + ROW) * CHUNK + tl.arange(0, CHUNK))[None, :]


@triton.jit
def load_triangle(
    window: tl.tensor, position: tl.tensor, TMA: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    tile = load_tile(window, position, TMA)
    if SPLIT:
        tile = unpack_triangle(tile, tile.shape[0])
    return tile


@triton.jit
def forward_step(
    state: tl.tensor,
    windows: tl.tensor,
    chunk: tl.tensor,
    decay: tl.tensor,
    CHUNK: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
    READ_OUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the next state, and o if READ_OUT or else u.

    u = inverse (v - key_gain k S)
    o = query_gain q S + scores u
    S = decay S + k^T (carry_gain u)
    """
    queries, keys, values, inverses, scores, gains = windows
    position = chunk * CHUNK
    key = load_tile(keys, position, TMA)
    DTYPE: tl.constexpr = key.dtype
    value = tl.trans(load_tile(values, position, TMA))
    inverse = load_triangle(inverses, position, TMA, SPLIT)

    recalled = product(state, tl.trans(key), None, DTYPE, SPLIT)
    if READ_OUT:
        query = load_tile(queries, position, TMA)
        result = product(state, tl.trans(query), None, DTYPE, SPLIT)
        result *= load_gain(gains, chunk, QUERY_GAIN, CHUNK)
    residual = value - recalled * load_gain(gains, chunk, KEY_GAIN, CHUNK)
    correction = product(residual, tl.trans(inverse), None, DTYPE, SPLIT)
    if READ_OUT:
        score = load_triangle(scores, position, TMA, SPLIT)
        result = product(correction, tl.trans(score), result, DTYPE, SPLIT)
    else:
        result = correction
    carried = correction * load_gain(gains, chunk, CARRY_GAIN, CHUNK)
    return product(carried, key, state * decay, DTYPE, SPLIT), result


@triton.jit
def backward_step(
    d_state: tl.tensor,
    windows: tl.tensor,
    chunk: tl.tensor,
    decay: tl.tensor,
    CHUNK: tl.constexpr,
    TMA: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The transpose of `forward_step`. Return the entering state's gradient, and dv.

    dv = inverse^T (scores^T do + carry_gain k dS)
    dS = decay dS + q^T (query_gain do) - k^T (key_gain dv)
    """
    queries, keys, d_outputs, inverses, scores, gains = windows
    position = chunk * CHUNK
    key = load_tile(keys, position, TMA)
    DTYPE: tl.constexpr = key.dtype
    query = load_tile(queries, position, TMA)
    d_output = tl.trans(load_tile(d_outputs, position, TMA))
    inverse = load_triangle(inverses, position, TMA, SPLIT)
    score = load_triangle(scores, position, TMA, SPLIT)

    d_correction = product(d_state, tl.trans(key), None, DTYPE, SPLIT)
    d_correction *= load_gain(gains, chunk, CARRY_GAIN, CHUNK)
    d_correction = product(d_output, score, d_correction, DTYPE, SPLIT)
    d_value = product(d_correction, inverse, None, DTYPE, SPLIT)
    d_read = d_output * load_gain(gains, chunk, QUERY_GAIN, CHUNK)
    d_state = product(d_read, query, d_state * decay, DTYPE, SPLIT)
    d_recalled = d_value * load_gain(gains, chunk, KEY_GAIN, CHUNK) * -1.0
    return product(d_recalled, key, d_state, DTYPE, SPLIT), d_value
