"""The consumers in a block of keys, which compute the scores transposed: keys are their rows.

P and dS are then the left operands of the sums of dv and dk, and stay in registers. At head size
128 each consumer has 64 keys of its own. At 256 both have the same 64: one computes P and sums dv,
and passes P to the other, which computes dS and sums dk.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import (
    first_row,
    load_at_columns,
    matrix_address,
    store_fragment,
)
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, select
from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords, pingpong_arrive, pingpong_wait
from gdn_ops._device.cute.tiles import TILE_BYTES, make_accumulator, wgmma
from gdn_ops.attention.sm90.backward import scheduler_cute as scheduler
from gdn_ops.attention.sm90.backward import smem_cute as smem
from gdn_ops.attention.sm90.backward import steps_cute as steps
from gdn_ops.attention.sm90.backward.epilogue_cute import Result, add_to_dq, store_keys
from gdn_ops.attention.sm90.backward.scheduler_cute import Block, Matrix, QueryStream
from gdn_ops.attention.sm90.backward.smem_cute import D_OUTPUT, KEYS, QUERIES, VALUES
from gdn_ops.attention.sm90.backward.variant import CONSUMERS, TILE, Call, Variant
from gdn_ops.attention.sm90.softmax_cute import HALVES

HELD_STEPS = 8  # of 16 columns of k or v, which a wide consumer keeps in registers


class Work(NamedTuple):
    call: Call
    thread: ThreadCoords
    block: Block
    stream: QueryStream
    first_key: Int32  # of this consumer


def _start(variant: Variant, call: Call, thread: ThreadCoords, block: Block) -> Work:
    stream = scheduler.query_stream(variant, call, block)
    first_key = block.record.first + (0 if variant.is_wide else TILE * thread.warp_group)
    cute.arch.mbarrier_wait(smem.held_full(thread), 0)
    return Work(call, thread, block, stream, first_key)


def _held(variant: Variant, thread: ThreadCoords, tensor: int) -> Int32:
    index = 0 if variant.is_wide else thread.warp_group
    return smem.held_matrix(smem.layout_of(variant, True), thread, tensor, index)


def _queries(variant: Variant, work: Work, iteration: Int32) -> Matrix:
    return scheduler.streamed_queries(variant, work.call, work.block, work.stream, iteration)


def _mask(variant: Variant, work: Work, iteration: Int32) -> steps.IsVisible:
    own_query = _queries(variant, work, iteration).first + 2 * (work.thread.lane & 3)
    keys = (work.first_key + first_row(work.thread) + 8 * half for half in HALVES)
    hidden = [
        select(key < 0, Int32(TILE), key - work.block.record.reach - own_query) for key in keys
    ]
    return lambda half, column: hidden[half] <= column


def _store(variant: Variant, work: Work, total: cute.Tensor, of_keys: bool, spare: Int32) -> None:
    call = work.call
    tensor, factor = (call.at.d_k, call.scale) if of_keys else (call.at.d_v, Float32(1.0))
    result = Result(total, factor, spare)
    store_keys(variant, call, work.thread, work.block, result, tensor, work.first_key)


def _held_words(variant: Variant, thread: ThreadCoords, tensor: int) -> list[Int32]:
    """The MMAs are short of smem's bandwidth."""
    matrix = _held(variant, thread, tensor)
    return [
        x for step in range(HELD_STEPS) for x in ptx.ldmatrix(matrix_address(thread, matrix, step))
    ]


def _passed_probs(thread: ThreadCoords, buffer: Int32) -> list[Int32]:
    """The addresses of a thread's fragment, four elements at each."""
    own = buffer + 16 * (WARP * thread.warp + thread.lane)
    return [own + 16 * WARP_GROUP * i for i in range(TILE // 8)]


def _dv_iteration(
    variant: Variant,
    work: Work,
    d_v: cute.Tensor,
    words: list[Int32],
    iteration: Int32,
    is_masked: bool,
) -> None:
    """The buffer for P is free, because its reader has released the place that q has taken."""
    layout, thread = smem.layout_of(variant, True), work.thread
    q = smem.wait_for_place(layout, thread, QUERIES, iteration)
    scores = steps.issue_dots(variant, _held(variant, thread, KEYS), q.matrix, words)
    log2_sums = load_at_columns(thread, q.terms)
    mask = _mask(variant, work, iteration) if is_masked else None
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(q.empty)
    probs = steps.probabilities(work.call, scores, log2_sums, mask)
    exchange = smem.exchange_of(layout, thread, iteration)
    for i, address in enumerate(_passed_probs(thread, exchange.buffer)):
        ptx.store_shared(address, probs[4 * i : 4 * i + 4])
    ptx.arrive_as_warp(exchange.full)
    d_output = smem.wait_for_place(layout, thread, D_OUTPUT, iteration)
    steps.issue_sum(variant, d_v, steps.rounded(variant, probs), d_output.matrix)
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(d_output.empty)


@cute.jit
def sum_dv(variant: Constexpr, call: Call, thread: ThreadCoords, block: Block) -> None:
    work, d_v = _start(variant, call, thread, block), steps.new_sum(variant)
    words = _held_words(variant, thread, KEYS)
    for iteration in cutlass.range(work.stream.on_diagonal, unroll=1):
        _dv_iteration(variant, work, d_v, words, iteration, True)
    for iteration in cutlass.range(work.stream.on_diagonal, work.stream.iterations, unroll=1):
        _dv_iteration(variant, work, d_v, words, iteration, False)
    _store(variant, work, d_v, False, _held(variant, thread, KEYS))


def _dk_iteration(
    variant: Variant, thread: ThreadCoords, d_k: cute.Tensor, words: list[Int32], iteration: Int32
) -> None:
    layout = smem.layout_of(variant, True)
    d_output = smem.wait_for_place(layout, thread, D_OUTPUT, iteration)
    d_probs = steps.issue_dots(variant, _held(variant, thread, VALUES), d_output.matrix, words)
    deltas = load_at_columns(thread, d_output.terms)
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(d_output.empty)
    exchange = smem.exchange_of(layout, thread, iteration)
    cute.arch.mbarrier_wait(exchange.full, exchange.phase)
    addresses = _passed_probs(thread, exchange.buffer)
    probs = [x for address in addresses for x in ptx.load_shared(address, Float32, 4)]
    d_scores = steps.rounded(variant, steps.score_gradients(probs, d_probs, deltas))
    q = smem.wait_for_place(layout, thread, QUERIES, iteration)
    steps.issue_sum(variant, d_k, d_scores, q.matrix)
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(q.empty)


@cute.jit
def sum_dk(variant: Constexpr, call: Call, thread: ThreadCoords, block: Block) -> None:
    work, d_k = _start(variant, call, thread, block), steps.new_sum(variant)
    words = _held_words(variant, thread, VALUES)
    for iteration in cutlass.range(work.stream.iterations, unroll=1):
        _dk_iteration(variant, thread, d_k, words, iteration)
    _store(variant, work, d_k, True, _held(variant, thread, VALUES))


def _wait_for_d_scores(variant: Variant, thread: ThreadCoords, iteration: Int32) -> Int32:
    exchange = smem.exchange_of(smem.layout_of(variant, True), thread, iteration)
    cute.arch.mbarrier_wait(exchange.full, exchange.phase)
    return exchange.buffer


def _issue_dq(variant: Variant, thread: ThreadCoords, d_scores: Int32) -> cute.Tensor:
    """This consumer's half of the columns, over the keys of both."""
    d_q, layout = make_accumulator(), smem.layout_of(variant, True)
    options = {"transposed": False, "a_transposed": True}
    warpgroup.fence()
    for i in range(CONSUMERS):
        k = smem.held_matrix(layout, thread, KEYS, i) + thread.warp_group * TILE_BYTES
        tile = d_scores + i * TILE_BYTES
        wgmma(d_q, tile, k, ELEMENT_TYPES[variant.dtype], accumulate=i > 0, **options)
    warpgroup.commit_group()
    return d_q


def _add_dq(variant: Variant, work: Work, d_q: cute.Tensor, iteration: Int32) -> None:
    """That of iteration -1 is computed like any other, and put before the sequence."""
    first, head = _queries(variant, work, cutlass.max(iteration, 0))
    at = Matrix(select(iteration < 0, Int32(-TILE), first), head)
    staging = smem.dq_rows(smem.layout_of(variant, True), work.thread)
    add_to_dq(variant, work.call, work.thread, work.block, d_q, staging, at)


def _iteration(
    variant: Variant,
    work: Work,
    d_k: cute.Tensor,
    d_v: cute.Tensor,
    iteration: Int32,
    is_masked: bool,
) -> None:
    """dq lags an iteration, so that the consumers can take turns at the tensor cores.

    The other's dS of the last iteration also shows that it has read the buffer that is next.
    """
    layout, thread = smem.layout_of(variant, True), work.thread
    q = smem.wait_for_place(layout, thread, QUERIES, iteration)
    scores = steps.issue_dots(variant, _held(variant, thread, KEYS), q.matrix)
    d_output = smem.wait_for_place(layout, thread, D_OUTPUT, iteration)
    d_probs = steps.issue_dots(variant, _held(variant, thread, VALUES), d_output.matrix)
    log2_sums = load_at_columns(thread, q.terms)
    mask = _mask(variant, work, iteration) if is_masked else None
    warpgroup.wait_group(1)
    probs = steps.probabilities(work.call, scores, log2_sums, mask)
    if variant.adds_dq:
        pingpong_wait(thread)
    steps.issue_sum(variant, d_v, steps.rounded(variant, probs), d_output.matrix)
    deltas = load_at_columns(thread, d_output.terms)
    warpgroup.wait_group(1)
    d_scores = steps.rounded(variant, steps.score_gradients(probs, d_probs, deltas))
    if variant.adds_dq:
        earlier = _wait_for_d_scores(variant, thread, iteration - 1)
        exchange = smem.exchange_of(layout, thread, iteration)
        store_fragment(thread, exchange.buffer + thread.warp_group * TILE_BYTES, d_scores)
        ptx.fence_proxy_async()
        ptx.arrive_as_warp(exchange.full)
        d_q = _issue_dq(variant, thread, earlier)
        warpgroup.wait_group(1)
        ptx.arrive_as_warp(d_output.empty)
    steps.issue_sum(variant, d_k, d_scores, q.matrix)
    if variant.adds_dq:
        pingpong_arrive(thread)
    warpgroup.wait_group(1)
    if variant.adds_dq:
        _add_dq(variant, work, d_q, iteration - 1)
    else:
        ptx.arrive_as_warp(d_output.empty)
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(q.empty)


@cute.jit
def sum_dk_and_dv(variant: Constexpr, call: Call, thread: ThreadCoords, block: Block) -> None:
    work = _start(variant, call, thread, block)
    d_k, d_v = steps.new_sum(variant), steps.new_sum(variant)
    masked, iterations = work.stream.on_diagonal, work.stream.iterations
    if cutlass.const_expr(variant.adds_dq):  # the P of a key before the sequence may be infinite
        masked = select(work.first_key < 0, iterations, masked)
        if thread.warp_group == 1:
            pingpong_arrive(thread)
    for iteration in cutlass.range(masked, unroll=1):
        _iteration(variant, work, d_k, d_v, iteration, True)
    for iteration in cutlass.range(masked, iterations, unroll=1):
        _iteration(variant, work, d_k, d_v, iteration, False)
    if cutlass.const_expr(variant.adds_dq):
        if thread.warp_group == 0:  # no barrier is left waiting for an arrival
            pingpong_wait(thread)
        d_q = _issue_dq(variant, thread, _wait_for_d_scores(variant, thread, iterations - 1))
        warpgroup.wait_group(0)
        _add_dq(variant, work, d_q, iterations - 1)
    spare = _held(variant, thread, VALUES)
    _store(variant, work, d_k, True, spare)
    _store(variant, work, d_v, False, spare)
    if cutlass.const_expr(variant.adds_dq):
        cute.arch.cp_async_bulk_wait_group(0)
