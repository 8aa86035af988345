"""The small kernels around the CuTe DSL one: a table of the chunks, and sums over them."""

import triton
import triton.language as tl

from gdn_ops._device.triton.sequences import locate_chunk, unowned_rows
from gdn_ops.delta_rule.chunked.tiles_triton import zero_rows

# For each chunk index: its first token, its tokens (0 if it is idle), and the slots of the state
# before it and of the gradient after it (-1 for zeros).
FIELDS = tl.constexpr(4)
SUMMED_AT_ONCE = tl.constexpr(128)


@triton.jit(
    do_not_specialize=["sequences", "length"], do_not_specialize_on_alignment=["cu_seqlens"]
)
def chunk_table_kernel(
    table: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    SKIPS_ZEROS: tl.constexpr,
    D_SKIPS_ZEROS: tl.constexpr,
) -> None:
    """It also zeroes the gradients of the rows outside the sequences."""
    index = tl.program_id(0)
    _, start, seqlen, position = locate_chunk(cu_seqlens, index, sequences, length, CHUNK)
    top, left = (start + position).to(tl.int32), seqlen - position
    slot, d_slot = index, index
    if SKIPS_ZEROS:
        slot = tl.where(position > 0, top // CHUNK, -1)
    if D_SKIPS_ZEROS:
        d_slot = tl.where(left > CHUNK, top // CHUNK + 1, -1)
    fields = (top, tl.minimum(tl.maximum(left, 0), CHUNK), slot, d_slot)
    for field in tl.static_range(FIELDS):
        tl.store(table + index.to(tl.int64) * FIELDS + field, fields[field])
    if cu_seqlens is not None:
        rows, unowned, any_unowned = unowned_rows(cu_seqlens, index, sequences, length, CHUNK)
        if any_unowned:
            zero_rows(d_q + rows * (H * K), unowned, H * K)
            zero_rows(d_k + rows * (H * K), unowned, H * K)
            zero_rows(d_g + rows * (HV * K), unowned, HV * K)
            for head in range(HV):
                tl.store(d_beta + rows * HV + head, 0.0, unowned)


@triton.jit(do_not_specialize=["max_chunks"])
def sum_parameters_kernel(
    table: tl.tensor,
    d_parameters: tl.tensor,
    d_A_log: tl.tensor,
    d_dt_bias: tl.tensor,
    max_chunks: tl.tensor,
    HV: tl.constexpr,
    K: tl.constexpr,
) -> None:
    head, kind, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, K)
    d_parameters += (2 * head + kind) * K + channel[None, :]
    sums = tl.zeros([SUMMED_AT_ONCE, K], tl.float32)
    for first in range(0, max_chunks, SUMMED_AT_ONCE):
        index = (first + tl.arange(0, SUMMED_AT_ONCE)[:, None]).to(tl.int64)
        tokens = tl.load(table + index * FIELDS + 1, index < max_chunks, 0)
        sums += tl.load(d_parameters + index * (2 * HV * K), tokens > 0, 0.0)
    totals = tl.sum(sums, 0)
    if kind == 0:
        tl.store(d_A_log + head, tl.sum(totals))
    elif d_dt_bias is not None:
        tl.store(d_dt_bias + head * K + channel, totals)
