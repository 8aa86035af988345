"""The rounding of `rounding`, over a warp's elements in place of a whole matrix.

Integer instructions have half the rate, so a thread sums its values as floats for the hash. That
sum also shows a NaN, which gets no noise: a GPU's has all bits set, and would carry.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Uint32

from gdn_ops._device.cute.ptx import ELEMENT_TYPES, asm, pack, select, widen
from gdn_ops._pools.rounding import DROPPED_BITS, GOLDEN, MIXERS

_CHAINS = 4  # of additions, side by side


def _bits(x: Float32) -> Int32:
    return asm("mov.b32 $0, $1;", [Int32], x, pure=True)[0]


def _with_noise(values: Sequence[Float32], dropped: int) -> Iterator[Int32]:
    total = reduce(add, (reduce(add, values[i::_CHAINS]) for i in range(_CHAINS)))
    start = Uint32(asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], _bits(total))[0])
    for mixer in MIXERS:
        start = (start ^ (start >> 16)) * Uint32(mixer)
    start += Uint32(cute.arch.lane_idx()) * Uint32(len(values) * GOLDEN % 2**32)
    step, start = (select(total == total, Int32(x), 0) for x in (Uint32(GOLDEN), start))
    for place, x in enumerate(values):
        # Written as a product, it would become one long chain of integer additions.
        (noise,) = asm(f"mad.lo.u32 $0, $1, {place}, $2;", [Int32], step, start, pure=True)
        yield _bits(x) + Int32(Uint32(noise) >> (32 - dropped))


def dither(values: Sequence[Float32], dtype: torch.dtype) -> Iterator[Float32]:
    """What to store of a thread's values in a pool of `dtype`. Whole warps call this."""
    if dtype not in DROPPED_BITS:
        return iter(values)
    dropped = DROPPED_BITS[dtype]
    return (widen(bits & -(1 << dropped), torch.float32) for bits in _with_noise(values, dropped))


def dither_words(values: Sequence[Float32], dtype: torch.dtype) -> Iterator[Int32]:
    """As `dither`, in the 32-bit words of memory."""
    if dtype == torch.float32:
        return map(_bits, values)
    if dtype == torch.float16:
        rounded = dither(values, dtype)
        return (pack(pair, ELEMENT_TYPES[dtype])[0] for pair in zip(rounded, rounded, strict=True))
    noisy = _with_noise(values, DROPPED_BITS[dtype])
    upper_halves = "prmt.b32 $0, $1, $2, 0x7632;"
    pairs = zip(noisy, noisy, strict=True)
    return (asm(upper_halves, [Int32], *pair, pure=True)[0] for pair in pairs)
