"""MMAs on operands that need more than 16 bits.

An operand is split into a high and a low 16-bit part, and the product of the two low parts is
dropped. bf16 parts keep 16 significant bits and all of fp32's range; fp16 parts keep 22 bits. Both
beat TF32's 11, and run on every architecture with the layouts of an ordinary 16-bit MMA.
"""

import triton
import triton.language as tl


@triton.jit
def masked_operand(keep: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`x` where `keep`, and elsewhere a zero that no compiler can foresee. Grids have two axes.

    ptxas 12.8 can set a constant register of a wgmma's A operand only for the second of two uses.
    """
    return tl.where(keep, x, tl.program_id(2).to(tl.float32))


@triton.jit
def high_part(x: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """`x` rounded to the precision of PART, as fp32."""
    if PART == tl.bfloat16:
        # Converting there and back would take the card's slow one-element conversion.
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        high = ((bits + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    else:
        high = x.to(PART).to(tl.float32)
    return high


@triton.jit
def split_operand(x: tl.tensor, PART: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    high = high_part(x, PART)
    return high.to(PART), (x.to(tl.float32) - high).to(PART)


@triton.jit
def split_mma(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """`acc + a @ b` in fp32, splitting each operand that is not of type PART already."""
    if a.dtype != PART:
        a_high, a_low = split_operand(a, PART)
    else:
        a_high = a
    if b.dtype != PART:
        b_high, b_low = split_operand(b, PART)
        acc = tl.dot(a_high, b_low, acc)
    else:
        b_high = b
    if a.dtype != PART:
        acc = tl.dot(a_low, b_high, acc)
    return tl.dot(a_high, b_high, acc)


@triton.jit
def three_part_mma(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` with both the 24 bits and the range of fp32, from three bf16 parts of each."""
    a_high, b_high = high_part(a, tl.bfloat16), high_part(b, tl.bfloat16)
    a_middle, a_low = split_operand(a - a_high, tl.bfloat16)
    b_middle, b_low = split_operand(b - b_high, tl.bfloat16)
    a_high, b_high = a_high.to(tl.bfloat16), b_high.to(tl.bfloat16)
    acc = tl.dot(a_middle, b_middle, tl.dot(a_low, b_high, tl.dot(a_high, b_low, acc)))
    return tl.dot(a_high, b_high, tl.dot(a_middle, b_high, tl.dot(a_high, b_middle, acc)))


@triton.jit
def mma(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr, SPLIT: tl.constexpr = False
) -> tl.tensor:
    """`acc + a @ b` in fp32, for a kernel whose inputs have DTYPE. `acc` may be None.

    Operands are rounded to DTYPE, or split into bf16 parts if SPLIT or if DTYPE is fp32.
    """
    if SPLIT or DTYPE == tl.float32:
        acc = split_mma(a, b, acc, tl.bfloat16)
    else:
        acc = tl.dot(a.to(DTYPE), b.to(DTYPE), acc)
    return acc
