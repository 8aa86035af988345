"""One layer's part in an SGLang step, from its `ForwardMetadata` and `ForwardBatch`."""

from typing import Any

from torch import Tensor

from gdn_ops.adapters.engines.core import Core
from gdn_ops.adapters.engines.step import Step, null_as_padding, shared_step


def run_decode(core: Core, layer: int, metadata: Any, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    slots = metadata.mamba_cache_indices
    step = shared_step(metadata, layer, lambda: Step(null_as_padding(slots[: len(qkv)])))
    return core.run(qkv, a, b, step)


def run_extend(
    core: Core, layer: int, metadata: Any, batch: Any, qkv: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    """It also stores the states that the prefix cache tracks."""
    return core.run(qkv, a, b, shared_step(metadata, layer, lambda: _read_extend(metadata, batch)))


def split_projections(
    core: Core, qkvz: Tensor, ba: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of qkv, z, a and b in the two projections that Qwen3.5 hands over whole to decode."""
    channels, (_, HV, _, V) = len(core.conv_weight), core.pool.shape
    qkv, z = qkvz.split_with_sizes((channels, HV * V), -1)
    b, a = ba.chunk(2, -1)
    return qkv, z.unflatten(-1, (HV, V)), a, b


def _read_extend(metadata: Any, batch: Any) -> Step:
    slots = null_as_padding(metadata.mamba_cache_indices)
    step = Step(slots, metadata.query_start_loc, fresh=batch.extend_prefix_lens == 0)
    if not metadata.has_mamba_track_mask:
        return step
    offsets = batch.mamba_track_aligned_lens() * batch.mamba_track_mask  # the rest hold garbage
    return step.with_checkpoints(offsets, null_as_padding(metadata.mamba_track_indices))
