"""The Hopper backward's kernels in order, between the Triton ones that it shares."""

import torch
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.gate_gradients_triton import launch_gate_gradients
from gdn_ops.delta_rule.chunked.layout import kernel_layout, token_rows, with_head_stride
from gdn_ops.delta_rule.chunked.plan import Plan, make_plan
from gdn_ops.delta_rule.chunked.prepare_triton import Prepared, new_factors, new_prepared
from gdn_ops.delta_rule.chunked.repeated_key_gradients_triton import launch_repeated_key_gradients
from gdn_ops.delta_rule.chunked.sm90.backward.plan_triton import launch_plan, segments_for
from gdn_ops.delta_rule.chunked.sm90.backward.terms_triton import HOPPER_TERMS
from gdn_ops.delta_rule.chunked.sm90.backward.variant import (
    LARGEST_GROUP,
    Addresses,
    PrepareAddresses,
    PrepareSizes,
    PrepareStrides,
    PrepareVariant,
    Sizes,
    Strides,
    Variant,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

# With more SMs than this for each value head, the maps are faster than two blocks in turn.
MOST_SMS_IN_TURN = 5
# Each value head waits for the one before it to add to dq and dk, which is too slow among more.
MOST_SIDE_BY_SIDE = 4


def suits_hopper_backward(call: DeltaRule) -> bool:
    return int(call.v.shape[2]) <= LARGEST_GROUP * int(call.k.shape[2])


def _blocks_of_key_head(plan: Plan, gpu: Gpu) -> int:
    """For the gradients. Side by side, value heads share q, k, dq and dk in L2.

    The bits are the same either way, but whole segments must still fill the SMs.
    """
    group, sms = plan.value_heads // plan.key_heads, gpu.sm_count
    fills = sms % plan.value_heads <= sms % plan.key_heads + sms // 16
    return group if fills and group <= MOST_SIDE_BY_SIDE else 1


def _dense_state(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.float().contiguous()


def _launch_prepare(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    chunks: Tensor,
    factors: Tensor,
    added: Tensor,
    launch: Launch,
) -> Prepared:
    from gdn_ops.delta_rule.chunked.sm90.backward.prepare_cute import compile_prepare

    (q, k, _, g, beta), prepared = call.per_token, new_prepared(call.k, sequences, plan, launch)
    A_log, dt_bias = (None if x is None else x.dtype for x in (call.A_log, call.dt_bias))
    gates = (g.dtype, beta.dtype, A_log, dt_bias, call.sigmoid_beta)
    launch.cute(
        cached_kernel(compile_prepare, PrepareVariant(q.dtype, call.l2norm_qk, *gates), 90),
        PrepareAddresses._make(
            (q, k, g, beta, call.A_log, call.dt_bias, chunks, *prepared, factors, added)
        ),
        PrepareSizes(len(k), len(chunks), plan.key_heads, plan.value_heads // plan.key_heads),
        PrepareStrides(q.stride()[:2], k.stride()[:2], g.stride(0), beta.stride(0)),
        float(call.query_scale),
        float(call.beta_scale),
    )
    return prepared


def launch_hopper_backward(
    call: DeltaRule, d_output: Tensor, d_final: Tensor | None, gpu: Gpu, launch: Launch
) -> list[Tensor]:
    """As `passes.launch_backward`, for at least one sequence and one token."""
    from gdn_ops.delta_rule.chunked.sm90.backward.kernel_cute import compile_backward

    gradients = call.new_gradients(launch)
    d_q, d_k, d_v, d_g, d_beta, d_initial, d_A_log, d_dt_bias = gradients
    plan, sequences = make_plan(call, gpu), Sequences.of(call.v, call.cu_seqlens)
    call, d_output = kernel_layout(call), token_rows(d_output)
    factors = new_factors(d_v, sequences, plan, launch)
    blocks = _blocks_of_key_head(plan, gpu)
    segments = segments_for(sequences, plan, gpu.sm_count // blocks)
    heads, max_chunks = plan.value_heads, factors.shape[1]
    added = launch.empty(factors, (heads, max_chunks, 2), torch.int32)
    tasks, chunks = launch_plan(sequences, plan, segments, [d_q, d_k, d_v], launch)
    prepared = _launch_prepare(call, sequences, plan, chunks, factors, added, launch)

    slots = sequences.state_slots(CHUNK, call.initial_state)
    snapshots = launch.empty(d_v, (heads, slots, DIM, DIM))
    layout = (slots, int(sequences.skips_zeros(call.initial_state)))
    terms = launch.empty(factors, (heads, max_chunks, HOPPER_TERMS.value, CHUNK))
    in_turn = call.batch_invariant or heads * MOST_SMS_IN_TURN >= gpu.sm_count
    between = launch.empty(factors, (1 if in_turn else 2, segments, heads, DIM, DIM))
    entering = (between, between.nbytes // 2)  # unused in turn
    wide_d_initial = None if call.initial_state is None else d_initial
    if wide_d_initial is not None and d_initial.dtype != torch.float32:
        wide_d_initial = launch.empty(factors, d_initial.shape)
    rows = [with_head_stride(x) for x in (call.q, call.k, call.v, d_output)]
    tensors = (
        *(*rows, _dense_state(call.initial_state), _dense_state(d_final)),
        *(*prepared, factors, added, tasks, entering, between, snapshots, terms),
        *(d_q, d_k, d_v, wide_d_initial),
    )
    chains = 0 if in_turn else min(segments // 3, sequences.number)
    table = (len(tasks), segments, chains, int(in_turn), int(blocks > 1))
    launch.cute(
        cached_kernel(compile_backward, Variant(call.q.dtype, call.l2norm_qk), 90),
        Addresses._make(tensors),
        Sizes(len(call.v), max_chunks, *layout, plan.key_heads, heads, *table),
        Strides._make(x.stride()[:2] for x in rows),
        float(call.query_scale),
    )
    launch.release(*prepared, snapshots, between)
    del tensors, rows, prepared, snapshots, between, entering  # what follows can have their memory
    if wide_d_initial is not None and wide_d_initial is not d_initial:
        launch.aten(Tensor.copy_, d_initial, wide_d_initial)

    repeated = launch_repeated_key_gradients(
        call, sequences, plan, factors, d_output, d_final, launch
    )
    results = (d_g, d_beta, d_A_log, d_dt_bias)
    launch_gate_gradients(call, sequences, plan, factors, (terms, None), repeated, results, launch)
    return gradients
