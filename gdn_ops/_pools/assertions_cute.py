"""The assertions of `assertions_triton`, for CuTe DSL kernels. They need no barrier."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gdn_ops._device.cute.ptx import device_assert
from gdn_ops._device.triton.sequences import CU_SEQLENS_WRONG
from gdn_ops._pools.assertions_triton import SLOT_OUTSIDE, SLOT_REPEATED


@cute.jit
def assert_cu_seqlens(load: Constexpr, sequences: Int32, length: Int64, n: Int32) -> None:
    """Of sequence n. `load` gives an entry as it is."""
    if n < sequences:
        start, end = load(n), load(n + 1)
        device_assert((start >= 0) & (start <= end) & (end <= length), CU_SEQLENS_WRONG.value)


@cute.jit
def assert_slots(
    updated_slot: Constexpr, sequences: Int32, slots: Int64, threads: Constexpr
) -> None:
    """Block n checks sequence n. `updated_slot` gives a sequence's, or a negative number."""
    n = Int32(cute.arch.block_idx()[0])
    if n < sequences:
        slot = updated_slot(n)
        device_assert(slot < slots, SLOT_OUTSIDE.value)
        for other in cutlass.range(Int32(cute.arch.thread_idx()[0]), n, threads, unroll=1):
            device_assert((slot < 0) | (updated_slot(other) != slot), SLOT_REPEATED.value)
