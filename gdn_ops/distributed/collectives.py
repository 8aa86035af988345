"""Collectives over a 1-D mesh that autograd and `torch.compile` both follow.

They call torch's functional ops directly: the Python wrappers differ between torch versions.
"""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import torch.distributed._functional_collectives  # isort: skip (their autograd)

_ops = torch.ops._c10d_functional


def check_mesh(name: str, mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"{name} must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"{name} must have one dimension, as mesh['name'] has, got {mesh.ndim}")


def stack_ranks(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Every rank's x, as `[ranks, *x.shape]`."""
    name = mesh.get_group().group_name
    return _ops.wait_tensor(_ops.all_gather_into_tensor(x[None].contiguous(), mesh.size(), name))


def exchange_rows(x: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    """Send rank r the next `sent[r]` rows of x, and join the `received[r]` rows that it sends."""
    name = mesh.get_group().group_name
    return _ops.wait_tensor(_ops.all_to_all_single(x.contiguous(), received, sent, name))
