"""The decays between a chunk's tokens, as products of two factors that are both at most 1.

A channel's decay from token j to token i lies inside the sum over channels, so it must be split
between the operands of an MMA. Halve the chunk, and each half again, down to single tokens. At one
*level*, j is in an earlier half and i in the later half beside it. Their decay is that from j to
the boundary times that from the boundary to i. So at each level a token has one *span* of gates,
between itself and its boundary, and one masked MMA serves all the level's pairs.

The spans' sums are an MMA too, of the gates with a matrix of zeros and ones. Their terms have one
sign, so nothing overflows or cancels, whatever the gates. The same matrix, transposed, gives a
gate the gradients of just the pairs that span it.

The *near* levels, up to halves of 8, stay within a block of 16 tokens. Their tiles have an axis
for the block, which gives each warp its own: they need no shared memory and no barrier.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._device.triton.mma import high_part, mma

NEAR_LEVELS = tl.constexpr(4)
NEAR = tl.constexpr(16)  # tokens
# Operands are scaled up to this power of two, which leaves 24 below it for their decays in fp16.
TOP_EXPONENT = tl.constexpr(10)


def levels_of(chunk: int) -> int:
    return chunk.bit_length() - 1


@triton.jit
def is_later(token: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return (token & HALF) != 0


@triton.jit
def meet(token: tl.tensor, other: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Whether two tokens are in halves beside each other."""
    return ((token & -HALF) ^ HALF) == (other & -HALF)


@triton.jit
def is_spanned(token: tl.tensor, gate: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return ((token & -HALF) == (gate & -HALF)) & ((gate <= token) == is_later(token, HALF))


@triton.jit
def ones_where(mask: tl.tensor, like: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Zeros and ones in the register layout of `like`, whatever its values.

    From indices alone, Triton would build them in a layout of its own and pass them through shared
    memory. It does not see that this bit is constant; LLVM does.
    """
    one = (like.to(tl.float32).to(tl.int32, bitcast=True) | 1) & 1
    return tl.where(mask, one.to(tl.float32), 0.0).to(DTYPE)


@triton.jit
def product(
    matrix: tl.tensor, tile: tl.tensor, acc: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """`acc + matrix @ tile`. If TRANSPOSED, so are the tile and `acc`, which have blocks."""
    if TRANSPOSED:
        acc = mma(tile, tl.permute(matrix, (0, 2, 1)), acc, matrix.dtype)
    else:
        acc = mma(matrix, tile, acc, matrix.dtype)
    return acc


@triton.jit
def by_block(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0] // NEAR, NEAR, tile.shape[1]))


@triton.jit
def split_gates(g: tl.tensor, PART: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In base 2, as three 16-bit parts of falling size."""
    g *= LOG2_E
    high = high_part(g, PART)
    middle = high_part(g - high, PART)
    return high.to(PART), middle.to(PART), (g - high - middle).to(PART)


@triton.jit
def span_decays(
    spanned: tl.tensor, gates: tl.tensor, PARTS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """For each token and channel, the decay over its span, from so many parts of the gates."""
    sums = product(spanned, gates[0], None, TRANSPOSED)
    for part in tl.static_range(1, PARTS):
        sums = product(spanned, gates[part], sums, TRANSPOSED)
    return tl.exp2(sums)


@triton.jit
def fp16_scale(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that brings `largest` to about 2^TOP_EXPONENT, and its inverse."""
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) - 127 - TOP_EXPONENT
    exponent = tl.minimum(tl.maximum(exponent, -100), 100)
    scale, inverse = (127 - exponent) << 23, (127 + exponent) << 23
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)
