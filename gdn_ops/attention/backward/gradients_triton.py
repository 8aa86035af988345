"""The portable backward pass, over rows that pack a KV head's query heads as in the forward.

A program either holds a tile of keys and sums dk and dv over the rows that see it, or holds a tile
of rows and sums dq. Each computes the scores for itself, so no sum has an unfixed order. Those of
keys are few and long, and come first, so that the others fill the SMs that they leave idle.

Helpers take a tensor as a pointer to the sequence and KV head, and its token and head strides.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import STRIDE_UNIT, next_power_of_2
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import AttentionBackward, Gradients
from gdn_ops.attention.backward.finish_triton import choose_splits, finish_keys, new_partials
from gdn_ops.attention.backward.plan_triton import RECORD_WORDS, make_plan
from gdn_ops.attention.backward.prepare_triton import prepare, stride_names
from gdn_ops.attention.merge_triton import unit_strides

_NUMBERS = ["key_slots", "splits", "tokens", "key_rows", "capacity"]


@triton.jit
def load_rows(
    x: tl.tuple,
    rows: tl.tensor,
    is_row: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Zeros elsewhere: a probability of zero would not hide a neighbour's NaN."""
    units = (rows // GROUP).to(tl.int64) * x[1] + (rows % GROUP).to(tl.int64) * x[2]
    columns = tl.arange(0, BLOCK_D)
    inside = is_row[:, None] & (columns < HEAD_DIM)
    return tl.load(x[0] + units[:, None] * STRIDE_UNIT + columns, inside, 0.0)


@triton.jit
def load_terms(
    terms: tl.tensor, rows: tl.tensor, tokens: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    return tl.load(terms + (rows % GROUP).to(tl.int64) * tokens + rows // GROUP, rows >= 0, 0.0)


@triton.jit
def sum_over_rows(
    inputs: tl.tuple,
    span: tl.tuple,
    split: tl.tensor,
    splits: tl.tensor,
    SUMS_DK: tl.constexpr,
    SUMS_DV: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From the last row back, so that a sequence's tiles read the same rows at the same time."""
    q, k, v, d_output, log2_sums, deltas, tokens, scale = inputs
    queries, _, reach, first = span
    positions = first + tl.arange(0, KEYS)
    key = load_rows(k, positions, positions >= 0, 1, HEAD_DIM, BLOCK_D)
    value = load_rows(v, positions, positions >= 0, 1, HEAD_DIM, BLOCK_D)
    d_k, d_v = tl.zeros([KEYS, BLOCK_D], tl.float32), tl.zeros([KEYS, BLOCK_D], tl.float32)
    steps = tl.cdiv((queries - tl.maximum(first - reach, 0)) * GROUP, ROWS)
    for step in range(split, steps, splits):
        top = queries * GROUP - (step + 1) * ROWS
        rows = top + tl.arange(0, ROWS)
        query = load_rows(q, rows, rows >= 0, GROUP, HEAD_DIM, BLOCK_D)
        d_out = load_rows(d_output, rows, rows >= 0, GROUP, HEAD_DIM, BLOCK_D)
        scores = tl.dot(key, query.T)
        if SUMS_DK:
            d_probs = tl.dot(value, d_out.T)
        probs = tl.exp2(scores * (scale * LOG2_E) - load_terms(log2_sums, rows, tokens, GROUP))
        if top < (first + KEYS - 1 - reach) * GROUP:
            probs = tl.where(rows >= (positions[:, None] - reach) * GROUP, probs, 0.0)
        if SUMS_DV:
            d_v = tl.dot(probs.to(d_out.dtype), d_out, d_v)
        if SUMS_DK:
            d_scores = probs * (d_probs - load_terms(deltas, rows, tokens, GROUP))
            d_k = tl.dot(d_scores.to(query.dtype), query, d_k)
    return d_k * scale, d_v


@triton.jit
def sum_over_keys(
    inputs: tl.tuple,
    span: tl.tuple,
    top: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    q, k, v, d_output, log2_sums, deltas, tokens, scale = inputs
    keys, reach, rows = span[1], span[2], top + tl.arange(0, ROWS)
    query = load_rows(q, rows, rows >= 0, GROUP, HEAD_DIM, BLOCK_D)
    d_out = load_rows(d_output, rows, rows >= 0, GROUP, HEAD_DIM, BLOCK_D)
    log2_sum = load_terms(log2_sums, rows, tokens, GROUP)
    delta = load_terms(deltas, rows, tokens, GROUP)
    seen = tl.minimum(rows // GROUP + reach + 1, keys)
    seen_by_all = tl.minimum(tl.maximum(top, 0) // GROUP + reach + 1, keys)
    seen_by_any = tl.minimum((top + ROWS - 1) // GROUP + reach + 1, keys)
    d_q = tl.zeros([ROWS, BLOCK_D], tl.float32)
    for left in range(0, seen_by_any, KEYS):
        positions = left + tl.arange(0, KEYS)
        key = load_rows(k, positions, positions < keys, 1, HEAD_DIM, BLOCK_D)
        value = load_rows(v, positions, positions < keys, 1, HEAD_DIM, BLOCK_D)
        scores, d_probs = tl.dot(query, key.T), tl.dot(d_out, value.T)
        probs = tl.exp2(scores * (scale * LOG2_E) - log2_sum[:, None])
        if left + KEYS > seen_by_all:
            probs = tl.where(positions < seen[:, None], probs, 0.0)
        d_q = tl.dot((probs * (d_probs - delta[:, None])).to(key.dtype), key, d_q)
    return d_q * scale


@triton.jit(do_not_specialize=_NUMBERS + stride_names("q", "k", "v", "do"))
def attention_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_output: tl.tensor,
    log2_sums: tl.tensor,
    deltas: tl.tensor,
    records: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    key_slots: tl.tensor,
    splits: tl.tensor,
    tokens: tl.tensor,
    key_rows: tl.tensor,
    capacity: tl.tensor,
    q_batch_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    do_batch_stride: tl.tensor,
    do_token_stride: tl.tensor,
    do_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    splits, key_slots = tl.cast(splits, tl.int32), tl.cast(key_slots, tl.int32)
    kv_head, index = (tl.program_id(0) % KV_HEADS).to(tl.int64), tl.program_id(0) // KV_HEADS
    holds_keys = index < key_slots * splits * PASSES
    index -= tl.where(holds_keys, 0, key_slots * splits * PASSES)
    parts = tl.where(holds_keys, splits * PASSES, GROUP)  # a slot of queries has HELD tokens
    slot, part = index // parts + tl.where(holds_keys, 0, key_slots), index % parts
    at = records + slot.to(tl.int64) * RECORD_WORDS
    q_row, q_start, queries = (
        tl.load(at).to(tl.int64),
        tl.load(at + 1).to(tl.int64),
        tl.load(at + 2),
    )
    k_row, k_start = tl.load(at + 3).to(tl.int64), tl.load(at + 4).to(tl.int64)
    keys, reach, first = tl.load(at + 5), tl.load(at + 6), tl.load(at + 7)
    if keys == 0:
        return

    head = kv_head * GROUP
    q_units = q_row * q_batch_stride + q_start * q_token_stride + head * q_head_stride
    k_units = k_row * k_batch_stride + k_start * k_token_stride + kv_head * k_head_stride
    v_units = k_row * v_batch_stride + k_start * v_token_stride + kv_head * v_head_stride
    do_units = q_row * do_batch_stride + q_start * do_token_stride + head * do_head_stride
    terms = (q_row * (KV_HEADS * GROUP) + head) * tokens + q_start
    inputs = (
        (q + q_units * STRIDE_UNIT, q_token_stride, q_head_stride),
        (k + k_units * STRIDE_UNIT, k_token_stride, k_head_stride),
        (v + v_units * STRIDE_UNIT, v_token_stride, v_head_stride),
        (d_output + do_units * STRIDE_UNIT, do_token_stride, do_head_stride),
        log2_sums + terms,
        deltas + terms,
        tokens,
        tl.cast(scale, tl.float32),
    )
    span, columns = (queries, keys, reach, first), tl.arange(0, BLOCK_D)
    if holds_keys:
        split, size = part // PASSES, tl.cast(key_rows, tl.int64) * capacity * (KV_HEADS * HEAD_DIM)
        for turn in tl.static_range(PASSES):
            if part % PASSES == turn:
                sums = sum_over_rows(
                    inputs,
                    span,
                    split,
                    splits,
                    turn == 0,
                    turn == PASSES - 1,
                    GROUP,
                    HEAD_DIM,
                    BLOCK_D,
                    STREAMED,
                    HELD,
                )
                positions = first + tl.arange(0, HELD)[:, None]
                dense = ((k_row * capacity + k_start + positions) * KV_HEADS + kv_head) * HEAD_DIM
                inside = (positions >= 0) & (columns < HEAD_DIM)
                for i in tl.static_range(turn, turn + 3 - PASSES):
                    if splits > 1:
                        copy = partials + size * (i * splits + split)
                        tl.store(copy + dense + columns, sums[i], inside)
                    else:
                        tl.store((d_k if i == 0 else d_v) + dense + columns, sums[i], inside)
    elif first * GROUP + (part + 1) * HELD > 0:
        top = first * GROUP + part * HELD
        total = sum_over_keys(inputs, span, top, GROUP, HEAD_DIM, BLOCK_D, HELD, STREAMED)
        rows = top + tl.arange(0, HELD)[:, None]
        row = (q_row * tokens + q_start + rows // GROUP) * (KV_HEADS * GROUP) + head + rows % GROUP
        tl.store(d_q + row * HEAD_DIM + columns, total, (rows >= 0) & (columns < HEAD_DIM))


class Tiling(NamedTuple):
    held: int  # keys, or rows
    streamed: int  # of the other kind
    warps: int
    stages: int


def choose_tiling(dim: int, gpu: Gpu) -> Tiling:
    streamed = 64 if dim <= 128 else 32 if gpu.shared_memory > 128 * 1024 else 16
    return Tiling(128, streamed, 8, 3) if gpu.arch == 90 else Tiling(64, streamed, 4, 2)


def launch_backward(call: AttentionBackward, gpu: Gpu, launch: Launch) -> Gradients:
    forward, gradients = call.forward, call.new_gradients(launch)
    q, k, v = forward.q, forward.k, forward.v
    kv_heads, dim = int(k.shape[2]), int(q.shape[3])
    tiling, passes = choose_tiling(dim, gpu), 1 + (dim > 128)  # wide sums take a program each
    plan = make_plan(forward, tiling.held, tiling.held, launch)
    prepared = prepare(call, gradients, None, launch)
    splits = choose_splits(forward, tiling.held, True, gpu)
    partials = new_partials(k, splits, launch)
    launch.triton(
        attention_gradients_kernel,
        ((plan.key_slots * splits * passes + plan.query_slots * forward.group) * kv_heads,),
        q,
        k,
        v,
        *prepared,
        plan.records,
        *gradients[:3],
        partials,
        float(forward.score_scale),
        plan.key_slots,
        splits,
        q.shape[1],
        *k.shape[:2],
        *(stride for x in (q, k, v, prepared.d_output) for stride in unit_strides(x)),
        KV_HEADS=kv_heads,
        GROUP=forward.group,
        HEAD_DIM=dim,
        BLOCK_D=next_power_of_2(dim),
        HELD=tiling.held,
        STREAMED=tiling.streamed,
        PASSES=passes,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    finish_keys(forward, gradients, partials, splits, launch)
    return gradients
