"""A verify's second launch: the recurrence over all drafts, for a block of a state's columns.

Token by token it would take four operations an element and draft, more than the memory's time
allows. So MMAs multiply the tile by all the drafts' keys and queries at once, and the
recurrence runs on those 16 products. Number 2t belongs to draft t's key and becomes its correction;
number 2t + 1 belongs to its query and becomes its output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.gates import log1p_exp
from gdn_ops._device.triton.mma import split_mma
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, pdl_options
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.window_triton import fast_sigmoid
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import MAX_DRAFTS, MAX_RING_SIZE, Sizes
from gdn_ops.core.step.tiles_triton import (
    RING_GEOMETRY,
    broadcast_row,
    clamp_cursor,
    decay_corrections,
    in_bounds,
    load_pending,
    ring_arguments,
    rounded,
    state_arguments,
    tile_elements,
)
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY

VECTORS = tl.constexpr(2 * MAX_DRAFTS)
_GATE_STRIDES = [f"{gate}_{dim}_stride" for gate in "ab" for dim in ("batch", "token", "head")]


@triton.jit
def _recur(
    state_products: tl.tensor,
    gram: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    betas: tl.tensor,
    tokens: tl.tensor,
) -> tl.tensor:
    """Corrections and unscaled outputs, from the vectors' products with the tile and each other.

    `values` and `gates` are zero at the queries. A draft's NaN must not reach those before it, so
    nothing is masked by a product.
    """
    order = tl.arange(0, VECTORS)
    weights = tl.where(order % 2 == 0, -betas, 1.0)[None, :]
    decays = tl.exp(tl.cumsum(tl.where(order[None, :] > order[:, None], gates[None, :], 0.0), 1))
    # Row 2t says what a unit of draft t's correction adds to each later result.
    effects = (gram * (decays * weights)).reshape(VECTORS * VECTORS)
    results = (state_products * tl.exp(tl.cumsum(gates, 0))[None, :] - values) * weights
    for draft in range(tokens):
        correction = tl.sum(tl.where(order[None, :] == 2 * draft, results, 0.0), 1)
        effect = correction[:, None] * broadcast_row(effects, 2 * draft, VECTORS)[None, :]
        results = tl.where(order[None, :] > 2 * draft, results + effect, results)
    return results


@triton.jit(
    do_not_specialize=["tokens", "slots", *_GATE_STRIDES, *STATE_GEOMETRY, *RING_GEOMETRY],
    do_not_specialize_on_alignment=["a", "b", "A_log", "dt_bias", "indices", "seed"],
)
def _verify_kernel(
    conv_out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    pool: tl.tensor,
    ring: tl.tensor,
    indices: tl.tensor,
    seed: tl.tensor,
    staged: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    a_batch_stride: tl.tensor,
    a_token_stride: tl.tensor,
    a_head_stride: tl.tensor,
    b_batch_stride: tl.tensor,
    b_token_stride: tl.tensor,
    b_head_stride: tl.tensor,
    state_offset: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    ring_offset: tl.tensor,
    ring_slot_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_V: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    ENTRY: tl.constexpr,
    STAGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    GATES_AT: tl.constexpr = HV * V + H * K
    program = tl.program_id(0)
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head, block = program // BLOCKS % HV, program % BLOCKS
    key_lanes, value_lanes = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
    own_keys, has_key = head // (HV // H) * K + key_lanes, in_bounds(key_lanes, K, BLOCK_K)
    own_columns, has_column = head * V + value_lanes, in_bounds(value_lanes, V, BLOCK_V)
    offsets, positions, in_tile = tile_elements(
        block, key_stride, value_stride, K, V, K_CONTIGUOUS, STATE_UNIT, BLOCK_K, RUN, BLOCK_V
    )
    order = tl.arange(0, VECTORS)
    draft, is_key = order // 2, order % 2 == 0
    is_draft = draft < tokens

    # Up to the wait, this overlaps the conv. Its loads bypass L1, which only the wait renews.
    slot = tl.load(indices + sequence, cache_modifier=".cg").to(tl.int64)
    if (slot < 0) | (slot >= slots):
        if PDL:
            gdc_wait()  # or a batch of padding could end, and free the conv's inputs, before it
        return
    head_i64, draft_i64 = head.to(tl.int64), draft.to(tl.int64)
    pool += (slot * slot_stride + head_i64 * head_stride + state_offset) * STATE_UNIT
    state = tl.load(pool + offsets, in_tile, 0.0, cache_modifier=".cg").to(tl.float32)
    tl.debug_barrier()  # or ptxas waits for the cursor before it loads the state
    ring += (slot * ring_slot_stride + ring_offset) * STRIDE_UNIT
    pending = clamp_cursor(tl.load(ring + GATES_AT + HV + head, cache_modifier=".cg"), RING_SIZE)
    keys, corrections, gates = ring + HV * V + own_keys, ring + own_columns, ring + GATES_AT + head
    entries = load_pending(keys, corrections, gates, pending, has_key, has_column, ENTRIES, ENTRY)
    decay, old_corrections = decay_corrections(entries[1], entries[2])
    state = split_mma(old_corrections.T, entries[0], decay * state, tl.bfloat16)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    is_full = pending + tokens > RING_SIZE
    if is_full:
        tl.debug_barrier()  # other threads may still be reading what is now overwritten
        stored = rounded(state, pool.dtype.element_ty, seed, slot, head, positions)
        tl.store(pool + offsets, stored, in_tile)

    # Each load comes as late as it can, since registers decide how many tiles an SM has in flight.
    conv_out += (sequence * tokens + draft) * (2 * H * K + HV * V)
    starts = conv_out + tl.where(is_key, H * K, 0)
    vectors = tl.load(
        starts[:, None] + own_keys[None, :], is_draft[:, None] & has_key[None, :], 0.0
    )
    vectors *= tl.rsqrt(tl.sum(vectors * vectors, 1) + 1e-6)[:, None]
    staged += (sequence * tokens + draft) * STAGED
    stages_gate = is_draft & is_key & (block == 0)
    stages_key = (stages_gate & (head % (HV // H) == 0))[:, None] & has_key[None, :]
    tl.store(staged[:, None] + HV * V + own_keys[None, :], vectors, stages_key)
    state_products = split_mma(state, vectors.T, None, tl.bfloat16)

    at_keys = has_column[:, None] & (is_draft & is_key)[None, :]
    values = tl.load(conv_out[None, :] + 2 * H * K + own_columns[:, None], at_keys, 0.0)
    a += sequence * a_batch_stride + head_i64 * a_head_stride + draft_i64 * a_token_stride
    b += sequence * b_batch_stride + head_i64 * b_head_stride + draft_i64 * b_token_stride
    raw_decay = tl.load(a, is_draft, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    raw_beta, log_rate = tl.load(b, is_draft, 0.0).to(tl.float32), tl.load(A_log + head)
    # An error here recurs with every draft of a repeated key. Unit vectors fit fp16's range.
    gram = split_mma(vectors, vectors.T, None, tl.float16)
    new_gates = tl.where(is_key, -tl.exp(log_rate.to(tl.float32)) * log1p_exp(raw_decay), 0.0)
    betas = tl.cast(beta_scale, tl.float32) * fast_sigmoid(raw_beta)
    results = _recur(state_products, gram, values, new_gates, betas, tokens)
    tl.store(staged + GATES_AT + head, new_gates, stages_gate)
    at_queries = has_column[:, None] & (is_draft & ~is_key)[None, :]
    o = results * tl.cast(scale, tl.float32)
    tl.store(staged[None, :] + own_columns[:, None], o, at_queries)
    new_entries = (tl.where(is_full, 0, pending) + draft) * ENTRY
    tl.store(corrections[:, None] + new_entries[None, :], results, at_keys)


def launch_verify(step: Step, sizes: Sizes, conv_out: Tensor, launch: Launch) -> Tensor:
    """Return what `launch_advance` stages, for T tokens."""
    a, b, pool, ring = step.a, step.b, step.pool, step.ring
    staged = launch.empty(conv_out, (*conv_out.shape[:2], sizes.inputs_at), torch.float32)
    state = state_arguments(pool, sizes, "verify")
    launch.triton(
        _verify_kernel,
        (conv_out.shape[0] * sizes.HV * cdiv(sizes.V, state["BLOCK_V"]),),
        conv_out=conv_out,
        a=a,
        b=b,
        A_log=step.A_log,
        dt_bias=step.dt_bias,
        indices=step.indices,
        seed=step.seed,
        staged=staged,
        tokens=conv_out.shape[1],
        scale=step.query_scale,
        beta_scale=step.beta_scale,
        ENTRIES=MAX_RING_SIZE,  # the smallest K of an MMA
        STAGED=sizes.inputs_at,
        **dict(zip(_GATE_STRIDES, (*a.stride(), *b.stride()), strict=True)),
        **state,
        **ring_arguments(ring, sizes),
        **pdl_options(pool),
    )
    return staged
