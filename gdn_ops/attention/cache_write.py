"""Gather and scatter by slot. Indexing cannot skip a slot without a host sync or a pool copy.

A pool is `[P, heads, rows, columns]` or `[P, rows, columns]`. The arguments come checked.
"""

from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.launch import on_device_of
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.attention.cache_write_reference import gather_slots_reference, scatter_slots_reference
from gdn_ops.attention.cache_write_triton import launch_copy_slots


@triton_op("gdn::_gather_slots", mutates_args=())
def gather_slots(
    pool: Tensor, slots: Tensor, fresh: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """`pool[slots]`, with zeros where a slot is out of range or marked fresh."""
    if choose_backend(backend, pool.device) == "reference":
        return gather_slots_reference(pool, slots, fresh)
    states = pool.new_empty(slots.shape[0], *pool.shape[1:])
    with on_device_of(pool):
        launch_copy_slots(states, PoolView.of(pool), slots, fresh, into_pool=False)
    return states


@triton_op("gdn::_scatter_slots", mutates_args=("pool",))
def scatter_slots(states: Tensor, pool: Tensor, slots: Tensor, backend: str = "auto") -> None:
    """`pool[slots] = states`, skipping the slots that are out of range."""
    view = PoolView.of(pool)
    if choose_backend(backend, pool.device) == "reference":
        _scatter_opaquely(states, view.base, view.offset, view.shape, view.strides, slots)
        return
    with on_device_of(pool):
        launch_copy_slots(states.contiguous(), view, slots, None, into_pool=True)


@custom_op("gdn::_scatter_slots_reference", mutates_args=("base",))
def _scatter_opaquely(
    states: Tensor, base: Tensor, offset: int, shape: list[int], strides: list[int], slots: Tensor
) -> None:
    pool = PoolView(base, offset, tuple(shape), tuple(strides)).tensor()
    scatter_slots_reference(states, pool, slots)
