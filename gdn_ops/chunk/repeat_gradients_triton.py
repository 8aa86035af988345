"""The gate's gradient in runs of chunks whose keys nearly repeat.

There each write erases most of what the state holds, so the gradient is far smaller than the
state times its own gradient, and 16-bit snapshots of those two drown it. But what follows a token
is linear in the state before it and in the later values, which gives, for a run that ends at S:

    dg[t] = <S, dS> + sum over s >= t of (do[s] . o[s] - dv[s] . v[s])

So a program scans such a run forwards and backwards in split precision, and rounds nothing to 16
bits in between. Under strong decay this difference would cancel; no such run has strong decay
throughout. Columns of the state are independent, so each block of them gives a share of dg.

The sum hands each term's rounding error to all earlier tokens, and the gradients of A_log and
dt_bias add those up again. At the run's first token, dg is also <S, dS> for the state before it.
The difference between the two is that drift, which is taken out evenly along the run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops._runtime.products import product
from gdn_ops._runtime.sequences import Sequences, first_chunk_slot, sequence_span
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.layout import head_strides, state_layout
from gdn_ops.chunk.plan import Plan
from gdn_ops.chunk.prepare_triton import GAINS, REPEATING, Prepared, in_two_rows
from gdn_ops.chunk.steps_triton import backward_step, forward_step
from gdn_ops.chunk.stream_triton import open_head
from gdn_ops.chunk.tiles_triton import load_tile, open_window


@triton.jit
def next_chunk(
    kinds: tl.tensor, chunk: tl.tensor, chunks: tl.tensor, REPEATS: tl.constexpr
) -> tl.tensor:
    """The first from `chunk` on whose keys do, or do not, repeat; or else `chunks`."""
    found, chunk = chunks, tl.cast(chunk, tl.int32)
    while chunk < found:
        candidates = tl.minimum(chunk + tl.arange(0, 512), chunks)
        repeats = tl.load(kinds + candidates, candidates < chunks, 0) == REPEATING
        found = tl.min(tl.where(repeats == REPEATS, candidates, chunks), 0)
        chunk += 512
    return found


@triton.jit
def token_dots(window: tl.tensor, position: tl.tensor, transposed: tl.tensor) -> tl.tensor:
    return tl.sum(tl.trans(load_tile(window, position, False)) * transposed, 0)


@triton.jit
def load_given(
    states: tl.tensor,
    strides: tl.tensor,
    place: tl.tensor,
    wanted: tl.tensor,
    KEY_CONTIGUOUS: tl.constexpr,
) -> tl.tensor:
    sequence, head, column, channel = place
    states += (sequence * strides[0] + head * strides[1]) * STRIDE_UNIT
    pitch = tl.cast(strides[2], tl.int64) * STRIDE_UNIT
    entry = column * pitch + channel if KEY_CONTIGUOUS else column + channel * pitch
    return tl.load(states + entry, wanted, 0.0).to(tl.float32)


@triton.jit
def load_entering(
    snapshot: tl.tensor,
    given: tl.tensor,
    strides: tl.tensor,
    place: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    KEY_CONTIGUOUS: tl.constexpr,
) -> tl.tensor:
    """The state before the run that starts at chunk `first`."""
    _sequence, _head, column, channel = place
    in_snapshot = (channel < K) & (first > 0)
    state = tl.load(snapshot + (column * K + channel), in_snapshot, 0.0).to(tl.float32)
    if given is not None:  # the run may have begun in an earlier call
        wanted = (column < V) & (channel < K) & (first == 0)
        state += load_given(given, strides, place, wanted, KEY_CONTIGUOUS)
    return state


@triton.jit
def remove_drift(
    shares: tl.tensor, drift: tl.tensor, tokens: tl.tensor, PITCH: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Subtracts all of `drift` at a run's first token, and less of it down to none at its end."""
    tl.debug_barrier()  # other threads stored those
    for chunk in tl.range(tl.cdiv(tokens, CHUNK), disable_licm=True):
        remaining = tokens - chunk * CHUNK - tl.arange(0, CHUNK)
        share = tl.load(shares + chunk * PITCH) - drift / tokens * remaining
        tl.debug_barrier()  # several warps have loaded what one overwrites
        tl.store(shares + chunk * PITCH, share)


@triton.jit(
    do_not_specialize=["length", "tokens", "slots"], do_not_specialize_on_alignment=["cu_seqlens"]
)
def repeat_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_output: tl.tensor,
    initial_state: tl.tensor,
    d_final: tl.tensor,
    triangles: tl.tensor,
    gains: tl.tensor,
    is_split: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    shares: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    state_stride: tl.tensor,
    state_head_stride: tl.tensor,
    state_row_stride: tl.tensor,
    d_final_stride: tl.tensor,
    d_final_head_stride: tl.tensor,
    d_final_row_stride: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    KEY_CONTIGUOUS: tl.constexpr,
    D_KEY_CONTIGUOUS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    BLOCKS: tl.constexpr = (V + BV - 1) // BV
    sequence = (tl.program_id(0) // (HV * BLOCKS)).to(tl.int64)
    head, block = (tl.program_id(0) // BLOCKS % HV).to(tl.int64), tl.program_id(0) % BLOCKS
    start, size = sequence_span(cu_seqlens, sequence, length)
    chunks = tl.cdiv(size, CHUNK)
    first_chunk = head * slots + first_chunk_slot(cu_seqlens, sequence, start, length, CHUNK)
    first = next_chunk(is_split + first_chunk, 0, chunks, True)
    if first == chunks:
        return

    key_head, left = head // (HV // H), block * BV
    queries = open_head(q, q_stride, q_head_stride, start, size, key_head, K, CHUNK, BK, False)
    keys = open_head(k, k_stride, k_head_stride, start, size, key_head, K, CHUNK, BK, False)
    values = open_head(
        v + left, v_stride, v_head_stride, start, size, head, V - left, CHUNK, BV, False
    )
    d_outputs = open_head(
        d_output + left, do_stride, do_head_stride, start, size, head, V - left, CHUNK, BV, False
    )
    triangles += (head * tokens + start) * (2 * CHUNK)
    matrices = open_window(triangles, size, 2 * CHUNK, 2 * CHUNK, CHUNK, CHUNK, False)
    gains += first_chunk * (GAINS * CHUNK)
    shares += (first_chunk * BLOCKS + block) * CHUNK + tl.arange(0, CHUNK)
    column, channel = left + tl.arange(0, BV)[:, None], tl.arange(0, BK)[None, :]
    SNAPSHOT: tl.constexpr = BLOCKS * BV * K
    place, in_state = (sequence, head, column, channel), (column < V) & (channel < K)
    strides = (state_stride, state_head_stride, state_row_stride)

    while tl.condition(first < chunks, disable_licm=True):
        end = next_chunk(is_split + first_chunk, first, chunks, False)
        entering = states + (first_chunk + first) * SNAPSHOT
        state = load_entering(entering, initial_state, strides, place, first, K, V, KEY_CONTIGUOUS)
        for chunk in tl.range(first, end, disable_licm=True):
            key = load_tile(keys, chunk * CHUNK, False)
            recalled = product(state, tl.trans(key), None, DTYPE, True)
            sources = (queries, values, matrices, gains)
            state, output = forward_step(state, key, recalled, sources, chunk, False, True, True)
            tl.store(
                shares + chunk * (BLOCKS * CHUNK), token_dots(d_outputs, chunk * CHUNK, output)
            )
        tl.debug_barrier()  # other threads read those

        if d_states is None:
            snapshot = states + (first_chunk + end) * SNAPSHOT
        else:
            snapshot = d_states + (first_chunk + end - 1) * SNAPSHOT
        in_snapshot = (channel < K) & (end < chunks)
        d_state = tl.load(snapshot + (column * K + channel), in_snapshot, 0.0).to(tl.float32)
        if d_final is not None:
            d_strides = (d_final_stride, d_final_head_stride, d_final_row_stride)
            wanted = in_state & (end == chunks)
            d_state += load_given(d_final, d_strides, place, wanted, D_KEY_CONTIGUOUS)
        later = tl.sum(state * d_state)
        for step in tl.range(end - first, disable_licm=True):
            chunk = end - 1 - step
            share = shares + chunk * (BLOCKS * CHUNK)
            terms = tl.load(share)
            key = load_tile(keys, chunk * CHUNK, False)
            recalled = product(d_state, tl.trans(key), None, DTYPE, True)
            sources = (queries, d_outputs, matrices, gains)
            d_state, d_value = backward_step(d_state, key, recalled, sources, chunk, False, True)
            terms -= token_dots(values, chunk * CHUNK, d_value)
            tl.debug_barrier()  # several warps have loaded what one overwrites
            tl.store(share, later + tl.cumsum(terms, 0, reverse=True))
            later += tl.sum(in_two_rows(terms, CHUNK))

        state = load_entering(entering, initial_state, strides, place, first, K, V, KEY_CONTIGUOUS)
        drift = later - tl.sum(state * d_state)
        run_tokens = tl.minimum(end * CHUNK, size) - first * CHUNK
        remove_drift(shares + first * (BLOCKS * CHUNK), drift, run_tokens, BLOCKS * CHUNK, CHUNK)
        first = next_chunk(is_split + first_chunk, end, chunks, True)


def launch_repeat_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    prepared: Prepared,
    d_output: Tensor,
    d_final: Tensor | None,
    states: Tensor,
    d_states: Tensor | None,
) -> Tensor | None:
    """The shares of dg, `[HV, slots, blocks, chunk]`, set for the REPEATING chunks alone.

    The snapshots are those of `Scanned`. Without `d_states`, the gradient of the state after a run
    has replaced that state.
    """
    if call.k.dtype == torch.float32:  # its snapshots are wide enough
        return None
    slots = sequences.chunk_slots(plan.chunk)
    shares = prepared.gains.new_empty(plan.value_heads, slots, plan.value_blocks, plan.chunk)
    state, state_strides, key_contiguous = state_layout(call.initial_state)
    d_final, d_final_strides, d_key_contiguous = state_layout(d_final)
    rows = (call.q, call.k, call.v, d_output)
    grid = (sequences.number * plan.value_heads * plan.value_blocks,)
    wrap_triton(repeat_gradients_kernel)[grid](
        *rows,
        state,
        d_final,
        *prepared,
        states,
        d_states,
        shares,
        sequences.cu_seqlens,
        sequences.length,
        call.k.shape[0],
        slots,
        *(stride for x in rows for stride in head_strides(x)),
        *state_strides,
        *d_final_strides,
        **plan.constants,
        BK=plan.key_block,
        BV=plan.value_block,
        KEY_CONTIGUOUS=key_contiguous,
        D_KEY_CONTIGUOUS=d_key_contiguous,
        num_warps=4,
        num_stages=1,
    )
    return shares
