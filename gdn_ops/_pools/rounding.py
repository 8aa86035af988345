"""How a state is rounded into a 16-bit pool: up or down, with the odds that leave no bias.

Rounding to nearest would undo any decay of less than half a unit in the last place. The noise is a
golden-ratio sequence over the elements, whose start is a hash of their bits. So it needs no seed or
counter, and gives the same result in any slot and batch. The sequence is so even that some element
moves, and with it the next step's noise, unless less than one of them is due to.
"""

import torch
from torch import Tensor

GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio
MIXERS = (0x85EBCA6B, 0xC2B2AE35)  # from MurmurHash3's finalizer
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_WORD = 2**32 - 1


def dither(state: Tensor, dtype: torch.dtype) -> Tensor:
    """What to store of fp32 matrices `[..., K, V]` in a pool of `dtype`."""
    if dtype not in DROPPED_BITS:
        return state
    bits, dropped = state.view(torch.int32), DROPPED_BITS[dtype]
    start = bits.sum((-2, -1), keepdim=True) & _WORD
    for mixer in MIXERS:
        start = (start ^ (start >> 16)) * mixer & _WORD
    places = torch.arange(bits.shape[-2:].numel(), device=bits.device).view(bits.shape[-2:])
    noise = ((start + GOLDEN * places) & _WORD) >> (32 - dropped)
    rounded = ((bits + noise.int()) & -(1 << dropped)).view(torch.float32)
    return torch.where(state.isnan(), state, rounded)
