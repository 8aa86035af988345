"""The rounding of `rounding`, over a warp's elements in place of a whole matrix."""

from collections.abc import Iterator, Sequence

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Uint32

from gdn_ops._device.cute.ptx import asm, widen
from gdn_ops._pools.rounding import DROPPED_BITS, GOLDEN, MIXERS, QUIET_NAN


def _bits(x: Float32) -> Int32:
    return asm("mov.b32 $0, $1;", [Int32], x, pure=True)[0]


def dither(values: Sequence[Float32], dtype: torch.dtype) -> Iterator[Float32]:
    """What to store of a thread's values in a pool of `dtype`. Whole warps call this."""
    if dtype not in DROPPED_BITS:
        yield from values
        return
    total, dropped = sum(map(_bits, values), Int32(0)), DROPPED_BITS[dtype]
    start = Uint32(asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], total)[0])
    for mixer in MIXERS:
        start = (start ^ (start >> 16)) * Uint32(mixer)
    start += Uint32(cute.arch.lane_idx()) * Uint32(len(values) * GOLDEN % 2**32)
    for place, x in enumerate(values):
        noise = Int32((start + Uint32(place * GOLDEN % 2**32)) >> (32 - dropped))
        bits = Int32(cutlass.min(_bits(x), Int32(QUIET_NAN))) + noise
        yield widen(bits & -(1 << dropped), torch.float32)
