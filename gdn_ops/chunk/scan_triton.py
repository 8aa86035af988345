"""The serial pass: carries each head's state, or its gradient, through a sequence's chunks."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime.launch import STRIDE_UNIT, allow_device_descriptors
from gdn_ops._runtime.sequences import Sequences, first_chunk_slot, sequence_span
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.layout import head_strides, state_layout
from gdn_ops.chunk.plan import Plan
from gdn_ops.chunk.prepare_triton import GAINS, Prepared
from gdn_ops.chunk.steps_triton import backward_step, forward_step
from gdn_ops.chunk.tiles_triton import open_window, store_tile

# What a scan does:            it reads   and writes
FORWARD = tl.constexpr(0)  #   v          o
REPLAY = tl.constexpr(1)  #    v          u, and a snapshot of the state before each chunk
BACKWARD = tl.constexpr(2)  #  do         dv, and a snapshot of the gradient after each chunk


@triton.jit
def chunk_at(step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return chunks - 1 - step if MODE == BACKWARD else step


@triton.jit
def end_of_run(
    summary: tl.tensor, step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """The first step from `step` on whose chunk is not of the kind SPLIT, or else `chunks`."""
    end = chunks
    while step < end:
        steps = step + tl.arange(0, 512)
        split = tl.load(summary + chunk_at(steps, chunks, MODE) * 2 + 1, steps < chunks, 0.0)
        end = tl.min(tl.where((split != 0) != SPLIT, tl.minimum(steps, chunks), chunks), 0)
        step += 512
    return end


@triton.jit
def scan_run(
    state: tl.tensor,
    steps: tl.tensor,
    windows: tl.tensor,
    summary: tl.tensor,
    DTYPE: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    MODE: tl.constexpr,
    USE_TMA: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """Steps whose chunks are all split, or all not. One loop for both could not be pipelined."""
    first, end, chunks = steps
    sources, results, snapshots = windows
    next_decay = tl.load(summary + chunk_at(first, chunks, MODE) * 2, first < end, 0.0)
    for step in tl.range(first, end, num_stages=STAGES):
        # Triton pipelines no scalar load, so this one is issued a chunk early.
        decay = next_decay
        next_decay = tl.load(summary + chunk_at(step + 1, chunks, MODE) * 2, step + 1 < end, 0.0)
        chunk = chunk_at(step, chunks, MODE)
        if MODE != FORWARD:
            store_tile(snapshots, chunk * STATE_ROWS, state.to(DTYPE), USE_TMA)
        if MODE == BACKWARD:
            state, result = backward_step(state, sources, chunk, decay, CHUNK, USE_TMA, SPLIT)
        else:
            state, result = forward_step(
                state, sources, chunk, decay, CHUNK, USE_TMA, SPLIT, MODE == FORWARD
            )
        store_tile(results, chunk * CHUNK, tl.trans(result.to(DTYPE)), USE_TMA)
    return state


@triton.jit(
    do_not_specialize=["sequences", "length", "tokens", "slots"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    source: tl.tensor,
    first_state: tl.tensor,
    inverse: tl.tensor,
    scores: tl.tensor,
    gains: tl.tensor,
    summary: tl.tensor,
    result: tl.tensor,
    last_state: tl.tensor,
    snapshots: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    source_stride: tl.tensor,
    source_head_stride: tl.tensor,
    state_stride: tl.tensor,
    state_head_stride: tl.tensor,
    state_row_stride: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    MODE: tl.constexpr,
    KEY_CONTIGUOUS: tl.constexpr,
    USE_TMA: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    BLOCKS: tl.constexpr = (V + BV - 1) // BV
    ROWS: tl.constexpr = BLOCKS * BV
    sequence = (tl.program_id(0) // (HV * BLOCKS)).to(tl.int64)
    head = (tl.program_id(0) // BLOCKS % HV).to(tl.int64)
    first_column = tl.program_id(0) % BLOCKS * BV
    start, size = sequence_span(cu_seqlens, sequence, length)

    column, channel = first_column + tl.arange(0, BV)[:, None], tl.arange(0, BK)[None, :]
    in_state = (column < V) & (channel < K)
    if first_state is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        first_state += (sequence * state_stride + head * state_head_stride) * STRIDE_UNIT
        pitch = tl.cast(state_row_stride, tl.int64) * STRIDE_UNIT
        entry = column * pitch + channel if KEY_CONTIGUOUS else column + channel * pitch
        state = tl.load(first_state + entry, in_state, 0.0).to(tl.float32)

    if size > 0:
        chunks = tl.cdiv(size, CHUNK)
        first_chunk = head * slots + first_chunk_slot(cu_seqlens, sequence, start, length, CHUNK)
        key_head, width = head // (HV // H), V - first_column
        q += (start * q_stride + key_head * q_head_stride) * STRIDE_UNIT
        k += (start * k_stride + key_head * k_head_stride) * STRIDE_UNIT
        source += (start * source_stride + head * source_head_stride) * STRIDE_UNIT + first_column
        result += (start * HV + head) * V + first_column
        triangle = (head * tokens + start) * CHUNK
        keys = open_window(k, size, K, k_stride * STRIDE_UNIT, CHUNK, BK, USE_TMA)
        values = open_window(source, size, width, source_stride * STRIDE_UNIT, CHUNK, BV, USE_TMA)
        inverses = open_window(inverse + triangle, size, CHUNK, CHUNK, CHUNK, CHUNK, USE_TMA)
        results = open_window(result, size, width, HV * V, CHUNK, BV, USE_TMA)
        if MODE == REPLAY:
            queries, score_rows = 0, 0
        else:
            queries = open_window(q, size, K, q_stride * STRIDE_UNIT, CHUNK, BK, USE_TMA)
            score_rows = open_window(scores + triangle, size, CHUNK, CHUNK, CHUNK, CHUNK, USE_TMA)
        if MODE == FORWARD:
            records = 0
        else:
            snapshots += (first_chunk * ROWS + first_column) * K
            records = open_window(snapshots, chunks * ROWS - first_column, K, K, BV, BK, USE_TMA)
        gains += first_chunk * (GAINS * CHUNK)
        gain_rows = open_window(gains, chunks * GAINS, CHUNK, CHUNK, 1, CHUNK, USE_TMA)
        windows = ((queries, keys, values, inverses, score_rows, gain_rows), results, records)
        summary += first_chunk * 2

        if DTYPE == tl.float32:
            run = (0, chunks, chunks)
            state = scan_run(
                state, run, windows, summary, DTYPE, ROWS, CHUNK, MODE, USE_TMA, STAGES, False
            )
        else:
            step = 0
            while step < chunks:
                middle = end_of_run(summary, step, chunks, MODE, False)
                plain = (step, middle, chunks)
                state = scan_run(
                    state, plain, windows, summary, DTYPE, ROWS, CHUNK, MODE, USE_TMA, STAGES, False
                )
                step = end_of_run(summary, middle, chunks, MODE, True)
                split = (middle, step, chunks)
                state = scan_run(
                    state, split, windows, summary, DTYPE, ROWS, CHUNK, MODE, USE_TMA, 1, True
                )

    if last_state is not None:
        last_state += (sequence * HV + head) * (K * V)
        tl.store(last_state + column + channel * V, state, in_state)


def launch_scan(
    mode: int,
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    prepared: Prepared,
    result: Tensor,
    last_state: Tensor | None,
) -> Tensor | None:
    """Scan `call.v` from `call.initial_state`. Return the snapshots, `[HV, slots, padded V, K]`."""
    slots, snapshots = sequences.chunk_slots(plan.chunk), None
    if mode != FORWARD.value:
        rows = plan.value_blocks * plan.value_block
        snapshots = call.k.new_empty(plan.value_heads, slots, rows, plan.key_dim)
    state, state_strides, key_contiguous = state_layout(call.initial_state)
    allow_device_descriptors()
    wrap_triton(scan_kernel)[(sequences.number * plan.value_heads * plan.value_blocks,)](
        call.q,
        call.k,
        call.v,
        state,
        *prepared,
        result,
        last_state,
        snapshots,
        *sequences,
        call.k.shape[0],
        slots,
        *head_strides(call.q),
        *head_strides(call.k),
        *head_strides(call.v),
        *state_strides,
        **plan.constants,
        BK=plan.key_block,
        BV=plan.value_block,
        MODE=mode,
        KEY_CONTIGUOUS=key_contiguous,
        USE_TMA=plan.use_tma,
        STAGES=plan.scan_stages,
        num_warps=plan.scan_warps,
        num_stages=1,
    )
    return snapshots
