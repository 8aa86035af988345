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
    """To about 22 bits, in fp32. `lower` must be zero above its diagonal, which is not read."""
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ 1) == column, -lower, 0.0))
    block = 2
    while tl.condition(block < SIZE, disable_licm=True):
        joins = tl.where(((row & -block) ^ block) == (column & -block), -lower, 0.0)
        half = split_product(inverse, joins, None, tl.float16)
        inverse = split_product(half, inverse, inverse, tl.float16)
        block *= 2
    return inverse


@triton.jit
def fast_inverse(lower: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """To about 11 bits. `lower` must be zero above its diagonal, which is not read."""
    BLOCKS: tl.constexpr = SIZE // 16
    block = tl.arange(0, BLOCKS)
    on_diagonal = tl.where(block[:, None, None, None] == block[None, None, :, None], 1.0, 0.0)
    tiled = tl.reshape(-lower, (BLOCKS, 16, BLOCKS, 16))

    # Up to 16 rows, each diagonal block is doubled by one warp on its own.
    diagonal = tl.sum(tiled * on_diagonal, 2)
    distance = tl.arange(0, 16)[None, :, None] ^ tl.arange(0, 16)[None, None, :]
    small = tl.where(distance == 0, 1.0, tl.where(distance == 1, diagonal, 0.0))
    for level in tl.static_range(1, 4):
        joins = tl.where((distance >> level) == 1, diagonal, 0.0).to(tl.float16)
        half = tl.dot(small.to(tl.float16), joins).to(tl.float16)
        small = tl.dot(half, small.to(tl.float16), small)

    # Block substitution does the rest: each X = blocks + X step settles one more block diagonal.
    rest = tl.reshape(tiled * (1.0 - on_diagonal), (SIZE, SIZE))
    # Going by way of `tiled` keeps a product's register layout, which Triton would not infer.
    blocks = tl.reshape(tl.where(on_diagonal != 0, small[:, :, None, :], tiled), (SIZE, SIZE))
    blocks -= rest
    inverse = blocks
    if BLOCKS > 1:
        step = tl.dot(rest.to(tl.float16), blocks.to(tl.float16)).to(tl.float16)
        for _ in tl.static_range(BLOCKS - 1):
            inverse = tl.dot(inverse.to(tl.float16), step, blocks)
    return inverse
