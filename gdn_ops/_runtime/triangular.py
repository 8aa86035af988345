"""The inverse of I + L, for a strictly lower triangular L of 16, 32 or 64 rows.

Block doubling: if X inverts the diagonal blocks of one size and C holds the entries of L that join
them in pairs, X - X C X inverts the blocks of twice the size. Every intermediate is a piece of the
true inverse, so nothing grows as it does in repeated squaring or Newton-Schulz iteration.
Operands are fp16, for its 11 bits: the entries of a stable recurrence are at most about 2.
"""

import triton
import triton.language as tl

from gdn_ops._runtime.products import split_product


@triton.jit
def precise_inverse(lower: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """To about 22 bits, in fp32. Entries on and above the diagonal of `lower` must be zero."""
    distance = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    block = 2
    while block < SIZE:
        joins = tl.where((distance >= block) & (distance < 2 * block), -lower, 0.0)
        half = split_product(inverse, joins, None, tl.float16)
        inverse += split_product(half, inverse, None, tl.float16)
        block *= 2
    return inverse


@triton.jit
def _double_blocks(
    inverse: tl.tensor, negated: tl.tensor, distance: tl.tensor, LEVEL: tl.constexpr
) -> tl.tensor:
    joins = tl.where((distance >> LEVEL) == 1, negated, 0.0)
    half = tl.dot(inverse, joins, out_dtype=tl.float16)
    return tl.dot(half, inverse, inverse, out_dtype=tl.float16)


@triton.jit
def fast_inverse(lower: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """To about 11 bits, in fp16. Entries on and above the diagonal of `lower` must be zero."""
    BLOCKS: tl.constexpr = SIZE // 16
    negated = (-lower).to(tl.float16)

    # Up to 16 rows, each diagonal block is one warp's own small product.
    block = tl.arange(0, BLOCKS)
    on_diagonal = block[:, None, None, None] == block[None, None, :, None]
    tiled = tl.reshape(negated, (BLOCKS, 16, BLOCKS, 16))
    diagonal = tl.sum(tl.where(on_diagonal, tiled, 0.0), 2, dtype=tl.float16)
    near = tl.arange(0, 16)[None, :, None] ^ tl.arange(0, 16)[None, None, :]
    small = tl.where(near == 0, 1.0, tl.where(near == 1, diagonal, 0.0))
    for level in tl.static_range(1, 4):
        small = _double_blocks(small, diagonal, near, level)

    inverse = tl.reshape(tl.where(on_diagonal, small[:, :, None, :], 0.0), (SIZE, SIZE))
    distance = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    for level in tl.static_range(4, 6):
        if (1 << level) < SIZE:
            inverse = _double_blocks(inverse, negated, distance, level)
    return inverse
