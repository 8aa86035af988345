"""A layer's sizes as its pools give them, and where things lie in a ring.

A ring is `[P, size, width]` in fp32, with one entry for each token that a slot's recurrent state
does not hold yet. Applying an entry is `S = exp(gate) * S + outer(key, correction)`. It holds:

    corrections [HV, V] | keys [H, K] | gates [HV] | pending [HV] | drafted [HV] | inputs [C]

The cursors count in entry 0 only: the first `pending` entries belong to the sequence, and the next
`drafted` ones await acceptance. Each value head has its own pair, so that a program can move them
without waiting for any other. The inputs are a draft's raw conv inputs, in the conv pool's dtype.
"""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._runtime.launch import cdiv

MAX_DRAFTS = 8
MAX_RING_SIZE = 16
LINE = 32  # fp32 values in a cache line


class Sizes(NamedTuple):
    H: int
    HV: int
    K: int
    V: int
    input_bytes: int  # of one element of the conv pool

    @classmethod
    def of(cls, conv_pool: Tensor, pool: Tensor) -> "Sizes":
        HV, K, V = (int(size) for size in pool.shape[1:])
        return cls((int(conv_pool.shape[1]) - HV * V) // (2 * K), HV, K, V, conv_pool.itemsize)

    @property
    def channels(self) -> int:
        return 2 * self.H * self.K + self.HV * self.V

    @property
    def keys_at(self) -> int:
        return self.HV * self.V

    @property
    def gates_at(self) -> int:
        return self.keys_at + self.H * self.K

    @property
    def pending_at(self) -> int:
        return self.gates_at + self.HV

    @property
    def drafted_at(self) -> int:
        return self.pending_at + self.HV

    @property
    def inputs_at(self) -> int:
        return cdiv(self.drafted_at + self.HV, LINE) * LINE

    @property
    def entry_width(self) -> int:
        return self.inputs_at + cdiv(self.channels * self.input_bytes, 4 * LINE) * LINE
