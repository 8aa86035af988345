"""The backward pass's kernels in order, for per-channel gates."""

from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.finish_triton import launch_finish
from gdn_ops.delta_rule.chunked.channels.key_gradients_triton import launch_key_gradients
from gdn_ops.delta_rule.chunked.channels.pair_gradients_triton import launch_pair_gradients
from gdn_ops.delta_rule.chunked.channels.prepare_triton import launch_channel_prepare, new_saved
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.scan_triton import launch_backward_scans


def launch_channel_backward(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    d_output: Tensor,
    d_final: Tensor | None,
    gradients: list[Tensor],
) -> None:
    """Fill `gradients`, those of the arguments in DIFFERENTIABLE."""
    d_q, d_k, d_v, d_g, _, d_initial, _, _ = gradients
    saved = new_saved(d_v, sequences, plan)
    decayed, prepared = launch_channel_prepare(call, sequences, plan, d_v, saved)
    wanted = None if call.initial_state is None else d_initial
    scanned = launch_backward_scans(
        decayed, sequences, plan, prepared, d_output, d_final, d_v, wanted
    )
    del decayed, prepared  # the kernels below can reuse their memory
    pairs = launch_pair_gradients(call, sequences, plan, d_output, scanned, saved.inverses)
    partials = launch_key_gradients(
        call, sequences, plan, d_output, d_final, scanned, pairs, saved.factors, (d_q, d_k, d_g)
    )
    launch_finish(call, sequences, plan, pairs.terms, partials, gradients)
