"""A whole model's batch, cut along its tokens, and the two stages that need other ranks' tokens.

The mixers pass states on, as the layer does. Attention trades tokens for heads with two all-to-alls
as in DeepSpeed-Ulysses, which loads the ranks evenly although the pieces are consecutive.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from gdn_ops._runtime.backend import Backend
from gdn_ops.distributed.collectives import exchange_rows
from gdn_ops.distributed.context import convolve_piece, scan_piece
from gdn_ops.distributed.piece import Piece


def _shares(total: int, ranks: int) -> list[int]:
    """The sizes that `torch.tensor_split` gives."""
    return [(total + ranks - 1 - rank) // ranks for rank in range(ranks)]


class Cut(NamedTuple):
    """Every rank knows the whole batch's length, and so every piece's."""

    mesh: DeviceMesh
    tokens: int

    @property
    def ranks(self) -> int:
        return self.mesh.size()

    def own(self, x: Tensor, dim: int = 1) -> Tensor:
        return x.split(_shares(self.tokens, self.ranks), dim)[self.mesh.get_local_rank()]

    def mix(
        self,
        qkv: Tensor,
        conv: tuple[Tensor, Tensor | None],
        split: Callable[[Tensor], Any],
        gates: tuple[Tensor, Tensor],
        cu_seqlens: Tensor | None,
        backend: Backend,
        **options: Any,
    ) -> Tensor:
        """This piece of the rule's output. `cu_seqlens` counts the whole batch, row by row."""

        def run(rows: slice, boundaries: Tensor | None) -> Tensor:
            piece = Piece.of(qkv, boundaries, self.mesh)
            portable: Backend = "triton" if backend == "cute" else backend
            q, k, v = split(convolve_piece(piece, qkv[rows], *conv, "silu", portable))
            g, beta = (gate[rows] for gate in gates)
            return scan_piece(piece, q, k, v, g=g, beta=beta, backend=backend, **options)

        if cu_seqlens is None:
            return run(slice(None), None)
        outputs = [
            run(slice(row, row + 1), (cu_seqlens - row * self.tokens).clamp(0, self.tokens))
            for row in range(qkv.shape[0])
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def attend(
        self, attention: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """This piece of `attention(q, k, v)`, which gets all tokens of this rank's heads."""
        ranks, rank, (batch, own, heads, dim) = self.ranks, self.mesh.get_local_rank(), q.shape
        # A unit is a KV head with its query heads. KV heads are repeated until every rank has one.
        group, copies = heads // k.shape[2], ranks // math.gcd(ranks, k.shape[2])
        copies = copies if group % copies == 0 else group
        group, k, v = group // copies, *(x.repeat_interleave(copies, 2) for x in (k, v))
        units = torch.cat([q.unflatten(2, (-1, group)), k[:, :, :, None], v[:, :, :, None]], 3)
        lengths, counts = _shares(self.tokens, ranks), _shares(k.shape[2], ranks)

        def sizes(width: int) -> tuple[list[int], list[int]]:
            """For each rank: our tokens of its units, and its tokens of ours."""
            each = batch * width * dim
            return [own * n * each for n in counts], [t * counts[rank] * each for t in lengths]

        outgoing = torch.cat([x.flatten() for x in units.transpose(0, 1).split(counts, 2)])
        whole = exchange_rows(outgoing, *sizes(group + 2), self.mesh)
        whole = whole.view(self.tokens, batch, counts[rank], group + 2, dim).transpose(0, 1)
        y = attention(whole[:, :, :, :group].flatten(2, 3), whole[..., -2, :], whole[..., -1, :])
        received, sent = sizes(group)
        parts = exchange_rows(y.transpose(0, 1).flatten(), sent, received, self.mesh)
        return torch.cat([x.view(own, batch, -1, dim) for x in parts.split(received)], 2).transpose(
            0, 1
        )
