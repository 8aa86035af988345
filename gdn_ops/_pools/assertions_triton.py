"""Device-side assertions of slots, with the rules of `indices` and `Routing.check_values`.

A kernel that calls one needs `debug=True` and `is_armed`, and no wgmma, which any call serializes.
Each sequence is compared with all others by one program, so nothing is sorted or allocated.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.sequences import assert_cu_seqlens

SEARCH_BLOCK = tl.constexpr(128)

# The layers call `slots` what the functions call `indices`.
SLOT_OUTSIDE = tl.constexpr("slots or indices must lie in the pool, or be negative for padding")
SLOT_REPEATED = tl.constexpr("slots or indices must not name one slot twice")
SOURCE_OUTSIDE = tl.constexpr("sources must lie in the pool, or be negative for a zero state")
SOURCE_WRITTEN = tl.constexpr("sources must not name a slot that another sequence writes")
CHECKPOINT_OUTSIDE = tl.constexpr("checkpoints must name existing sequences and slots")
CHECKPOINT_REPEATED = tl.constexpr("checkpoints must not name a slot that is written otherwise")
POSITION_NEGATIVE = tl.constexpr("start_positions must not be negative")


@triton.jit
def _updated_slot(
    indices: tl.tensor,
    stride: tl.tensor,
    cu_seqlens: tl.tensor,
    n: tl.tensor,
    mask: tl.tensor,
    BYPASS_L1: tl.constexpr,
) -> tl.tensor:
    slot = tl.load(indices + n * stride, mask, -1, cache_modifier=".cg" if BYPASS_L1 else "")
    if cu_seqlens is not None:
        is_empty = tl.load(cu_seqlens + n, mask, 0) >= tl.load(cu_seqlens + n + 1, mask, 0)
        slot = tl.where(is_empty, -1, slot)
    return slot


@triton.jit
def assert_slots(
    indices: tl.tensor,
    stride: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    BYPASS_L1: tl.constexpr = False,
) -> None:
    """For an op that updates `pool[indices]` in place. Program n takes sequence n."""
    stride = tl.cast(stride, tl.int64)
    n = tl.program_id(0)
    if n < sequences:
        slot = _updated_slot(indices, stride, cu_seqlens, n, n < sequences, BYPASS_L1)
        tl.device_assert(slot < slots, SLOT_OUTSIDE)
        for first in range(0, n, SEARCH_BLOCK):
            others = first + tl.arange(0, SEARCH_BLOCK)
            taken = _updated_slot(indices, stride, cu_seqlens, others, others < n, BYPASS_L1)
            tl.device_assert((slot < 0) | (taken != slot), SLOT_REPEATED)


@triton.jit
def _seqlen(cu_seqlens: tl.tensor, length: tl.tensor, n: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if cu_seqlens is None:
        seqlen = tl.where(mask, length, 0)
    else:
        seqlen = tl.load(cu_seqlens + n + 1, mask, 0) - tl.load(cu_seqlens + n, mask, 0)
    return seqlen


@triton.jit
def _route(
    routing: tl.tuple, length: tl.tensor, n: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The slots that sequence n reads and writes at its ends; negative for none."""
    indices, cu_seqlens, sources, fresh, _, _ = routing
    source, target = tl.load(sources + n, mask, -1), tl.load(indices + n, mask, -1)
    if fresh is not None:
        source = tl.where(tl.load(fresh + n, mask, 0) != 0, -1, source)
    moves = (_seqlen(cu_seqlens, length, n, mask) > 0) | (source != target)
    return tl.where(moves, source, -1), tl.where(moves, target, -1)


@triton.jit
def _checkpoint(
    routing: tl.tuple, sequences: tl.tensor, length: tl.tensor, m: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence of row m, and its slot, which is negative if the row is skipped."""
    _, cu_seqlens, _, _, start_positions, checkpoints = routing
    owner = tl.load(checkpoints + 3 * m, mask, -1)
    exists = (owner >= 0) & (owner < sequences)
    offset = tl.load(checkpoints + 3 * m + 1, mask, 0).to(tl.int64)
    if start_positions is not None:
        offset -= tl.load(start_positions + owner, exists, 0)
    is_taken = (offset > 0) & (offset <= _seqlen(cu_seqlens, length, owner, exists))
    return owner, tl.where(is_taken, tl.load(checkpoints + 3 * m + 2, mask, -1), -1)


@triton.jit
def assert_routing(
    routing: tl.tuple,
    row: tl.tensor,
    sequences: tl.tensor,
    requests: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
) -> None:
    """Of sequence `row` and checkpoint `row`, where they exist. `routing` has sources."""
    _, cu_seqlens, _, _, start_positions, checkpoints = routing
    if cu_seqlens is not None:
        assert_cu_seqlens(cu_seqlens, sequences, length, row, sequences + requests)
    source, target = _route(routing, length, row, row < sequences)
    tl.device_assert(target < slots, SLOT_OUTSIDE)
    tl.device_assert(source < slots, SOURCE_OUTSIDE)
    for first in range(0, sequences, SEARCH_BLOCK):
        others = first + tl.arange(0, SEARCH_BLOCK)
        written = _route(routing, length, others, (others < sequences) & (others != row))[1]
        tl.device_assert((target < 0) | (written != target), SLOT_REPEATED)
        tl.device_assert((source < 0) | (written != source), SOURCE_WRITTEN)

    if start_positions is not None:
        position = tl.load(start_positions + row, row < sequences, 0)
        tl.device_assert(position >= 0, POSITION_NEGATIVE)
    if checkpoints is not None:
        owner, slot = _checkpoint(routing, sequences, length, row, row < requests)
        tl.device_assert((owner < sequences) & (slot < slots), CHECKPOINT_OUTSIDE)
        for first in range(0, requests, SEARCH_BLOCK):
            rows = first + tl.arange(0, SEARCH_BLOCK)
            owners, stored = _checkpoint(routing, sequences, length, rows, rows < requests)
            is_repeat = (stored == target) | ((stored == slot) & (rows != row))
            tl.device_assert((stored < 0) | ~is_repeat, CHECKPOINT_REPEATED)
            tl.device_assert((source < 0) | (stored != source) | (owners == row), SOURCE_WRITTEN)
