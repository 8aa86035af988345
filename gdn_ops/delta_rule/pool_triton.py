"""How the delta rule's kernels address a pool `[P, HV, K, V]` of any strides."""

import triton
import triton.language as tl

from gdn_ops._pools.layout import state_layout
from gdn_ops._runtime.launch import VECTOR_BYTES
from gdn_ops._runtime.pool_view import PoolView

STATE_GEOMETRY = ["state_offset", "slot_stride", "head_stride", "key_stride", "value_stride"]


@triton.jit
def state_pointers(
    pool: tl.tensor,
    geometry: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
) -> tl.tensor:
    """Pointers to `pool[slot, head, key, value]`. A STATE_UNIT of 1 means any strides."""
    offset, slot_stride, head_stride, key_stride, value_stride = geometry
    if STATE_UNIT == 1:
        entry = key.to(tl.int64) * key_stride + value.to(tl.int64) * value_stride
    else:
        entry = key + value * K if K_CONTIGUOUS else key * V + value
    return (
        pool + (slot.to(tl.int64) * slot_stride + head * head_stride + offset) * STATE_UNIT + entry
    )


def pool_arguments(pool: PoolView) -> tuple[list[int], dict[str, int]]:
    """The values of STATE_GEOMETRY, and the constants that go with them."""
    layout = state_layout(pool)
    unit = 1 if layout == "strided" else VECTOR_BYTES // pool.base.element_size()
    outer = [step // unit for step in (pool.offset, *pool.strides[:2])]
    return [*outer, *pool.strides[2:]], {"K_CONTIGUOUS": layout == "K", "STATE_UNIT": unit}
