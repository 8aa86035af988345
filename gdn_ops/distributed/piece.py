"""Where one rank's tokens lie among the sequences. All of it stays on the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from gdn_ops._pools.indices import check_cu_seqlens_values
from gdn_ops._runtime import debug
from gdn_ops.distributed.collectives import stack_ranks


class Piece(NamedTuple):
    """Positions count from the first token of rank 0.

    A piece can inherit only one sequence from the pieces before it, or one a row if dense.
    """

    mesh: DeviceMesh
    starts: Tensor  # [ranks]: the position of each rank's first token
    ends: Tensor  # [ranks]
    origin: Tensor  # [1]: where the inherited sequence began; this piece's start if there is none
    # These are None for a dense batch.
    cu_seqlens: Tensor | None = None  # of every sequence, within this piece
    inherited: Tensor | None = None  # [N], bool: true for that sequence
    inherited_cu_seqlens: Tensor | None = None  # [2]: of that sequence alone; it is empty if none
    last: Tensor | None = None  # [1]: the sequence of this piece's last token, or any if none

    @classmethod
    def of(cls, x: Tensor, cu_seqlens: Tensor | None, mesh: DeviceMesh) -> "Piece":
        """`x` is any `[B, T, ...]` input. A collective: the ranks' T may differ."""
        tokens, rank = x.shape[1], mesh.get_local_rank()
        lengths = stack_ranks(x.new_full((), tokens, dtype=torch.int64), mesh)
        ends = lengths.cumsum(0)
        starts = ends - lengths
        start = starts[rank : rank + 1]
        if cu_seqlens is None:
            return cls(mesh, starts, ends, torch.zeros_like(start))
        if debug.is_checking(cu_seqlens):
            check_cu_seqlens_values(cu_seqlens, ends.tolist()[-1])
        # One more sequence, an empty one, gives `last` something to name when there are none.
        shifted = torch.cat([cu_seqlens, cu_seqlens[-1:]]).clamp(min=0) - start
        local = shifted.clamp(0, tokens).to(cu_seqlens.dtype)
        inherited = (shifted[:-1] < 0) & (shifted[1:] > 0)
        before = torch.where(inherited, shifted[:-1], 0).sum(0, keepdim=True)
        inside = torch.where(inherited, local[1:], 0).sum(0, keepdim=True)
        alone = torch.cat([torch.zeros_like(inside), inside]).to(cu_seqlens.dtype)
        last = (shifted[1:-1] < tokens).sum(0, keepdim=True)
        return cls(mesh, starts, ends, start + before, local, inherited, alone, last)

    @property
    def start(self) -> Tensor:
        return self.starts[self.mesh.get_local_rank()]
