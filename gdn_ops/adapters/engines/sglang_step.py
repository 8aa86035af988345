"""One layer's part in an SGLang step, from its `ForwardMetadata` and `ForwardBatch`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops.adapters.engines.core import Core, Scratch
from gdn_ops.adapters.engines.step import PADDING, Drafts, Step, null_as_padding, shared_step


def run_decode(core: Core, layer: int, metadata: Any, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    slots = metadata.mamba_cache_indices
    step = shared_step(metadata, layer, lambda: Step(null_as_padding(slots[: len(qkv)])))
    return core.run(qkv, a, b, step)


def run_extend(
    core: Core,
    layer: int,
    metadata: Any,
    batch: Any,
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """It also stores the states that the prefix cache tracks."""
    step = shared_step(metadata, layer, lambda: _read_extend(metadata, batch))
    return core.run(qkv, a, b, step, out)


def run_verify(
    core: Core,
    layer: int,
    metadata: Any,
    cache: Any,
    count: int,
    scratch_rows: Callable[[], Tensor],
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
) -> Tensor:
    """Store the states after each request's `count` drafts in its row of the layer's `cache`.

    The pools stay as they are, until SGLang copies the accepted states into them.
    """
    windows, states = cache.intermediate_conv_window[0], cache.intermediate_ssm
    shape = (qkv.shape[0] // count, count)
    drafts = shared_step(
        metadata, layer, lambda: _read_drafts(metadata, scratch_rows(), shape, states.shape[1])
    )
    scratch = Scratch(_windows_of(windows, count), states.view(-1, *states.shape[2:]).mT)
    o = core.verify(qkv, a, b, drafts, scratch=scratch)
    return o.view(1, -1, *o.shape[2:])


def warm_up_verify(core: Core, cache: Any, trees: bool, qkv: Tensor, a: Tensor, b: Tensor) -> None:
    """On the drafts of one request, which has the null slot."""
    null = qkv.new_zeros(1, dtype=torch.int32)
    links = null.repeat(1, len(qkv)) if trees else None
    metadata = SimpleNamespace(
        mamba_cache_indices=null, retrieve_next_token=links, retrieve_next_sibling=links
    )
    run_verify(core, 0, metadata, cache, len(qkv), lambda: null, qkv, a, b)


def parents_of(first_children: Tensor, next_siblings: Tensor) -> Tensor:
    """SGLang links a tree downwards. All are `[N, D]`, and a link to the root is none."""
    nodes = torch.arange(next_siblings.shape[1], device=next_siblings.device)
    youngest = torch.where(next_siblings > 0, next_siblings, nodes)
    for _ in range(max(len(nodes) - 3, 0).bit_length()):  # each pass doubles the links followed
        youngest = youngest.gather(1, youngest)
    # The youngest child stands for its family. Childless nodes all write to the root's place.
    families = youngest.gather(1, first_children.clamp(min=0).long())
    parents = torch.zeros_like(youngest).scatter_(1, families, nodes.expand_as(families))
    return parents.gather(1, youngest).masked_fill_(nodes == 0, -1)


def split_projections(
    core: Core, qkvz: Tensor, ba: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of qkv, z, a and b in the two projections that Qwen3.5 hands over whole to decode."""
    channels, (_, HV, _, V) = core.conv_weight.shape[0], core.pool.shape
    qkv, z = qkvz.split_with_sizes((channels, HV * V), -1)
    b, a = ba.split_with_sizes((HV, HV), -1)
    return qkv, z.view(z.shape[0], HV, V), a, b


def _read_extend(metadata: Any, batch: Any) -> Step:
    slots = null_as_padding(metadata.mamba_cache_indices)
    step = Step(slots, metadata.query_start_loc, fresh=batch.extend_prefix_lens == 0)
    if not metadata.has_mamba_track_mask:
        return step
    offsets = batch.mamba_track_aligned_lens() * batch.mamba_track_mask  # the rest hold garbage
    return step.with_checkpoints(offsets, null_as_padding(metadata.mamba_track_indices))


def _read_drafts(metadata: Any, rows: Tensor, shape: tuple[int, int], pitch: int) -> Drafts:
    requests, count = shape
    sources = null_as_padding(metadata.mamba_cache_indices[:requests])
    rows = rows[:requests].masked_fill(sources < 0, PADDING)  # padding may share a row
    token_slots = rows[:, None] * pitch + torch.arange(count, dtype=rows.dtype, device=rows.device)
    if metadata.retrieve_next_token is None:
        return Drafts(sources, token_slots, rows)
    parents = parents_of(metadata.retrieve_next_token, metadata.retrieve_next_sibling)
    # An eager batch that is padded for data parallelism has trees for its real requests only.
    parents = F.pad(parents.to(rows.dtype), (0, 0, 0, requests - len(parents)), value=-1)
    return Drafts(sources, token_slots, rows, parents=parents)


def _windows_of(windows: Tensor, count: int) -> Tensor:
    """Of `[R, D, C, W - 1]`, which for chains is a view of overlapping windows of one row."""
    (rows, _, channels, columns), (row, draft, channel, column) = windows.shape, windows.stride()
    if draft == column:
        return windows.as_strided((rows, channels, columns - 1 + count), (row, channel, column))
    return windows[:, :count]
