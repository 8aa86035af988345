"""The plans that `torch.distributed.tensor.parallel.parallelize_module` applies to the layer."""

import functools
import inspect
from typing import Any, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from gdn_ops.distributed.collectives import check_mesh
from gdn_ops.distributed.cut import Cut
from gdn_ops.distributed.heads import LocalProjection, QkvProjection, qkv_widths
from gdn_ops.distributed.layer import ParallelGatedDeltaNet
from gdn_ops.nn import GatedDeltaNet, GatedRMSNorm

_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
_PLACEMENTS = {
    **{f"{name}.weight": Shard(0) for name in _PROJECTIONS[:4]},
    "A_log": Shard(0),
    "dt_bias": Shard(0),
    "out_proj.weight": Shard(1),
    "conv1d.weight": Replicate(),
    "conv1d.bias": Replicate(),  # if it was given one
    "norm.weight": Replicate(),
}
_ENTRIES = ("forward", "new_pool", "prefill", "decode", "verify", "accept", "flush")
_STAGES = (
    "_project",
    "_heads",
    "_head_parameters",
    "_conv_bias",
    "_norm_weight",
    "_gate_and_project",
)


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
        if type(layer.norm).forward is not GatedRMSNorm.forward:
            raise TypeError(f"norm must be a GatedRMSNorm with its own forward, got {layer.norm}")

        # Any others are a subclass's, which sees whole inputs and outputs.
        paths = [x for x in _PLACEMENTS if x != "conv1d.bias" or layer.conv1d.bias is not None]
        for path, whole in [(path, layer.get_parameter(path)) for path in paths]:
            placements = [_PLACEMENTS[path]]
            parts = distribute_tensor(
                whole.detach(), device_mesh, placements, src_data_rank=self.src_data_rank
            )
            owner, _, name = path.rpartition(".")
            setattr(layer.get_submodule(owner), name, nn.Parameter(parts, whole.requires_grad))
        for name in _PROJECTIONS:
            getattr(layer, name).__class__ = LocalProjection
        layer.in_proj_qkv.__class__ = QkvProjection
        cast(QkvProjection, layer.in_proj_qkv).widths = qkv_widths(layer)
        layer.__class__, layer.head_mesh = _parallel_class(cast(type, type(layer))), device_mesh
        return layer


class ContextParallel(ParallelStyle):
    """Context parallelism for a `GatedDeltaNet`: the ranks hold consecutive pieces of the tokens.

    `forward` then takes and returns this rank's piece, and `cu_seqlens` counts all ranks' tokens.
    The parameters are left alone. Each gets this rank's share of its gradient, so reduce them over
    this mesh too, as over a data-parallel one.

    A patched transformers model instead takes the whole batch on every rank, and returns this
    rank's piece. The mean of the ranks' losses is the batch's loss.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if patched := [x for x in module.modules() if hasattr(type(x), "_cut_tokens")]:
            check_mesh("device_mesh", device_mesh)
            for text_model in patched:
                cast(Any, text_model)._cut_tokens(module, functools.partial(Cut, device_mesh))
            return module
        _check_target("ContextParallel", module, device_mesh, "context_mesh", "head_mesh")
        layer = cast(ParallelGatedDeltaNet, module)
        layer.__class__, layer.context_mesh = _parallel_class(cast(type, type(layer))), device_mesh
        return layer


@functools.cache
def _parallel_class(cls: Any) -> Any:
    """A subclass stays in front, so that its `super()` calls reach the parallel methods."""
    if cls is GatedDeltaNet:
        return ParallelGatedDeltaNet
    if issubclass(cls, ParallelGatedDeltaNet):
        return cls
    return type(f"Parallel{cls.__name__}", (cls, ParallelGatedDeltaNet), {})


def _check_overrides(cls: type) -> None:
    """A method that went round the parallel one would take this rank's part for the whole."""
    for base in cls.__mro__[: cls.__mro__.index(GatedDeltaNet)]:
        if base is ParallelGatedDeltaNet:
            continue
        for name in (name for name in _ENTRIES + _STAGES if name in vars(base)):
            if name in _STAGES:
                raise TypeError(f"module must keep the layer's {name}, got {base.__name__}'s")
            code = getattr(inspect.unwrap(vars(base)[name]), "__code__", None)
            if code is None or "super" not in code.co_names:
                raise TypeError(
                    f"module's {name} must call super().{name}, which the plan replaces, got "
                    f"{base.__name__}.{name}, which does not"
                )


def _check_target(plan: str, module: nn.Module, mesh: DeviceMesh, own: str, other: str) -> None:
    """`own` and `other` name the attributes in which this plan and the other keep their meshes."""
    if not isinstance(module, GatedDeltaNet) or isinstance(module, FSDPModule):
        raise TypeError(
            "module must be a GatedDeltaNet of gdn_ops.nn, not yet given to fully_shard, got "
            f"{type(module).__name__}"
        )
    _check_overrides(type(module))
    check_mesh("device_mesh", mesh)
    if getattr(module, own, None) is not None:
        raise ValueError(f"module is already {plan}")
    if (crossing := getattr(module, other, None)) is not None:
        if len(shared := set(crossing.mesh.tolist()) & set(mesh.mesh.tolist())) > 1:
            raise ValueError(
                "HeadParallel and ContextParallel need different dimensions of a mesh, got two "
                f"that share ranks {sorted(shared)}"
            )
