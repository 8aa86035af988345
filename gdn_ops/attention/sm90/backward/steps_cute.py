"""The MMAs and the arithmetic between them, which all kinds of consumer share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.gates import LOG2_E
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, pack, select, volatile_exp2
from gdn_ops._device.cute.tiles import TILE_BYTES, elements, make_accumulator, wgmma
from gdn_ops.attention.sm90.backward.variant import Call, Variant
from gdn_ops.attention.sm90.softmax_cute import half_of

# Of which of a thread's two rows, and of a column counted from the thread's first.
IsVisible = Callable[[int, int], Boolean]


def new_sum(variant: Variant) -> cute.Tensor:
    total = make_accumulator(variant.dim)
    total.fill(0.0)
    return total


def issue_dots(
    variant: Variant, held: Int32, streamed: Int32, words: Sequence[Int32] = ()
) -> cute.Tensor:
    """`held @ streamed.T`. `words` are the first tiles of `held`, if it has some in registers."""
    dots, dtype, done = make_accumulator(), ELEMENT_TYPES[variant.dtype], len(words) // 4
    warpgroup.fence()
    if words:
        wgmma(dots, words, streamed, dtype, columns=variant.dim)
    rest: dict[str, Any] = {
        "first_k_step": done,
        "k_steps": variant.dim // 16 - done,
        "accumulate": bool(words),
    }
    wgmma(dots, held + done // 4 * TILE_BYTES, streamed, dtype, columns=variant.dim, **rest)
    warpgroup.commit_group()
    return dots


def issue_sum(variant: Variant, total: cute.Tensor, weights: list[Int32], streamed: Int32) -> None:
    """`total += weights @ streamed`."""
    dtype = ELEMENT_TYPES[variant.dtype]
    warpgroup.fence()
    wgmma(total, weights, streamed, dtype, columns=variant.dim, transposed=False, accumulate=True)
    warpgroup.commit_group()


def rounded(variant: Variant, values: list[Float32]) -> list[Int32]:
    return pack(values, ELEMENT_TYPES[variant.dtype])


def probabilities(
    call: Call, scores: cute.Tensor, log2_sums: list[Float32], is_visible: IsVisible | None
) -> list[Float32]:
    scale = call.scale * LOG2_E
    exponents = [x * scale - y for x, y in zip(elements(scores), log2_sums, strict=True)]
    if is_visible is not None:
        exponents = [
            select(is_visible(half_of(i), 8 * (i // 4) + i % 2), x, -math.inf)
            for i, x in enumerate(exponents)
        ]
    return list(map(volatile_exp2, exponents))


def score_gradients(
    probs: list[Float32], d_probs: cute.Tensor, deltas: list[Float32]
) -> list[Float32]:
    """Before the scale, which is applied to the sums."""
    return [p * (x - y) for p, x, y in zip(probs, elements(d_probs), deltas, strict=True)]
