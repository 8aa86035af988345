"""One program of a scan: it carries a block of one head's state through one sequence.

The mainloop takes runs of plain chunks and runs of split ones in turn. One loop with a branch for
both kinds could not be pipelined.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.mma import mma
from gdn_ops._device.triton.sequences import first_chunk_index, sequence_span
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.delta_rule.chunked.channels.prepare_triton import KEY_KINDS
from gdn_ops.delta_rule.chunked.channels.steps_triton import (
    channel_backward_step,
    channel_forward_step,
)
from gdn_ops.delta_rule.chunked.prepare_triton import GAINS
from gdn_ops.delta_rule.chunked.steps_triton import (
    backward_step,
    forward_step,
    fp16_state_scale,
    reciprocal_power,
)
from gdn_ops.delta_rule.chunked.tiles_triton import describe, load_state, load_tile, store_tile

# What a scan does:            it reads   and writes
FORWARD = tl.constexpr(0)  #   v          o
RECOMPUTE = tl.constexpr(1)  # v          u, and the state before each chunk
BACKWARD = tl.constexpr(2)  #  do         dv, and the state's gradient after each chunk


@triton.jit
def chunk_at(step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return chunks - 1 - step if MODE == BACKWARD else step


@triton.jit
def end_of_run(
    is_split: tl.tensor, step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """The first step from `step` on whose chunk is not of the kind SPLIT, or else `chunks`."""
    end = chunks
    while step < end:
        steps = step + tl.arange(0, 512)
        split = tl.load(is_split + chunk_at(steps, chunks, MODE), steps < chunks, 0)
        end = tl.min(tl.where((split != 0) != SPLIT, tl.minimum(steps, chunks), chunks), 0)
        step += 512
    return end


@triton.jit
def scan_run(
    state: tl.tensor,
    steps: tl.tensor,
    descriptors: tl.tensor,
    DTYPE: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    first, end, chunks = steps
    keys, sources, results, chunk_states = descriptors
    for step in tl.range(first, end, num_stages=STAGES, disable_licm=SPLIT):
        chunk = chunk_at(step, chunks, MODE)
        if MODE != FORWARD:
            stored, first_slot, outermost_slot = chunk_states
            slot = tl.where(step == 0, outermost_slot, first_slot + chunk)
            store_tile(stored, slot * STATE_ROWS, state.to(DTYPE), TMA)
        if BY_CHANNEL and MODE == BACKWARD:
            state, result = channel_backward_step(state, keys, sources, chunk, CHUNK, TMA, SPLIT)
        elif BY_CHANNEL:
            state, result = channel_forward_step(
                state, keys, sources, chunk, CHUNK, TMA, SPLIT, MODE == FORWARD
            )
        else:
            key = load_tile(keys, chunk * CHUNK, TMA)
            k_state = mma(state, tl.trans(key), None, DTYPE, SPLIT)
            if MODE == BACKWARD:
                state, result = backward_step(state, key, k_state, sources, chunk, TMA, SPLIT)
            else:
                state, result = forward_step(
                    state, key, k_state, sources, chunk, TMA, SPLIT, MODE == FORWARD
                )
        store_tile(results, chunk * CHUNK, tl.trans(result.to(DTYPE)), TMA)
    return state


@triton.jit
def scan_chunks(
    state: tl.tensor,
    chunks: tl.tensor,
    descriptors: tl.tensor,
    is_split: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
) -> tl.tensor:
    if DTYPE == tl.float32:  # its tiles are wide enough as they are
        run = (0, chunks, chunks)
        state = scan_run(
            state, run, descriptors, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES, BY_CHANNEL, False
        )
    else:
        step = 0
        # What is hoisted out of the split loop would take registers from the plain one.
        while tl.condition(step < chunks, disable_licm=True):
            middle = end_of_run(is_split, step, chunks, MODE, False)
            run = (step, middle, chunks)
            state = scan_run(
                state, run, descriptors, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES, BY_CHANNEL, False
            )
            step = end_of_run(is_split, middle, chunks, MODE, True)
            run = (middle, step, chunks)
            state = scan_run(
                state, run, descriptors, DTYPE, ROWS, CHUNK, MODE, TMA, 1, BY_CHANNEL, True
            )
    return state


@triton.jit
def describe_head(
    x: tl.tensor,
    stride: tl.tensor,
    head_stride: tl.tensor,
    start: tl.tensor,
    seqlen: tl.tensor,
    head: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    x += (start * stride + head * head_stride) * STRIDE_UNIT
    return describe(x, seqlen, width, stride * STRIDE_UNIT, CHUNK, BLOCK, TMA)


@triton.jit
def scan_sequence(
    state: tl.tensor,
    span: tl.tensor,
    head: tl.tensor,
    left: tl.tensor,
    queries_and_keys: tl.tensor,
    prepared: tl.tensor,
    sizes: tl.tensor,
    source: tl.tensor,
    source_strides: tl.tensor,
    result: tl.tensor,
    chunk_states: tl.tensor,
    cu_seqlens: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    SKIPS_ZEROS: tl.constexpr = False,
) -> tl.tensor:
    """Carry `state`, a head's columns from `left` on, through the sequence of `span`."""
    sequence, start, seqlen = span
    q, q_stride, q_head_stride, k, k_stride, k_head_stride = queries_and_keys
    triangles, gains, is_split = prepared
    length, tokens, max_chunks = sizes
    DTYPE: tl.constexpr = k.dtype.element_ty
    ROWS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V * BLOCK_V
    KEY_WIDTH: tl.constexpr = KEY_KINDS * BLOCK_K if BY_CHANNEL else K
    if seqlen > 0:
        chunks = tl.cdiv(seqlen, CHUNK)
        first_chunk = head * max_chunks
        first_chunk += first_chunk_index(cu_seqlens, sequence, start, length, CHUNK)
        # Per-channel gates give each value head its own decayed queries and keys.
        key_head, width = head if BY_CHANNEL else head // (HV // H), V - left
        stride, head_stride = source_strides
        keys = describe_head(
            k, k_stride, k_head_stride, start, seqlen, key_head, KEY_WIDTH, CHUNK, BLOCK_K, TMA
        )
        values = describe_head(
            source + left, stride, head_stride, start, seqlen, head, width, CHUNK, BLOCK_V, TMA
        )
        triangles += (head * tokens + start) * (2 * CHUNK)
        matrices = describe(triangles, seqlen, 2 * CHUNK, 2 * CHUNK, CHUNK, CHUNK, TMA)
        result += (start * HV + head) * V + left
        results = describe(result, seqlen, width, HV * V, CHUNK, BLOCK_V, TMA)
        if MODE == RECOMPUTE:
            queries = 0
        else:
            queries = describe_head(
                q, q_stride, q_head_stride, start, seqlen, key_head, K, CHUNK, BLOCK_K, TMA
            )
        if MODE == FORWARD:
            states = (0, 0, 0)
        else:
            if SKIPS_ZEROS:  # see `Sequences.state_slots`; they go past the descriptor's end
                slots = tl.cast(length // CHUNK + 1, tl.int32)
                chunk_states += (head * slots * ROWS + left) * K
                places = ((start // CHUNK).to(tl.int32) + (MODE == BACKWARD), slots)
            else:
                slots = chunks
                chunk_states += (first_chunk * ROWS + left) * K
                places = (0, chunk_at(0, chunks, MODE))
            stored = describe(chunk_states, slots * ROWS - left, K, K, BLOCK_V, BLOCK_K, TMA)
            states = (stored, places[0], places[1])
        gains += first_chunk * (BLOCK_K if BY_CHANNEL else GAINS * CHUNK)
        is_split += first_chunk
        shrink = 1.0
        if MODE == FORWARD and DTYPE == tl.float16:
            shrink = fp16_state_scale(state)
            state *= shrink
        descriptors = (keys, (queries, values, matrices, gains, shrink), results, states)
        state = scan_chunks(
            state, chunks, descriptors, is_split, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES, BY_CHANNEL
        )
        if MODE == FORWARD and DTYPE == tl.float16:
            state *= reciprocal_power(shrink)
    return state


@triton.jit
def scan_program(
    program: tl.tensor,
    queries_and_keys: tl.tensor,
    prepared: tl.tensor,
    sizes: tl.tensor,
    source: tl.tensor,
    source_strides: tl.tensor,
    first_state: tl.tensor,
    state_strides: tl.tensor,
    result: tl.tensor,
    last_state: tl.tensor,
    chunk_states: tl.tensor,
    cu_seqlens: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    MODE: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    sequence = (program // (HV * BLOCKS)).to(tl.int64)
    head = (program // BLOCKS % HV).to(tl.int64)
    left = program % BLOCKS * BLOCK_V
    start, seqlen = sequence_span(cu_seqlens, sequence, sizes[0])

    column, channel = left + tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
    in_state = (column < V) & (channel < K)
    place = (sequence, head, column, channel)
    state = load_state(first_state, state_strides, place, in_state, K_CONTIGUOUS)

    # fmt: off
    state = scan_sequence(
        state, (sequence, start, seqlen), head, left, queries_and_keys, prepared, sizes,
        source, source_strides, result, chunk_states, cu_seqlens,
        H, HV, K, V, CHUNK, BLOCK_K, BLOCK_V, MODE, TMA, STAGES, BY_CHANNEL,
        cu_seqlens is not None and first_state is None,
    )
    # fmt: on

    if last_state is not None:
        last_state += (sequence * HV + head) * (K * V)
        tl.store(last_state + column + channel * V, state, in_state)
