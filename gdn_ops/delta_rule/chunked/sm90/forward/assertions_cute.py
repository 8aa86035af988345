"""The planning kernel's assertions of a pooled call's routing, as in `_pools.assertions_triton`."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import device_assert, select
from gdn_ops._pools import assertions_triton as messages
from gdn_ops.delta_rule.chunked.sm90.forward.routes_cute import (
    given_checkpoint,
    given_source,
    given_target,
)
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import span_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import Call


def _route(call: Call, sequence: Int32) -> tuple[Int64, Int64]:
    """The slots that it reads and writes at its ends. Past the last sequence there are none."""
    exists = sequence < call.sizes.sequences
    sequence = select(exists, sequence, 0)
    source, target = given_source(call, sequence), given_target(call, sequence)
    moves = exists & ((span_of(call, sequence)[1] > 0) | (source != target))
    return select(moves, source, -1), select(moves, target, -1)


@cute.jit
def assert_routing(call: Call, row: Int32, tidx: Int32, threads: Constexpr) -> None:
    """Of sequence `row` and checkpoint `row`, where they exist. A whole block calls this."""
    sizes, slots = call.sizes, Int64(call.sizes.slots)
    # Nothing is asserted until all is loaded, so that the loads overlap.
    source, target = _route(call, row)
    positions = (call.at.start_positions, row, call.widths.start_positions)
    position = ptx.load_integer(*positions, row < sizes.sequences)
    own_owner, slot = Int64(-1), Int64(-1)
    if row < sizes.checkpoints:
        own_owner, _, slot = given_checkpoint(call, row)

    device_assert(target < slots, messages.SLOT_OUTSIDE.value)
    device_assert(source < slots, messages.SOURCE_OUTSIDE.value)
    device_assert(position >= 0, messages.POSITION_NEGATIVE.value)
    exists = (own_owner < Int64(sizes.sequences)) & (slot < slots)
    device_assert(exists, messages.CHECKPOINT_OUTSIDE.value)
    for other in cutlass.range(tidx, sizes.sequences, threads, unroll=1):
        written = select(other != row, _route(call, other)[1], -1)
        device_assert((target < 0) | (written != target), messages.SLOT_REPEATED.value)
        device_assert((source < 0) | (written != source), messages.SOURCE_WRITTEN.value)
    for m in cutlass.range(tidx, sizes.checkpoints, threads, unroll=1):
        owner, _, stored = given_checkpoint(call, m)
        is_repeat = (stored == target) | ((stored == slot) & (m != row))
        device_assert((stored < 0) | ~is_repeat, messages.CHECKPOINT_REPEATED.value)
        is_safe = (source < 0) | (stored != source) | (owner == Int64(row))
        device_assert(is_safe, messages.SOURCE_WRITTEN.value)
