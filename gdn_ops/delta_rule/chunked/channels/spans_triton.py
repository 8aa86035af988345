"""The decays between a chunk's tokens, as products of two factors that are both at most 1.

A channel's decay from token j to token i lies inside the sum over channels, so it must be split
between the operands of an MMA. Halve the chunk, and each half again, down to single tokens. At one
*level*, j is in an earlier half and i in the later half beside it. Their decay is that from j to
the boundary times that from the boundary to i. So at each level a token has one *span* of gates,
between itself and its boundary, and one masked MMA serves all the level's pairs.

The spans' sums are an MMA too, of the gates with a matrix of zeros and ones. Their terms have one
sign, so nothing overflows or cancels, whatever the gates. The same matrix, transposed, gives a
gate the gradients of just the pairs that span it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._device.triton.mma import high_part

# The matrices in a table of spans: the gates ...
FROM_START = tl.constexpr(0)  # up to and including each token's
TO_END = tl.constexpr(1)  # after it
FIRST_LEVEL = tl.constexpr(2)  # between it and its boundary, for halves of 1, 2, 4, ... tokens

# Operands are scaled up to this power of two, which leaves 24 below it for their decays in fp16.
TOP_EXPONENT = tl.constexpr(10)


@triton.jit
def spans_kernel(spans: tl.tensor, CHUNK: tl.constexpr) -> None:
    index = tl.program_id(0)
    token, gate = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    half = tl.where(index < FIRST_LEVEL, CHUNK, 1 << tl.maximum(index - FIRST_LEVEL, 0))
    looks_back = (index == FROM_START) | ((token & half) != 0)
    spanned = ((token ^ gate) < half) & ((gate <= token) == looks_back)
    tl.store(spans + (index * CHUNK + token) * CHUNK + gate, tl.where(spanned, 1.0, 0.0))


def levels_of(chunk: int) -> int:
    return chunk.bit_length() - 1


def make_spans(like: Tensor, chunk: int, dtype: torch.dtype) -> Tensor:
    """Loading these matrices takes far fewer instructions than building them in each program."""
    count = FIRST_LEVEL.value + levels_of(chunk)
    spans = like.new_empty((count, chunk, chunk), dtype=dtype)
    wrap_triton(spans_kernel)[(count,)](spans, CHUNK=chunk)
    return spans


@triton.jit
def load_spans(spans: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.load(spans + index * (CHUNK * CHUNK) + (token[:, None] * CHUNK + token[None, :]))


@triton.jit
def split_gates(g: tl.tensor, PART: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In base 2, as three 16-bit parts of falling size."""
    g *= LOG2_E
    high = high_part(g, PART)
    middle = high_part(g - high, PART)
    return high.to(PART), middle.to(PART), (g - high - middle).to(PART)


@triton.jit
def span_decays(spanned: tl.tensor, gates: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """For each token and channel, the decay over its span, from so many parts of the gates."""
    sums = tl.dot(spanned, gates[0])
    for part in tl.static_range(1, PARTS):
        sums = tl.dot(spanned, gates[part], sums)
    return tl.exp2(sums)


@triton.jit
def level_pairs(level: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which tokens are in a later half, as a column, and which pairs meet at this level."""
    token, half = tl.arange(0, CHUNK), 1 << level
    halves = token & -half
    return (token[:, None] & half) != 0, (halves ^ half)[:, None] == halves[None, :]


@triton.jit
def fp16_scale(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that brings `largest` to about 2^TOP_EXPONENT, and its inverse."""
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) - 127 - TOP_EXPONENT
    exponent = tl.minimum(tl.maximum(exponent, -100), 100)
    scale, inverse = (127 - exponent) << 23, (127 + exponent) << 23
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)
