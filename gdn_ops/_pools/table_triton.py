"""Turns a call's routing into a table on the device, which all other kernels of a prefill follow.

Checkpoints cut each sequence into *segments*, and the state is stored after every segment. There
are always N + M of them: a checkpoint that is skipped becomes an empty one, after all the others.

Only this kernel sees the caller's indices. In the table every slot lies in the pool or is NO_SLOT,
and every offset lies among the tokens, whatever they were.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._device.triton.sequences import clamp_cu_seqlen
from gdn_ops._pools.assertions_triton import assert_routing
from gdn_ops._pools.routing import Routing
from gdn_ops._runtime.replay import UNRECORDED, Launch

# A sequence of at most this many tokens, and no checkpoint, is *stepped* token by token. A chunk
# costs as much for one token as for 64.
MOST_STEPPED_TOKENS = 8
NO_SLOT = tl.constexpr(-1)

# The columns of `Table.records`: a sequence's ...
SOURCE = tl.constexpr(0)
FIRST_SEGMENT = tl.constexpr(1)
LAST_SEGMENT = tl.constexpr(2)
FIELDS = tl.constexpr(3)
STEP_FIELDS = tl.constexpr(4)


class Table(NamedTuple):
    """All int32."""

    cu_seqlens: Tensor  # [N + 1]: among the B * T tokens, even of a dense batch
    records: Tensor  # [N, FIELDS]
    chunked: Tensor  # [N + 1]: how many sequences are not stepped, and then which
    segment_cu_seqlens: Tensor  # [N + M + 1]
    targets: Tensor  # [N + M]: the slot that takes the state after a segment
    stepped: Tensor  # [N + M]: whether a segment is a stepped sequence
    steps: Tensor  # [N, STEP_FIELDS]: start, tokens if stepped or else -1, source, target


@triton.jit
def slot_or_none(index: tl.tensor, slots: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.where(wanted & (index >= 0) & (index < slots), index, NO_SLOT).to(tl.int32)


@triton.jit
def count_cuts_before(
    cuts: tl.tensor, count: tl.tensor, limit: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """How many cuts come before each `limit`. An equal one does if it lies before `row`."""
    total = tl.zeros(limit.shape, tl.int32)
    for other in tl.range(count, loop_unroll_factor=4):
        total += (tl.load(cuts + other) < tl.where(other < row, limit + 1, limit)).to(tl.int32)
    return total


@triton.jit(
    debug=True,
    do_not_specialize=["sequences", "requests", "length", "tokens", "slots"],
    do_not_specialize_on_alignment=list(Routing._fields),
)
def table_kernel(
    indices: tl.tensor,
    cu_seqlens: tl.tensor,
    sources: tl.tensor,
    fresh: tl.tensor,
    start_positions: tl.tensor,
    checkpoints: tl.tensor,
    cu_clamped: tl.tensor,
    records: tl.tensor,
    chunked: tl.tensor,
    segment_cu_seqlens: tl.tensor,
    targets: tl.tensor,
    stepped: tl.tensor,
    steps: tl.tensor,
    cuts: tl.tensor,
    sequences: tl.tensor,
    requests: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    MOST_STEPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    armed: tl.tensor,
) -> None:
    """One program builds it, so that a barrier lets each pass read what the one before it wrote.

    The others assert the routing meanwhile.
    """
    if tl.program_id(0) > 0:
        routing = (indices, cu_seqlens, sources, fresh, start_positions, checkpoints)
        if is_armed(armed):
            assert_routing(routing, tl.program_id(0) - 1, sequences, requests, length, slots)
        return
    lanes = tl.arange(0, BLOCK)
    for first in range(0, sequences + 1, BLOCK):
        n = first + lanes
        boundary = n * length if cu_seqlens is None else tl.load(cu_seqlens + n, n <= sequences)
        boundary = clamp_cu_seqlen(boundary, 0, tokens)
        tl.store(cu_clamped + n, boundary, n <= sequences)
        tl.store(segment_cu_seqlens + n, boundary, n == 0)
    tl.debug_barrier()

    if checkpoints is not None:
        # A cut is its sequence and its offset there in one number, so that cuts sort as segments.
        for first in range(0, requests, BLOCK):
            m = first + lanes
            owner = tl.load(checkpoints + 3 * m, m < requests, -1).to(tl.int64)
            taken = (owner >= 0) & (owner < sequences)
            offset = tl.load(checkpoints + 3 * m + 1, taken).to(tl.int64)
            if start_positions is not None:
                offset -= tl.load(start_positions + owner, taken)
            room = tl.load(cu_clamped + owner + 1, taken) - tl.load(cu_clamped + owner, taken)
            taken &= (offset > 0) & (offset <= room)
            taken &= slot_or_none(tl.load(checkpoints + 3 * m + 2, taken), slots, taken) >= 0
            cut = (tl.where(taken, owner, sequences) << 32) + tl.where(taken, offset, 0)
            tl.store(cuts + m, cut, m < requests)
        tl.debug_barrier()
        for first in range(0, requests, BLOCK):
            m = first + lanes
            given = m < requests
            cut = tl.load(cuts + m, given, 0)
            owner = cut >> 32
            segment = owner + count_cuts_before(cuts, requests, cut, m)
            segment_end = segment_cu_seqlens + segment + 1
            tl.store(segment_end, tl.load(cu_clamped + owner) + cut - (owner << 32), given)
            slot = tl.load(checkpoints + 3 * m + 2, given)
            tl.store(targets + segment, slot_or_none(slot, slots, owner < sequences), given)
            tl.store(stepped + segment, 0, given)

    listed = 0
    for first in range(0, sequences, BLOCK):
        n = first + lanes
        given = n < sequences
        end = tl.load(cu_clamped + n + 1, given)
        start = tl.load(cu_clamped + n, given)
        seqlen = end - start
        continues = given if fresh is None else tl.load(fresh + n, given) == 0
        source = slot_or_none(tl.load(sources + n, given), slots, continues)
        target = slot_or_none(tl.load(indices + n, given), slots, given)
        moves = (seqlen > 0) | (source != target)  # padding may name a slot that another writes
        first_segment, last_segment = n, n
        if checkpoints is not None:
            first_segment += count_cuts_before(cuts, requests, n.to(tl.int64) << 32, 0)
            last_segment += count_cuts_before(cuts, requests, (n + 1).to(tl.int64) << 32, 0)
        is_stepped = (seqlen <= MOST_STEPPED) & (first_segment == last_segment)

        record = records + n * FIELDS
        tl.store(record + SOURCE, tl.where(moves, source, NO_SLOT), given)
        tl.store(record + FIRST_SEGMENT, first_segment, given)
        tl.store(record + LAST_SEGMENT, last_segment, given)
        step = (start, tl.where(is_stepped & moves, tl.maximum(seqlen, 0), -1), source, target)
        for field in tl.static_range(STEP_FIELDS):
            tl.store(steps + n * STEP_FIELDS + field, step[field], given)
        tl.store(segment_cu_seqlens + last_segment + 1, end, given)
        tl.store(targets + last_segment, tl.where(moves, target, NO_SLOT), given)
        tl.store(stepped + last_segment, is_stepped, given)
        is_chunked = (given & ~is_stepped).to(tl.int32)
        tl.store(chunked + listed + tl.cumsum(is_chunked, 0), n, is_chunked != 0)
        listed += tl.sum(is_chunked, 0)
    tl.store(chunked, listed)


def _in_one_dtype(routing: Routing) -> Routing:
    """Dense, and with sources. A kernel for each mixture of dtypes could not all be warmed up."""
    routing = routing.with_sources()
    given = {name: x for name, x in routing.named().items() if x is not None}
    if any(x.dtype == torch.int64 for x in given.values()):
        given = {name: x if name == "fresh" else x.long() for name, x in given.items()}
    return routing._replace(**{name: x.contiguous() for name, x in given.items()})


def launch_table(
    routing: Routing, batch: Tensor, pool_size: int, launch: Launch = UNRECORDED
) -> Table:
    """`batch` is any `[B, T, ...]` input. There must be at least one sequence."""
    sequences = routing.indices.shape[0]
    requests = 0 if routing.checkpoints is None else routing.checkpoints.shape[0]
    segments = sequences + requests
    by_sequence = ((sequences + 1,), (sequences, FIELDS.value), (sequences + 1,))
    shapes = (
        *by_sequence,
        (segments + 1,),
        (segments,),
        (segments,),
        (sequences, STEP_FIELDS.value),
    )
    table = Table._make(launch.empty(batch, shape, torch.int32) for shape in shapes)
    cuts = None if routing.checkpoints is None else launch.empty(batch, (requests,), torch.int64)
    launch.triton(
        table_kernel,
        (1 + segments,),
        *_in_one_dtype(routing),
        *table,
        cuts,
        sequences,
        requests,
        batch.shape[1],
        batch.shape[0] * batch.shape[1],
        pool_size,
        MOST_STEPPED=MOST_STEPPED_TOKENS,
        BLOCK=256,
        num_warps=8,
        num_stages=1,
    )
    return table
