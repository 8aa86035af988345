"""`gdn::_scatter_slots`, which writes new keys and values into a cache.

Indexing cannot skip a slot without a host sync or a copy of the cache. Saved programs call this op,
so its name and schema must stay.
"""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.cache_write_triton import launch_scatter


class Scatter(NamedTuple):
    """They come checked."""

    states: Tensor  # [N, rows, columns]
    pool: Tensor  # [P, rows, columns]
    slots: Tensor  # [N]
    backend: Backend = "auto"


@define_op("_scatter_slots", fake=lambda call: None, mutates=("pool",))
def scatter_op(call: Scatter, backend: str, launch: Launch) -> None:
    """`pool[slots] = states`, skipping the slots that are out of range."""
    states, pool, slots, _ = call
    if backend == "reference":
        live = (slots >= 0) & (slots < pool.shape[0])
        pool[slots[live]] = states[live].to(pool.dtype)
    elif states.numel() > 0:
        launch_scatter(states.contiguous(), PoolView.of(pool), slots.contiguous(), launch)
