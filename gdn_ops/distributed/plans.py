"""The plans that `torch.distributed.tensor.parallel.parallelize_module` applies to the layer."""

from typing import cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from gdn_ops.distributed.collectives import check_mesh
from gdn_ops.distributed.heads import LocalProjection, QkvProjection, qkv_widths
from gdn_ops.distributed.layer import ParallelGatedDeltaNet
from gdn_ops.nn import GatedDeltaNet

_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
# The other parameters are cut along their first dimension.
_PLACEMENTS = {
    "out_proj.weight": Shard(1),
    "conv1d.weight": Replicate(),
    "norm.weight": Replicate(),
}


class HeadParallel(ParallelStyle):
    """Tensor parallelism for a `GatedDeltaNet`: each rank runs an equal share of its heads.

    The parameters become DTensors with unchanged names, shapes and values. A plain x is the same
    on every rank, and so is the result. For a DTensor x, the result has its placement: `Shard(1)`
    gives sequence parallelism. A pool from `new_pool` holds this rank's heads.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_target("HeadParallel", module, device_mesh, "head_mesh", "context_mesh")
        layer, ranks = cast(ParallelGatedDeltaNet, module), device_mesh.size()
        if layer.num_key_heads % ranks:
            raise ValueError(
                f"device_mesh must have a size that divides the {layer.num_key_heads} key heads, "
                f"got {ranks}"
            )
        for name in _PROJECTIONS:
            projection = getattr(layer, name)
            if type(projection) is not nn.Linear or projection.bias is not None:
                raise TypeError(f"{name} must be an nn.Linear without bias, got {projection}")

        for path, whole in list(layer.named_parameters()):
            placements = [_PLACEMENTS.get(path, Shard(0))]
            parts = distribute_tensor(
                whole.detach(), device_mesh, placements, src_data_rank=self.src_data_rank
            )
            owner, _, name = path.rpartition(".")
            setattr(layer.get_submodule(owner), name, nn.Parameter(parts, whole.requires_grad))
        for name in _PROJECTIONS:
            getattr(layer, name).__class__ = LocalProjection
        layer.in_proj_qkv.__class__ = QkvProjection
        cast(QkvProjection, layer.in_proj_qkv).widths = qkv_widths(layer)
        layer.__class__, layer.head_mesh = ParallelGatedDeltaNet, device_mesh
        return layer


class ContextParallel(ParallelStyle):
    """Context parallelism for a `GatedDeltaNet`: the ranks hold consecutive pieces of the tokens.

    `forward` then takes and returns this rank's piece, and `cu_seqlens` counts all ranks' tokens.
    The parameters are left alone. Each gets this rank's share of its gradient, so reduce them over
    this mesh too, as over a data-parallel one.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_target("ContextParallel", module, device_mesh, "context_mesh", "head_mesh")
        layer = cast(ParallelGatedDeltaNet, module)
        layer.__class__, layer.context_mesh = ParallelGatedDeltaNet, device_mesh
        return layer


def _check_target(plan: str, module: nn.Module, mesh: DeviceMesh, own: str, other: str) -> None:
    """`own` and `other` name the attributes in which this plan and the other keep their meshes."""
    if type(module) not in (GatedDeltaNet, ParallelGatedDeltaNet):
        raise TypeError(
            f"module must be a GatedDeltaNet, not of a subclass and not yet given to fully_shard, "
            f"got {type(module).__name__}"
        )
    check_mesh("device_mesh", mesh)
    if getattr(module, own, None) is not None:
        raise ValueError(f"module is already {plan}")
    if (crossing := getattr(module, other, None)) is not None:
        if len(shared := set(crossing.mesh.tolist()) & set(mesh.mesh.tolist())) > 1:
            raise ValueError(
                "HeadParallel and ContextParallel need different dimensions of a mesh, got two "
                f"that share ranks {sorted(shared)}"
            )
