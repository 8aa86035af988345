"""One program of a serial pass: a block of one head's state, through one sequence."""

import triton
import triton.language as tl

from gdn_ops._device.triton.sequences import first_chunk_index, sequence_span
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.delta_rule.chunked.prepare_triton import GAINS
from gdn_ops.delta_rule.chunked.runs_triton import FORWARD, REPLAY, scan_chunks
from gdn_ops.delta_rule.chunked.tiles_triton import open_window


@triton.jit
def open_head(
    x: tl.tensor,
    stride: tl.tensor,
    head_stride: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    head: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    x += (start * stride + head * head_stride) * STRIDE_UNIT
    return open_window(x, size, width, stride * STRIDE_UNIT, CHUNK, BLOCK, TMA)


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
    snapshots: tl.tensor,
    cu_seqlens: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Carry `state`, a head's columns from `left` on, through the sequence of `span`."""
    sequence, start, size = span
    q, q_stride, q_head_stride, k, k_stride, k_head_stride = queries_and_keys
    triangles, gains, is_split = prepared
    length, tokens, slots = sizes
    DTYPE: tl.constexpr = k.dtype.element_ty
    ROWS: tl.constexpr = (V + BV - 1) // BV * BV
    if size > 0:
        chunks = tl.cdiv(size, CHUNK)
        first_chunk = head * slots + first_chunk_index(cu_seqlens, sequence, start, length, CHUNK)
        key_head, width = head // (HV // H), V - left
        stride, head_stride = source_strides
        keys = open_head(k, k_stride, k_head_stride, start, size, key_head, K, CHUNK, BK, TMA)
        values = open_head(
            source + left, stride, head_stride, start, size, head, width, CHUNK, BV, TMA
        )
        triangles += (head * tokens + start) * (2 * CHUNK)
        matrices = open_window(triangles, size, 2 * CHUNK, 2 * CHUNK, CHUNK, CHUNK, TMA)
        result += (start * HV + head) * V + left
        results = open_window(result, size, width, HV * V, CHUNK, BV, TMA)
        if MODE == REPLAY:
            queries = 0
        else:
            queries = open_head(
                q, q_stride, q_head_stride, start, size, key_head, K, CHUNK, BK, TMA
            )
        if MODE == FORWARD:
            records = 0
        else:
            snapshots += (first_chunk * ROWS + left) * K
            records = open_window(snapshots, chunks * ROWS - left, K, K, BV, BK, TMA)
        gains += first_chunk * (GAINS * CHUNK)
        is_split += first_chunk
        windows = (keys, (queries, values, matrices, gains), results, records)
        state = scan_chunks(state, chunks, windows, is_split, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES)
    return state


@triton.jit
def scan_stream(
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
    snapshots: tl.tensor,
    cu_seqlens: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    MODE: tl.constexpr,
    KEY_CONTIGUOUS: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BV - 1) // BV
    sequence = (program // (HV * BLOCKS)).to(tl.int64)
    head = (program // BLOCKS % HV).to(tl.int64)
    left = program % BLOCKS * BV
    start, size = sequence_span(cu_seqlens, sequence, sizes[0])

    column, channel = left + tl.arange(0, BV)[:, None], tl.arange(0, BK)[None, :]
    in_state = (column < V) & (channel < K)
    if first_state is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        first_state += (sequence * state_strides[0] + head * state_strides[1]) * STRIDE_UNIT
        pitch = tl.cast(state_strides[2], tl.int64) * STRIDE_UNIT
        entry = column * pitch + channel if KEY_CONTIGUOUS else column + channel * pitch
        state = tl.load(first_state + entry, in_state, 0.0).to(tl.float32)

    # fmt: off
    state = scan_sequence(
        state, (sequence, start, size), head, left, queries_and_keys, prepared, sizes,
        source, source_strides, result, snapshots, cu_seqlens,
        H, HV, K, V, CHUNK, BK, BV, MODE, TMA, STAGES,
    )
    # fmt: on

    if last_state is not None:
        last_state += (sequence * HV + head) * (K * V)
        tl.store(last_state + column + channel * V, state, in_state)
