"""What a `GatedDeltaNet` becomes under `HeadParallel`, `ContextParallel` or both."""

import functools
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.distributed.context import check_plain, convolve_piece, scan_piece
from gdn_ops.distributed.heads import LocalHeads
from gdn_ops.distributed.piece import Piece
from gdn_ops.nn import GatedDeltaNet
from gdn_ops.nn.arguments import check_sequences


def _on_local_heads(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def run(self: "ParallelGatedDeltaNet", *arguments: Any, **options: Any) -> Any:
        if method is GatedDeltaNet.prefill and self.context_mesh is not None:
            raise ValueError("prefill takes whole sequences, but this layer is ContextParallel")
        check_plain(x=arguments[0] if arguments else options.get("x"))
        return method(self._local(), *arguments, **options)

    return run


class ParallelGatedDeltaNet(GatedDeltaNet):
    head_mesh: DeviceMesh | None = None
    context_mesh: DeviceMesh | None = None

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        if self.context_mesh is not None and self.batch_invariant:
            raise ValueError(
                "batch_invariant must be False under ContextParallel, where a sequence's bits "
                "depend on where the ranks cut it, got True"
            )
        check_plain(cu_seqlens=cu_seqlens)
        if self.head_mesh is None or not isinstance(x, DTensor):
            check_plain(x=x)
            return self._run(self._local(), x, cu_seqlens)
        if x.device_mesh != self.head_mesh:
            raise ValueError(f"x must be on the mesh {self.head_mesh}, got {x.device_mesh}")
        tokens = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        terms = self._run(self._local(partial=True), tokens, cu_seqlens)
        y = DTensor.from_local(terms, self.head_mesh, [Partial()])
        return y.redistribute(placements=x.placements)

    new_pool = _on_local_heads(GatedDeltaNet.new_pool)
    prefill = _on_local_heads(GatedDeltaNet.prefill)
    decode = _on_local_heads(GatedDeltaNet.decode)
    verify = _on_local_heads(GatedDeltaNet.verify)
    accept = _on_local_heads(GatedDeltaNet.accept)
    flush = _on_local_heads(GatedDeltaNet.flush)

    def _local(self, partial: bool = False) -> GatedDeltaNet:
        if self.head_mesh is None:
            return self
        return cast(GatedDeltaNet, LocalHeads(self, self.head_mesh, partial))

    def _run(self, layer: GatedDeltaNet, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        if self.context_mesh is None:
            return GatedDeltaNet.forward(layer, x, cu_seqlens)
        check_sequences(layer, x, cu_seqlens)
        qkv, z, a, b = layer._project(x)
        piece, backend = Piece.of(qkv, cu_seqlens, self.context_mesh), self._portable_backend
        qkv = convolve_piece(piece, qkv, layer.conv1d.weight.squeeze(1), None, "silu", backend)
        call = DeltaRule(
            *layer._split_heads(qkv),
            g=a,
            beta=b,
            scale=None,
            initial_state=None,
            cu_seqlens=cu_seqlens,
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
            output_final_state=False,
            l2norm_qk=True,
            sigmoid_beta=True,
            beta_scale=self.beta_scale,
        )
        return layer._gate_and_project(scan_piece(piece, call, self._rule_backend(x)), z)
