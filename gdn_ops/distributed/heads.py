"""One rank's heads of a layer whose parameters keep their checkpoint's names and order.

The rows of qkv are every q, then every k, then every v, so an even cut of them does not give a rank
its own heads. Storing them in another order would make checkpoints and optimizer states depend on
the number of ranks. They are regrouped as they are used instead.

DTensors only store the parameters. Computing on them costs host time, and with torch 2.11 fails to
compile for some dynamic shapes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.distributed.collectives import exchange_rows, share, sum_ranks
from gdn_ops.nn import GatedDeltaNet, GatedRMSNorm


def channels_of(rank: int, ranks: int, widths: tuple[int, ...]) -> list[tuple[int, int]]:
    """The start and end of a rank's q, k and v among the channels, given all ranks' `widths`."""
    spans = []
    for part, width in enumerate(widths):
        start = sum(widths[:part]) + rank * width // ranks
        spans.append((start, start + width // ranks))
    return spans


def regroup(rows: Tensor, widths: tuple[int, ...], mesh: DeviceMesh) -> Tensor:
    """Trade this rank's even cut of the channels for those of its heads."""
    rank, ranks = mesh.get_local_rank(), mesh.size()
    cut = sum(widths) // ranks

    def route(source: int, target: int) -> list[tuple[int, int]]:
        """The spans of the source's cut that the target needs."""
        return [
            (min(max(start - source * cut, 0), cut), min(max(end - source * cut, 0), cut))
            for start, end in channels_of(target, ranks, widths)
        ]

    def size(spans: list[tuple[int, int]]) -> int:
        return sum([end - start for start, end in spans])

    outgoing = [route(rank, target) for target in range(ranks)]
    spans = [span for spans in outgoing for span in spans if span[0] < span[1]]
    # The backward of a split is one concatenation; each slice's would fill a whole tensor.
    in_order = sorted(spans)
    parts = rows.split([end - start for start, end in in_order])
    rows = torch.cat([parts[in_order.index(span)] for span in spans])
    received = [size(route(source, rank)) for source in range(ranks)]
    return exchange_rows(rows, [size(spans) for spans in outgoing], received, mesh)


def _local(parameter: Tensor) -> Tensor:
    return cast(DTensor, parameter).to_local()


class LocalProjection(nn.Linear):
    """Applies this rank's part of the weight."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, _local(self.weight))


class QkvProjection(nn.Linear):
    """Gives q, k and v of this rank's heads."""

    widths: tuple[int, int, int]

    def forward(self, x: Tensor) -> Tensor:
        mesh, rows = cast(DTensor, self.weight).device_mesh, _local(self.weight)
        if x.numel() // self.in_features >= self.in_features:
            return F.linear(x, regroup(rows, self.widths, mesh))
        # With so few tokens, as in decode, the result is smaller than the weight.
        columns = regroup(F.linear(rows, x.flatten(0, -2)), self.widths, mesh)
        return columns.T.contiguous().view(*x.shape[:-1], rows.shape[0])


class _Conv(NamedTuple):
    weight: Tensor


class _Norm:
    def __init__(self, norm: GatedRMSNorm, mesh: DeviceMesh) -> None:
        self.weight = share(_local(norm.weight), mesh)
        self.variance_epsilon, self.activation = norm.variance_epsilon, norm.activation
        self.backend: Backend = norm.backend

    __call__: Callable[..., Tensor] = GatedRMSNorm.forward


class LocalHeads:
    """Stands in for the layer during one call: a narrower one, made of plain tensors.

    Its input is the same on every rank. It sums its output and that input's gradient over the
    ranks, unless `partial` leaves both to the caller.
    """

    def __init__(self, layer: GatedDeltaNet, mesh: DeviceMesh, partial: bool = False) -> None:
        self.layer, self.mesh, self.partial = layer, mesh, partial
        ranks = mesh.size()
        self.num_key_heads = layer.num_key_heads // ranks
        self.num_value_heads = layer.num_value_heads // ranks
        self.conv_channels = layer.conv_channels // ranks
        self.A_log, self.dt_bias = _local(layer.A_log), _local(layer.dt_bias)
        self.norm = _Norm(layer.norm, mesh)
        filters = share(_local(layer.conv1d.weight), mesh)
        spans = channels_of(mesh.get_local_rank(), ranks, qkv_widths(layer))
        self.conv1d = _Conv(torch.cat([filters[start:end] for start, end in spans]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.layer._project(x if self.partial else share(x, self.mesh))

    def out_proj(self, y: Tensor) -> Tensor:
        terms = self.layer.out_proj(y)
        return terms if self.partial else sum_ranks(terms, self.mesh)

    _split_heads: Callable[..., Any] = GatedDeltaNet._split_heads
    _gate_and_project: Callable[..., Any] = GatedDeltaNet._gate_and_project
    _state_shape: Callable[..., Any] = GatedDeltaNet._state_shape


def qkv_widths(layer: GatedDeltaNet) -> tuple[int, int, int]:
    keys = layer.num_key_heads * layer.key_head_dim
    return keys, keys, layer.num_value_heads * layer.value_head_dim
