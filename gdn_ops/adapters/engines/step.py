"""Where one engine step reads and writes its states, worked out once for all of its layers."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

PADDING = -1
Work = TypeVar("Work")


class Step(NamedTuple):
    """Without `cu_seqlens` it is a decode step, with one token for each slot."""

    slots: Tensor
    cu_seqlens: Tensor | None = None
    fresh: Tensor | None = None
    checkpoints: Tensor | None = None

    def with_checkpoints(self, offsets: Tensor, slots: Tensor) -> "Step":
        """Sequence n also stores its state after `offsets[n]` of this step's tokens, if not 0."""
        dtype = self.slots.dtype
        sequences = torch.arange(len(self.slots), dtype=dtype, device=slots.device)
        rows = torch.stack([sequences, offsets.to(dtype), slots.to(dtype)], 1)
        return self._replace(checkpoints=rows)


class Drafts(NamedTuple):
    """A verification of up to D drafts for each of N sequences: of D, without `cu_seqlens`."""

    sources: Tensor  # [N], the slot to start from
    token_slots: Tensor  # [N, D], for the recurrent state after each draft
    conv_slots: Tensor  # [N], for all of a sequence's conv windows
    cu_seqlens: Tensor | None = None
    offsets: Tensor | None = None  # [N], the conv window to start from
    parents: Tensor | None = None  # [N, D]


def null_as_padding(slots: Tensor) -> Tensor:
    """Both engines point any number of unused rows at slot 0, which to our ops is a real one."""
    return torch.threshold(slots, 0, PADDING)


def shared_step(metadata: Any, layer: Hashable, derive: Callable[[], Work]) -> Work:
    """What `derive` gave for the first layer that came with this metadata in this forward pass.

    An engine can make several passes with one metadata object, as it does to warm up and then to
    capture a CUDA graph, and the graph must hold the index work. So a layer that comes a second
    time starts a new pass.
    """
    if not hasattr(metadata, "gdn_ops_pass") or layer in metadata.gdn_ops_pass[1]:
        metadata.gdn_ops_pass = derive(), set()
    work, layers = metadata.gdn_ops_pass
    layers.add(layer)
    return work
