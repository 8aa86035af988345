"""The inverse of I + L, for a strictly lower triangular L of 16, 32 or 64 rows.

Diagonal blocks of 16 rows are inverted by doubling: if X inverts the blocks of one size and C holds
the entries of L that join them in pairs, X - X C X inverts the blocks of twice the size. Block
substitution does the rest. Every intermediate is a piece of the true inverse, so nothing grows as
it does in repeated squaring or Newton-Schulz iteration.

Operands are one or two fp16 parts of 11 bits: the entries of a stable recurrence are at most about
2. Three parts are bf16, whose range also holds those of a recurrence that grows.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.mma import mma, split_mma, three_part_mma


@triton.jit
def _mma_in_parts(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    if PARTS == 3:
        acc = three_part_mma(a, b, acc)
    elif PARTS == 2:
        acc = split_mma(a, b, acc, tl.float16)
    else:
        acc = mma(a, b, acc, tl.float16)
    return acc


@triton.jit
def unit_lower_inverse(lower: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """To about 11, 22 or 24 bits. `lower` is zero above its diagonal, which is not read."""
    BLOCKS: tl.constexpr = SIZE // 16
    block = tl.arange(0, BLOCKS)
    on_diagonal = tl.where(block[:, None, None, None] == block[None, None, :, None], 1.0, 0.0)
    tiled = tl.reshape(lower * -1.0, (BLOCKS, 16, BLOCKS, 16))

    diagonal = tl.sum(tiled * on_diagonal, 2)  # each warp has a block to itself
    distance = tl.arange(0, 16)[None, :, None] ^ tl.arange(0, 16)[None, None, :]
    small = tl.where(distance == 0, 1.0, tl.where(distance == 1, diagonal, 0.0))
    for level in tl.static_range(1, 4):
        joins = tl.where((distance >> level) == 1, diagonal, 0.0)
        small = _mma_in_parts(_mma_in_parts(small, joins, None, PARTS), small, small, PARTS)

    rest = tl.reshape(tiled * (1.0 - on_diagonal), (SIZE, SIZE))
    # The added zeros give the sum an accumulator's register layout, which Triton would not infer.
    blocks = tl.reshape(small[:, :, None, :] * on_diagonal + tiled * 0.0, (SIZE, SIZE))
    inverse = blocks
    if BLOCKS > 1:
        step = _mma_in_parts(rest, blocks, None, PARTS)
        for _ in tl.static_range(BLOCKS - 1):  # each pass settles one more block diagonal
            inverse = _mma_in_parts(inverse, step, blocks, PARTS)
    return inverse
