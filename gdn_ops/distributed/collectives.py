"""Collectives over a 1-D mesh that autograd and `torch.compile` both follow.

They call torch's functional ops directly: the Python wrappers differ between torch versions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from gdn_ops._runtime.torch_private import functional_collectives

_ops = functional_collectives()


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


def share(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Hand each rank an x that all hold alike. The backward sums their gradients."""
    return _Share.apply(x, mesh.get_group().group_name)


def sum_ranks(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum of every rank's x, for all to go on with alike. The backward sends nothing."""
    return _Sum.apply(x, mesh.get_group().group_name)


def _all_reduce(x: Tensor, group: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), "sum", group))


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(gradients[0], ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        return _all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None
