"""What a `GatedDeltaNet` becomes under `HeadParallel`, `ContextParallel` or both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from gdn_ops._runtime.checks import check_tensors
from gdn_ops.core.arguments import Heads
from gdn_ops.distributed.collectives import share, sum_ranks
from gdn_ops.distributed.context import check_plain, convolve_piece, scan_piece
from gdn_ops.distributed.heads import channels_of, qkv_widths, to_local
from gdn_ops.distributed.piece import Piece
from gdn_ops.nn import GatedDeltaNet, GatedRMSNorm
from gdn_ops.nn.arguments import check_sequences
from gdn_ops.nn.unfused import is_plain
from gdn_ops.norm import gated_rms_norm


class ParallelGatedDeltaNet(GatedDeltaNet):
    """With a `head_mesh`, the inherited methods give this rank's term of a sum over the ranks."""

    head_mesh: DeviceMesh | None = None
    context_mesh: DeviceMesh | None = None
    _has_collectives = True

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        if self.context_mesh is not None and self.batch_invariant:
            raise ValueError(
                "batch_invariant must be False under ContextParallel, where a sequence's bits "
                "depend on where the ranks cut it, got True"
            )
        if self.context_mesh is not None:
            _check_is_plain("conv1d", self.conv1d, nn.Conv1d.forward, "ContextParallel")
        check_plain(cu_seqlens=cu_seqlens)
        check_tensors(x=x)
        if self.head_mesh is None:
            check_plain(x=x)
            return self._local_forward(x, cu_seqlens)
        if not isinstance(x, DTensor):
            return self._sum_heads(self._local_forward(share(x, self.head_mesh), cu_seqlens))
        if x.device_mesh != self.head_mesh:
            raise ValueError(f"x must be on the mesh {self.head_mesh}, got {x.device_mesh}")
        tokens = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        y = DTensor.from_local(self._local_forward(tokens, cu_seqlens), self.head_mesh, [Partial()])
        return y.redistribute(placements=x.placements)

    def prefill(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if self.context_mesh is not None:
            raise ValueError("prefill takes whole sequences, but this layer is ContextParallel")
        check_plain(x=x)
        return self._sum_heads(super().prefill(x, *arguments, **options))

    def decode(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        check_plain(x=x)
        return self._sum_heads(super().decode(x, *arguments, **options))

    def verify(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        check_plain(x=x)
        return self._sum_heads(super().verify(x, *arguments, **options))

    def _local_forward(self, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        if self.context_mesh is None:
            return super().forward(x, cu_seqlens)
        check_sequences(x, cu_seqlens, self.hidden_size, self.A_log)
        qkv, z, a, b = self._project(x)
        conv = (self._head_parameters()[0], self._conv_bias())
        piece = Piece.of(qkv, cu_seqlens, self.context_mesh)
        qkv = convolve_piece(piece, qkv, *conv, "silu", self._portable_backend)
        o = scan_piece(piece, **self._rule_arguments(qkv, a, b), backend=self._rule_backend(x))
        return self._gate_and_project(o, z)

    def _sum_heads(self, y: Tensor) -> Tensor:
        return y if self.head_mesh is None else sum_ranks(y, self.head_mesh)

    def _heads(self) -> Heads:
        H, HV, K, V = super()._heads()
        ranks = 1 if self.head_mesh is None else self.head_mesh.size()
        return Heads(H // ranks, HV // ranks, K, V)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Every method that computes starts here, before it writes a pool."""
        if self.head_mesh is not None:
            _check_is_plain("conv1d", self.conv1d, nn.Conv1d.forward, "HeadParallel")
            _check_is_plain("norm", self.norm, GatedRMSNorm.forward, "HeadParallel")
        return super()._project(x)

    def _head_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        if (mesh := self.head_mesh) is None:
            return super()._head_parameters()
        weight = self._own_channels(self.conv1d.weight, mesh).squeeze(1)
        return weight, to_local(self.A_log), to_local(self.dt_bias)

    def _conv_bias(self) -> Tensor | None:
        bias, mesh = self.conv1d.bias, self.head_mesh
        return bias if bias is None or mesh is None else self._own_channels(bias, mesh)

    def _own_channels(self, parameter: Tensor, mesh: DeviceMesh) -> Tensor:
        whole = share(to_local(parameter), mesh)
        spans = channels_of(mesh.get_local_rank(), mesh.size(), qkv_widths(self))
        return torch.cat([whole[start:end] for start, end in spans])

    def _norm_weight(self) -> Tensor:
        weight = self.norm.weight
        return weight if self.head_mesh is None else share(to_local(weight), self.head_mesh)

    def _gate_and_project(self, o: Tensor, z: Tensor) -> Tensor:
        if self.head_mesh is None:
            return super()._gate_and_project(o, z)
        norm, gate, weight = self.norm, z.unflatten(-1, o.shape[-2:]), self._norm_weight()
        eps, activation = norm.variance_epsilon, norm.activation
        y = gated_rms_norm(o, gate, weight, eps=eps, activation=activation, backend=norm.backend)
        return self.out_proj(y.flatten(-2).to(z.dtype))


def _check_is_plain(name: str, module: nn.Module, forward: Callable[..., Any], plan: str) -> None:
    if not is_plain(module, forward):
        raise ValueError(
            f"{name} must have no hook, wrapper or forward of its own under {plan}, which reads "
            f"its weight and cannot call it, got such a {type(module).__name__}"
        )
