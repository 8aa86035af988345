"""Chooses the Hopper backward's variant, and launches it between the shared passes."""

import torch

from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import AttentionBackward, Gradients
from gdn_ops.attention.backward.finish_triton import choose_splits, finish_keys, new_partials
from gdn_ops.attention.backward.plan_triton import make_plan
from gdn_ops.attention.backward.prepare_triton import prepare
from gdn_ops.attention.layout import without_zero_strides
from gdn_ops.attention.sm90.backward.sums_triton import round_dq
from gdn_ops.attention.sm90.backward.variant import Sizes, Variant

HOPPER_HEAD_DIMS = (128, 256)
FEWEST_KEYS_TO_ADD = 768  # on average; shorter sequences spend more on the sums than they save


def choose_variant(call: AttentionBackward) -> Variant:
    """At head size 256, fp32 sums of dq would cost more than computing the scores twice."""
    forward, q = call.forward, call.forward.q
    is_long = forward.k.shape[0] * forward.k.shape[1] >= FEWEST_KEYS_TO_ADD * forward.sequences
    adds_dq = q.shape[3] == 128 and is_long and not call.deterministic
    return Variant(q.dtype, q.shape[3], forward.group, adds_dq)


def launch_hopper_backward(call: AttentionBackward, gpu: Gpu, launch: Launch) -> Gradients:
    from gdn_ops.attention.sm90.backward.kernel_cute import compile_backward

    forward, gradients, variant = call.forward, call.new_gradients(launch), choose_variant(call)
    q, k, v = map(without_zero_strides, (forward.q, forward.k, forward.v))
    query_tile = None if variant.adds_dq else variant.slot_queries
    plan = make_plan(forward, variant.block_keys, query_tile, launch)
    sums = launch.empty(q, q.shape, torch.float32) if variant.adds_dq else None
    d_output, *terms = prepare(call, gradients, sums, launch)
    inputs = (q, k, v, without_zero_strides(d_output))
    splits = choose_splits(forward, variant.block_keys, not variant.adds_dq, gpu)
    partials, scale = new_partials(k, splits, launch), float(forward.score_scale)
    d_k_and_d_v = (partials, (partials, 4 * splits * k.numel())) if splits > 1 else gradients[1:3]
    launch.cute(
        cached_kernel(compile_backward, variant, 90),
        (*inputs, *terms, plan.records, gradients.q if sums is None else sums, *d_k_and_d_v),
        Sizes._make((*q.shape[:2], *k.shape[:3], splits, *plan[1:], gpu.sm_count)),
        [x.stride()[:3] for x in inputs],
        scale,
    )
    if sums is not None:
        round_dq(sums, gradients.q, scale, launch)
    finish_keys(forward, gradients, partials, splits, launch)
    return gradients
