"""The backward's tasks: each sequence whole, or cut into segments if that keeps more SMs busy.

A sequence gets a share of the segments that equals its share of the chunks. Segmented sequences
come first in the table, so that a task's place is also that of its scratch states. The others
follow from the longest down, since blocks start in order and the short ones fill the gaps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.sequences import (
    Sequences,
    first_chunk_index,
    locate_chunk,
    sequence_span,
    unowned_rows,
)
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.tiles_triton import zero_rows

SHORTEST_SEGMENT = tl.constexpr(4)  # chunks; shorter ones cost more to chain than they save

# A task's int32 fields: its first token, its tokens, its first chunk index, its sequence, its place
# among that sequence's tasks, and their number, which is 0 in an unused record.
TASK_FIELDS = tl.constexpr(8)
COUNT = tl.constexpr(5)
CHUNK_FIELDS = tl.constexpr(2)  # of a chunk index: its first token, and the tokens from there on
BLOCK = tl.constexpr(256)


@triton.jit
def chunks_of_sequences(
    cu_seqlens: tl.tensor,
    first: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """BLOCK numbers of sequences, and their chunks."""
    numbers = first + tl.arange(0, BLOCK)
    size = sequence_span(cu_seqlens, tl.minimum(numbers, sequences - 1), length)[1]
    return numbers, tl.where(numbers < sequences, tl.cdiv(size, CHUNK), 0)


@triton.jit
def divide(chunks: tl.tensor, total: tl.tensor, segments: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The chunks of each of a sequence's tasks but the last, and the number of tasks."""
    share = (chunks.to(tl.int64) * segments // tl.maximum(total, 1)).to(tl.int32)
    most = tl.maximum(tl.minimum(share, chunks // SHORTEST_SEGMENT), 1)
    each = tl.maximum(tl.cdiv(chunks, most), 1)
    return each, tl.maximum(tl.cdiv(chunks, each), 1)


@triton.jit(
    do_not_specialize=["sequences", "length", "segments"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def plan_backward_kernel(
    tasks: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    places: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    segments: tl.tensor,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program has the sequence of its number, if any, that chunk index and that block of rows."""
    sequence = tl.program_id(0)
    if cu_seqlens is not None:
        rows, unowned, any_unowned = unowned_rows(cu_seqlens, sequence, sequences, length, CHUNK)
        if any_unowned:
            zero_rows(d_q + rows * WIDTH, unowned, WIDTH)
            zero_rows(d_k + rows * WIDTH, unowned, WIDTH)
            zero_rows(d_v + rows * VALUE_WIDTH, unowned, VALUE_WIDTH)
    _owner, origin, seqlen, position = locate_chunk(cu_seqlens, sequence, sequences, length, CHUNK)
    tl.store(places + sequence * CHUNK_FIELDS, origin + position)
    tl.store(places + sequence * CHUNK_FIELDS + 1, seqlen - position)
    if sequence >= sequences:
        return
    total = tl.cast(0, tl.int64)
    for first in range(0, sequences, BLOCK):
        _, others = chunks_of_sequences(cu_seqlens, first, sequences, length, CHUNK)
        total += tl.sum(others.to(tl.int64))

    start, size = sequence_span(cu_seqlens, sequence, length)
    chunks = tl.cdiv(size, CHUNK)
    place, used = 0, 0
    for first in range(0, sequences, BLOCK):
        numbers, others = chunks_of_sequences(cu_seqlens, first, sequences, length, CHUNK)
        counts = tl.where(numbers < sequences, divide(others, total, segments)[1], 0)
        precedes = (others > chunks) | ((others == chunks) & (numbers < sequence))
        place += tl.sum(tl.where(precedes, counts, 0))
        used += tl.sum(counts)

    each, count = divide(chunks, total, segments)
    chunk_index = first_chunk_index(cu_seqlens, sequence, start, length, CHUNK)
    index = tl.arange(0, BLOCK)
    record, top = tasks + (place + index) * TASK_FIELDS, index * each * CHUNK
    tokens = tl.minimum(size - top, each * CHUNK)
    fields = (start + top, tokens, chunk_index + index * each, sequence, index, count)
    for field in tl.static_range(COUNT + 1):
        tl.store(record + field, fields[field], index < count)
    if sequence == 0:
        unused = used + index
        tl.store(tasks + unused * TASK_FIELDS + COUNT, 0, unused < sequences + segments)


def segments_for(sequences: Sequences, plan: Plan, sm_count: int) -> int:
    """How many there may be: one for each SM of a key head, or none."""
    # The cap keeps empty sequences from adding scratch, and each M within the snapshots' room.
    chunks = min(sequences.max_chunks(plan.chunk), 2 * sequences.state_slots(plan.chunk, None))
    most = min(sm_count // plan.key_heads, chunks // SHORTEST_SEGMENT.value, BLOCK.value)
    shared_by = sequences.number if sequences.cu_seqlens is None else 1
    return most if most >= 2 * shared_by else 0


def launch_plan(
    sequences: Sequences, plan: Plan, segments: int, gradients: list[Tensor], launch: Launch
) -> tuple[Tensor, Tensor]:
    """Return the tables of tasks and of chunks.

    `gradients` are dq, dk and dv, whose rows that no sequence owns are zeroed.
    """
    max_chunks = sequences.max_chunks(plan.chunk)
    tasks = launch.empty(
        gradients[0], (sequences.number + segments, TASK_FIELDS.value), torch.int32
    )
    chunks = launch.empty(tasks, (max_chunks, CHUNK_FIELDS.value))
    launch.triton(
        plan_backward_kernel,
        (max_chunks,),
        tasks,
        *gradients,
        chunks,
        *sequences,
        segments,
        WIDTH=plan.key_heads * plan.key_dim,
        VALUE_WIDTH=plan.value_heads * plan.value_dim,
        CHUNK=plan.chunk,
        num_warps=4,
    )
    return tasks, chunks
