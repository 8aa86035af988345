"""A verify's second launch: the recurrence over all drafts, for a block of a state's columns.

Token by token it would take four operations an element and draft, more than the memory's time
allows. So tensor cores multiply the tile by all the drafts' keys and queries at once, and the
recurrence runs on those 16 products. Number 2t belongs to draft t's key and becomes its correction;
number 2t + 1 belongs to its query and becomes its output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.gates import log1p_exp
from gdn_ops._device.triton.products import split_product
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, early_launch
from gdn_ops.conv.window_triton import logistic
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import MAX_DRAFTS, MAX_RING_SIZE, Sizes
from gdn_ops.core.step.tiles_triton import (
    RING_GEOMETRY,
    STATE_GEOMETRY,
    below,
    clamp_cursor,
    faded,
    handed_out,
    load_pending,
    ring_arguments,
    rounded,
    state_arguments,
    tile_elements,
)

VECTORS = tl.constexpr(2 * MAX_DRAFTS)
_GATE_STRIDES = [f"{gate}_by_{dim}" for gate in "ab" for dim in ("sequence", "token", "head")]


@triton.jit
def _recur(
    recalled: tl.tensor,
    overlaps: tl.tensor,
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
    effects = (overlaps * (decays * weights)).reshape(VECTORS * VECTORS)
    results = (recalled * tl.exp(tl.cumsum(gates, 0))[None, :] - values) * weights
    for draft in range(tokens):
        correction = tl.sum(tl.where(order[None, :] == 2 * draft, results, 0.0), 1)
        effect = correction[:, None] * handed_out(effects, 2 * draft, VECTORS)[None, :]
        results = tl.where(order[None, :] > 2 * draft, results + effect, results)
    return results


@triton.jit(
    do_not_specialize=["tokens", "slots", *_GATE_STRIDES, *STATE_GEOMETRY, *RING_GEOMETRY],
    do_not_specialize_on_alignment=["a", "b", "A_log", "dt_bias", "indices", "seed"],
)
def _verify_kernel(
    mixed: tl.tensor,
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
    a_by_sequence: tl.tensor,
    a_by_token: tl.tensor,
    a_by_head: tl.tensor,
    b_by_sequence: tl.tensor,
    b_by_token: tl.tensor,
    b_by_head: tl.tensor,
    state_offset: tl.tensor,
    state_by_slot: tl.tensor,
    state_by_head: tl.tensor,
    state_by_k: tl.tensor,
    state_by_v: tl.tensor,
    ring_offset: tl.tensor,
    ring_by_slot: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    V_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_V: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    ENTRY: tl.constexpr,
    STAGED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    GATES_AT: tl.constexpr = HV * V + H * K
    program = tl.program_id(0)
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head, block = program // BLOCKS % HV, program % BLOCKS
    key_lanes, value_lanes = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
    own_keys, has_key = head // (HV // H) * K + key_lanes, below(key_lanes, K, BLOCK_K)
    own_columns, has_column = head * V + value_lanes, below(value_lanes, V, BLOCK_V)
    offsets, positions, in_tile = tile_elements(
        block, state_by_k, state_by_v, K, V, K_CONTIGUOUS, V_CONTIGUOUS, BLOCK_K, RUN, BLOCK_V
    )
    order = tl.arange(0, VECTORS)
    draft, is_key = order // 2, order % 2 == 0
    is_draft = draft < tokens

    # Up to the wait, this overlaps the conv. Its loads bypass L1, which only the wait renews.
    slot = tl.load(indices + sequence, cache_modifier=".cg").to(tl.int64)
    if (slot < 0) | (slot >= slots):
        if EARLY:
            gdc_wait()  # or a batch of padding could end, and free the conv's inputs, before it
        return
    far_head, far_draft = head.to(tl.int64), draft.to(tl.int64)
    pool += (slot * state_by_slot + far_head * state_by_head + state_offset) * STATE_UNIT
    state = tl.load(pool + offsets, in_tile, 0.0, cache_modifier=".cg").to(tl.float32)
    tl.debug_barrier()  # or ptxas awaits the cursor before it asks for the state
    ring += (slot * ring_by_slot + ring_offset) * STRIDE_UNIT
    pending = clamp_cursor(tl.load(ring + GATES_AT + HV + head, cache_modifier=".cg"), RING_SIZE)
    keys, corrections, gates = ring + HV * V + own_keys, ring + own_columns, ring + GATES_AT + head
    entries = load_pending(keys, corrections, gates, pending, has_key, has_column, ENTRIES, ENTRY)
    decay, old_corrections = faded(entries[1], entries[2])
    state = split_product(old_corrections.T, entries[0], decay * state, tl.bfloat16)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    is_full = pending + tokens > RING_SIZE
    if is_full:
        tl.debug_barrier()  # other threads may still be reading what is now overwritten
        tl.store(pool + offsets, rounded(state, seed, slot, head, positions), in_tile)

    # Each load comes as late as it can, since registers decide how many tiles an SM has in flight.
    mixed += (sequence * tokens + draft) * (2 * H * K + HV * V)
    starts = mixed + tl.where(is_key, H * K, 0)
    vectors = tl.load(
        starts[:, None] + own_keys[None, :], is_draft[:, None] & has_key[None, :], 0.0
    )
    vectors *= tl.rsqrt(tl.sum(vectors * vectors, 1) + 1e-6)[:, None]
    staged += (sequence * tokens + draft) * STAGED
    stages_gate = is_draft & is_key & (block == 0)
    stages_key = (stages_gate & (head % (HV // H) == 0))[:, None] & has_key[None, :]
    tl.store(staged[:, None] + HV * V + own_keys[None, :], vectors, stages_key)
    recalled = split_product(state, vectors.T, None, tl.bfloat16)

    at_keys = has_column[:, None] & (is_draft & is_key)[None, :]
    values = tl.load(mixed[None, :] + 2 * H * K + own_columns[:, None], at_keys, 0.0)
    a += sequence * a_by_sequence + far_head * a_by_head + far_draft * a_by_token
    b += sequence * b_by_sequence + far_head * b_by_head + far_draft * b_by_token
    raw_decay = tl.load(a, is_draft, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    raw_beta, log_rate = tl.load(b, is_draft, 0.0).to(tl.float32), tl.load(A_log + head)
    # An overlap's error recurs with every draft of a repeated key. Unit vectors fit fp16's range.
    overlaps = split_product(vectors, vectors.T, None, tl.float16)
    new_gates = tl.where(is_key, -tl.exp(log_rate.to(tl.float32)) * log1p_exp(raw_decay), 0.0)
    betas = tl.cast(beta_scale, tl.float32) * logistic(raw_beta)
    results = _recur(recalled, overlaps, values, new_gates, betas, tokens)
    tl.store(staged + GATES_AT + head, new_gates, stages_gate)
    at_queries = has_column[:, None] & (is_draft & ~is_key)[None, :]
    o = results * tl.cast(scale, tl.float32)
    tl.store(staged[None, :] + own_columns[:, None], o, at_queries)
    new_entries = (tl.where(is_full, 0, pending) + draft) * ENTRY
    tl.store(corrections[:, None] + new_entries[None, :], results, at_keys)


def launch_verify(step: Step, sizes: Sizes, mixed: Tensor) -> Tensor:
    """Return what `launch_advance` stages, for T tokens."""
    (_, _, a, b), (_, pool, ring) = step.tokens, step.pools
    staged = mixed.new_empty(*mixed.shape[:2], sizes.inputs_at, dtype=torch.float32)
    state = state_arguments(pool, sizes, "verify")
    wrap_triton(_verify_kernel)[(mixed.shape[0] * sizes.HV * cdiv(sizes.V, state["BLOCK_V"]),)](
        mixed=mixed,
        a=a,
        b=b,
        A_log=step.weights.A_log,
        dt_bias=step.weights.dt_bias,
        indices=step.indices,
        seed=step.seed,
        staged=staged,
        tokens=mixed.shape[1],
        scale=step.options.query_scale(sizes),
        beta_scale=step.options.beta_scale,
        ENTRIES=MAX_RING_SIZE,  # the least depth of a tensor-core product
        STAGED=sizes.inputs_at,
        **dict(zip(_GATE_STRIDES, (*a.stride(), *b.stride()), strict=True)),
        **state,
        **ring_arguments(ring, sizes),
        **early_launch(pool),
    )
    return staged
