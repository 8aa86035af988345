"""One layer's part in a vLLM step, from its `GDNAttentionMetadata`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gdn_ops.adapters.engines.core import Core
from gdn_ops.adapters.engines.step import Drafts, Step, null_as_padding, shared_step


class Part(NamedTuple):
    work: Step | Drafts
    tokens: slice | Tensor


def run_step(
    core: Core,
    layer: str,
    metadata: Any,
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    read: Callable[[Any], list[Part]] | None = None,
) -> None:
    """Write the step's rows of `out`, `[T, HV, V]`. Any further rows of the tensors are padding."""
    for work, tokens in shared_step(metadata, layer, lambda: (read or read_parts)(metadata)):
        run: Any = core.run if isinstance(work, Step) else core.verify
        if not isinstance(tokens, slice):
            out.index_copy_(0, tokens, run(qkv[tokens], a[tokens], b[tokens], work)[0])
        elif tokens == slice(0, qkv.shape[0]):
            run(qkv, a, b, work, out[None])
        else:
            run(qkv[tokens], a[tokens], b[tokens], work, out[None, tokens])


def read_parts(metadata: Any) -> list[Part]:
    end = metadata.num_actual_tokens
    if metadata.num_prefills == 0:
        if metadata.num_spec_decodes:
            return [Part(read_drafts(metadata), slice(0, end))]
        # Both counts include a CUDA graph's padding, whose rows have the null slot.
        rows = slice(0, min(metadata.num_decodes, end))
        return [Part(Step(null_as_padding(metadata.non_spec_state_indices_tensor[rows])), rows)]
    if metadata.num_spec_decodes == 0:
        return [Part(read_prefills(metadata), slice(0, end))]
    # Beside drafts, plain decodes count as prefills. The drafts nearly always come first.
    if metadata.spec_sequence_masks_cpu[: metadata.num_spec_decodes].all():
        cut = metadata.num_spec_decode_tokens
        drafted, others = slice(0, cut), slice(cut, end)
    else:
        drafted, others = metadata.spec_token_indx, metadata.non_spec_token_indx
    return [Part(read_drafts(metadata), drafted), Part(read_prefills(metadata), others)]


def read_prefills(metadata: Any) -> Step:
    # Any decodes come first, and our prefill takes them as sequences of one token.
    count = metadata.num_decodes + metadata.num_prefills
    step = Step(
        null_as_padding(metadata.non_spec_state_indices_tensor[:count]),
        metadata.non_spec_query_start_loc[: count + 1],
        fresh=~metadata.has_initial_state[:count],
    )
    if (checkpoint := metadata.checkpoint) is None:
        return step
    targets = null_as_padding(checkpoint.state_indices[:count])
    return step.with_checkpoints(checkpoint.checkpoint_offsets[:count], targets)


def read_drafts(metadata: Any) -> Drafts:
    """A request resumes from the last token that its previous step accepted."""
    slots = null_as_padding(metadata.spec_state_indices_tensor)
    offsets = (metadata.num_accepted_tokens.long() - 1).clamp_(min=0)  # a dummy row may have 0
    sources = slots.gather(1, offsets[:, None])[:, 0]
    return Drafts(sources, slots, slots[:, 0].contiguous(), metadata.spec_query_start_loc, offsets)
