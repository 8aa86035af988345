"""One layer's part in a vLLM step without drafts, from its `GDNAttentionMetadata`."""

from typing import Any

from torch import Tensor

from gdn_ops.adapters.engines.core import Core
from gdn_ops.adapters.engines.step import Step, null_as_padding, shared_step


def run_step(
    core: Core, layer: str, metadata: Any, qkv: Tensor, a: Tensor, b: Tensor, out: Tensor
) -> None:
    """Write the step's rows of `out`, `[T, HV, V]`. Any further rows of the tensors are padding."""
    step = shared_step(metadata, layer, lambda: _read(metadata))
    tokens = len(step.slots) if step.cu_seqlens is None else metadata.num_actual_tokens
    if tokens < len(qkv):
        qkv, a, b, out = qkv[:tokens], a[:tokens], b[:tokens], out[:tokens]
    out.copy_(core.run(qkv, a, b, step)[0])


def _read(metadata: Any) -> Step:
    slots = metadata.non_spec_state_indices_tensor
    if metadata.num_prefills == 0:
        # Both counts include a CUDA graph's padding, whose rows have the null slot.
        return Step(null_as_padding(slots[: min(metadata.num_decodes, metadata.num_actual_tokens)]))
    # The decodes come first, and our prefill takes them as sequences of one token.
    count = metadata.num_decodes + metadata.num_prefills
    step = Step(
        null_as_padding(slots[:count]),
        metadata.non_spec_query_start_loc[: count + 1],
        fresh=~metadata.has_initial_state[:count],
    )
    if (checkpoint := metadata.checkpoint) is None:
        return step
    targets = null_as_padding(checkpoint.state_indices[:count])
    return step.with_checkpoints(checkpoint.checkpoint_offsets[:count], targets)
