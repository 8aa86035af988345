"""Slot copies in plain PyTorch: the definition of correct, and the CPU path."""

import torch
from torch import Tensor


def gather_slots_reference(pool: Tensor, slots: Tensor, fresh: Tensor | None) -> Tensor:
    size, *state_shape = pool.shape
    if size == 0:
        return pool.new_zeros(slots.shape[0], *state_shape)
    live = (slots >= 0) & (slots < size)
    if fresh is not None:
        live = live & ~fresh
    states = pool.index_select(0, torch.where(live, slots, 0))
    return torch.where(live.view(-1, *(1 for _ in state_shape)), states, 0).contiguous()


def scatter_slots_reference(states: Tensor, pool: Tensor, slots: Tensor) -> None:
    live = (slots >= 0) & (slots < pool.shape[0])
    pool[slots[live]] = states[live].to(pool.dtype)
