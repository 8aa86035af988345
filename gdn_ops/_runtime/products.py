"""Tensor-core products of operands that need more than 16 bits.

An operand is split into a high and a low 16-bit part, and the product of the two low parts is
dropped. bf16 parts keep 16 significant bits and all of fp32's range; fp16 parts keep 22 bits. Both
beat TF32's 11, and run on every architecture with the layouts of an ordinary 16-bit product.
"""

import triton
import triton.language as tl


@triton.jit
def low_part(x: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """What rounding `x` to PART loses."""
    return (x.to(tl.float32) - x.to(PART).to(tl.float32)).to(PART)


@triton.jit
def split_product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in fp32, splitting each operand that is not of type PART already."""
    if a.dtype != PART:
        total = tl.dot(low_part(a, PART), b.to(PART), total)
    if b.dtype != PART:
        total = tl.dot(a.to(PART), low_part(b, PART), total)
    return tl.dot(a.to(PART), b.to(PART), total)


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr, SPLIT: tl.constexpr = False
) -> tl.tensor:
    """`total + a @ b` in fp32, for a kernel whose inputs have DTYPE. `total` may be None.

    Operands are rounded to DTYPE, or split into bf16 parts if SPLIT or if DTYPE is fp32.
    """
    if SPLIT or DTYPE == tl.float32:
        total = split_product(a, b, total, tl.bfloat16)
    else:
        total = tl.dot(a.to(DTYPE), b.to(DTYPE), total)
    return total
