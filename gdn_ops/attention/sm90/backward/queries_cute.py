"""A consumer in a block of queries: it sums dq for 64 tokens of one head."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops.attention.sm90.backward import scheduler_cute as scheduler
from gdn_ops.attention.sm90.backward import smem_cute as smem
from gdn_ops.attention.sm90.backward import steps_cute as steps
from gdn_ops.attention.sm90.backward.epilogue_cute import Result, store_queries
from gdn_ops.attention.sm90.backward.producer_cute import term_address
from gdn_ops.attention.sm90.backward.scheduler_cute import Block, Matrix
from gdn_ops.attention.sm90.backward.smem_cute import D_OUTPUT, KEYS, QUERIES, VALUES
from gdn_ops.attention.sm90.backward.variant import TILE, Call, Variant
from gdn_ops.attention.sm90.softmax_cute import HALVES, half_of


class Registers(NamedTuple):
    d_q: cute.Tensor
    log2_sums: list[Float32]  # of the thread's two rows, like the rest
    deltas: list[Float32]
    last_keys: list[Int32]


def _registers(
    variant: Variant, call: Call, thread: ThreadCoords, block: Block, matrix: Matrix
) -> Registers:
    rows = [Matrix(matrix.first + first_row(thread) + 8 * half, matrix.head) for half in HALVES]

    def load(terms: Int64) -> list[Float32]:
        addresses = (term_address(variant, call, block, terms, row) for row in rows)
        return [ptx.load_global(address, Float32)[0] for address in addresses]

    last_keys = [cutlass.max(row.first, 0) + block.record.reach for row in rows]
    return Registers(
        steps.new_sum(variant), load(call.at.log2_sums), load(call.at.deltas), last_keys
    )


def _by_element(of_rows: list[Float32]) -> list[Float32]:
    return [of_rows[half_of(i)] for i in range(TILE // 2)]


def _iteration(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    registers: Registers,
    iteration: Int32,
    masked_from: Int32 | None,
) -> None:
    """v comes first and is released at once, since the ring may have only three places."""
    layout = smem.layout_of(variant, holds_keys=False)
    q, d_output = (
        smem.held_matrix(layout, thread, x, thread.warp_group) for x in (QUERIES, D_OUTPUT)
    )
    v = smem.wait_for_place(layout, thread, VALUES, iteration)
    d_probs = steps.issue_dots(variant, d_output, v.matrix)
    k = smem.wait_for_place(layout, thread, KEYS, iteration)
    scores = steps.issue_dots(variant, q, k.matrix)
    warpgroup.wait_group(1)
    ptx.arrive_as_warp(v.empty)
    warpgroup.wait_group(0)

    def is_visible(half: int, column: int) -> cutlass.Boolean:
        """Unsigned, a negative position lies beyond every key."""
        position = masked_from + 2 * (thread.lane & 3) + column
        return Uint32(position) <= Uint32(registers.last_keys[half])

    mask = None if masked_from is None else is_visible
    probs = steps.probabilities(call, scores, _by_element(registers.log2_sums), mask)
    d_scores = steps.score_gradients(probs, d_probs, _by_element(registers.deltas))
    steps.issue_sum(variant, registers.d_q, steps.rounded(variant, d_scores), k.matrix)
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(k.empty)


@cute.jit
def sum_dq(variant: Constexpr, call: Call, thread: ThreadCoords, block: Block) -> None:
    matrix = scheduler.held_queries(variant, block, thread.warp_group)
    stream = scheduler.key_stream(variant, block)
    registers = _registers(variant, call, thread, block, matrix)
    cute.arch.mbarrier_wait(smem.held_full(thread), 0)
    for iteration in cutlass.range(stream.masked, unroll=1):
        first = scheduler.streamed_keys(stream, iteration)
        _iteration(variant, call, thread, registers, iteration, first)
    for iteration in cutlass.range(stream.masked, stream.iterations, unroll=1):
        _iteration(variant, call, thread, registers, iteration, None)
    spare = smem.held_matrix(smem.layout_of(variant, False), thread, QUERIES, thread.warp_group)
    store_queries(variant, call, thread, block, Result(registers.d_q, call.scale, spare), matrix)
