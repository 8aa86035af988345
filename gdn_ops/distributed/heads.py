"""One rank's heads of a layer whose parameters keep their checkpoint's names and order.

The rows of qkv are every q, then every k, then every v, so an even cut of them does not give a rank
its own heads. Storing them in another order would make checkpoints and optimizer states depend on
the number of ranks. They are regrouped as they are used instead.

DTensors only store the parameters. Computing on them costs host time, and with torch 2.11 fails to
compile for some dynamic shapes.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gdn_ops.distributed.collectives import exchange_rows
from gdn_ops.nn import GatedDeltaNet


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


def to_local(parameter: Tensor) -> Tensor:
    return cast(DTensor, parameter).to_local()


class LocalProjection(nn.Linear):
    """Applies this rank's part of the weight."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, to_local(self.weight))


class QkvProjection(nn.Linear):
    """Gives q, k and v of this rank's heads."""

    widths: tuple[int, int, int]

    def forward(self, x: Tensor) -> Tensor:
        mesh, rows = cast(DTensor, self.weight).device_mesh, to_local(self.weight)
        if x.numel() // self.in_features >= self.in_features:
            return F.linear(x, regroup(rows, self.widths, mesh))
        # With so few tokens, as in decode, the result is smaller than the weight.
        columns = regroup(F.linear(rows, x.flatten(0, -2)), self.widths, mesh)
        return columns.T.contiguous().view(*x.shape[:-1], rows.shape[0])


def qkv_widths(layer: GatedDeltaNet) -> tuple[int, int, int]:
    keys = layer.num_key_heads * layer.key_head_dim
    return keys, keys, layer.num_value_heads * layer.value_head_dim
