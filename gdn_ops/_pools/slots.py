"""Reads and writes whole slots in plain PyTorch, skipping padding with no host sync."""

import torch
from torch import Tensor


def read_slots(pool: Tensor, slots: Tensor) -> Tensor:
    """`pool[slots]`, with zeros for a negative slot."""
    rows = pool.index_select(0, slots.clamp(min=0))
    return rows.where((slots >= 0).view(-1, *[1] * (pool.dim() - 1)), 0)


def write_slots(pool: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`pool[slots] = rows`, but for the negative slots.

    Indexing cannot skip a row. So padding repeats the first real row's write, or if there is none,
    gives slot 0 its own value.
    """
    if slots.shape[0] == 0:
        return
    is_real = slots >= 0
    chosen = torch.arange(slots.shape[0], device=slots.device).where(
        is_real, is_real.int().argmax()
    )
    pool[slots[chosen].clamp(min=0)] = rows[chosen].where(is_real.any(), pool[:1])
