"""The kernel: one block on each SM takes chunks in turn, and of each a key head's value heads."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import warpgroup
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import times
from gdn_ops._device.cute.threads import ThreadCoords, rematerialize, thread_coords
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import copy_cute
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import gates_cute as gates
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import levels_cute as levels
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import pairs_cute as pairs
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import scheduler_cute as scheduler
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import tokens_cute as tokens
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.copy_cute import Chunk
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import Block, power
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import (
    Addresses,
    Call,
    Sizes,
    Strides,
    Variant,
)


class Carried(NamedTuple):
    """What one chunk's turn leaves in registers for the next."""

    fields: cute.Tensor  # of its `Chunk`
    entry: cute.Tensor  # the lane's field of the table, for the chunk after that
    token: cute.Tensor
    by_residual: cute.Tensor  # do or dv against r, in two parts
    d_over_chunk: cute.Tensor


class Entered(NamedTuple):
    """A chunk that is ready for its levels."""

    gradients: levels.Sides  # the states' terms
    decays: Block
    others: Block  # see `decays_beside`
    exponents: tokens.Exponents


def _issue(product: Callable[..., cute.Tensor], *arguments: Any) -> cute.Tensor:
    warpgroup.fence()
    acc = product(*arguments)
    warpgroup.commit_group()
    return acc


def _open(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    chunk: Chunk,
    carried: Carried,
    store_row_gradients: Callable[[int], None],
) -> None:
    """The start of a chunk, whose two products hide the stores of dq and dk of the one before."""
    here = functools.partial(rematerialize, thread)
    ptx.cp_async_wait_all()
    smem.fence_and_sync()
    assign(
        carried.entry,
        scheduler.fetch_entry(call, here(), scheduler.next_item(variant, call, chunk)[0]),
    )
    assign(carried.token, tokens.fetch_token(variant, call, here(), chunk))
    across = _issue(pairs.issue_across, thread)
    store_row_gradients(0)
    by_residual = _issue(pairs.issue_readers, thread)
    store_row_gradients(1)
    tokens.copy_gates(variant, call, here(), chunk)
    warpgroup.wait_group(0)
    assign(carried.d_over_chunk, pairs.diagonal(here(), across))
    high, low = ptx.split(elements(by_residual), BFloat16, 2)
    assign(carried.by_residual, high + low)


def _enter(
    variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk, carried: Carried
) -> Entered:
    """A warp can queue only about eight WGMMAs, so the other work goes between them."""
    here, token = functools.partial(rematerialize, thread), tokens.Token.of(elements(carried.token))
    parameters = gates.fetch_parameters(variant, call, here(), chunk)
    d_state_term = _issue(pairs.issue_d_state, thread)
    factors = tokens.measure(variant, call, here(), chunk, token)
    parts = [elements(carried.by_residual, first, 16) for first in (0, 16)]
    d_pairs = _issue(pairs.issue_inverse, thread, parts)
    warpgroup.wait_group(1)
    largest = pairs.largest(elements(d_state_term))
    d_writes = _issue(pairs.issue_inverse, thread, ptx.split(elements(d_state_term), BFloat16, 1))
    ptx.cp_async_wait_all()
    cute.arch.sync_threads()

    d_reads = _issue(pairs.issue_state, thread)
    of_rows, of_beta = tokens.store_operands(variant, call, here(), chunk, token, factors)
    decays = gates.decays_of(variant, call, gates.load_gates(variant, here()), parameters)
    others, over_chunk = levels.decays_beside(decays)
    spanning = times(elements(carried.d_over_chunk), over_chunk)  # the term that every gate has
    ptx.store_shared(smem.parked(here()), spanning + factors, only_if=thread.lane & 3 == 0)
    warpgroup.wait_group(0)
    pairs.post_largest_pair(call, here(), d_pairs)
    smem.post_maximum(here(), smem.STATE_TERM, pairs.largest([*elements(d_reads), largest]))
    cute.arch.sync_threads()

    exponents = tokens.Exponents(of_rows, of_beta, pairs.pair_exponent(here(), of_rows, of_beta))
    pairs.store_pairs(call, here(), d_pairs, exponents.pairs)
    smem.fence_and_sync()
    terms = (elements(d_reads, 0, 32), elements(d_reads, 32), elements(d_writes))
    return Entered(levels.Sides._make(map(smem.block_of, terms)), decays, others, exponents)


def _finish(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    chunk: Chunk,
    entered: Entered,
    d_logs: Block,
) -> list[Float32]:
    """After the levels. Returns the l2norm's factors."""
    if variant.A_log is not None:
        words = gates.fetch_gates(variant, call, thread, chunk)
        parameters = gates.fetch_parameters(variant, call, thread, chunk)
    parked = ptx.load_shared(smem.parked(thread), Float32, 4)
    unscale, shrink = power(-sum(entered.exponents)), power(-entered.exponents.rows)
    for four in levels.finish_tokens(thread, entered.gradients, entered.decays, d_logs):
        for row, spanning in zip(d_logs, parked[:2], strict=True):
            row[four.start : four.stop] = [row[t] * shrink * unscale + spanning for t in four]
        if variant.A_log is None:
            gates.store_gate_gradients(variant, call, thread, chunk, d_logs, four)
    if variant.A_log is not None:
        smem.keep_order(thread)  # or this would wait for its loads too early
        d_raw = gates.through_activation(variant, call, thread, chunk, words, parameters, d_logs)
        for four in smem.FOURS:
            gates.store_gate_gradients(variant, call, thread, chunk, d_raw, four)
    return parked[2:]


def _take_chunk(variant: Variant, call: Call, thread: ThreadCoords, carried: Carried) -> None:
    here, chunk = functools.partial(rematerialize, thread), Chunk(*elements(carried.fields))
    beta = tokens.Token.of(elements(carried.token)).beta
    upcoming = scheduler.chunk_of(
        scheduler.next_item(variant, call, chunk), *elements(carried.entry)
    )
    upcoming = scheduler.first_busy(call, here(), upcoming, carried.fields)
    gradients, decays, others, exponents = entered = _enter(variant, call, thread, chunk, carried)

    scale = power(sum(exponents))
    scales = (scale * call.scale, -scale, power(exponents.rows + exponents.pairs))
    chores = copy_cute.copies(call, upcoming)
    chores.insert(-1, functools.partial(copy_cute.prefetch, variant, call, upcoming))
    d_logs = levels.descend(here, gradients, decays, others, scales, chores)
    smem.keep_order(thread)  # the loads below would rise into the levels, and spill
    inverse = copy_cute.fetch_inverse(call, upcoming, here())
    factors = _finish(variant, call, here(), chunk, entered, d_logs)
    copy_cute.store_inverse(inverse, here())

    def store_row_gradients(which: int) -> None:
        tokens.store_row_gradient(variant, call, here(), chunk, which, factors, exponents)
        if which == 0:
            tokens.copy_gate_gradients(variant, call, here(), chunk)
            tokens.store_beta_gradient(variant, call, here(), chunk, beta, exponents)

    _open(variant, call, thread, upcoming, carried, store_row_gradients)


def _begin(variant: Variant, call: Call, thread: ThreadCoords) -> Carried:
    counts = (len(Chunk._fields), 1, tokens.FETCHED_WORDS, 32)
    words = (cute.make_rmem_tensor(count, Int32) for count in counts)
    carried = Carried._make((*words, cute.make_rmem_tensor(2, Float32)))
    smem.zero_sparse_matrices(thread)
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    block, heads = Uint32(cute.arch.block_idx()[0]), Uint32(call.sizes.key_heads)
    index, key_head = Int32(block // heads), Int32(block % heads)
    item = (index, key_head, key_head * call.sizes.group)
    chunk = scheduler.chunk_of(item, *scheduler.fetch_entry(call, thread, index))
    chunk = scheduler.first_busy(call, thread, chunk, carried.fields)
    for copy in copy_cute.copies(call, chunk):
        copy(thread)
    copy_cute.store_inverse(copy_cute.fetch_inverse(call, chunk, thread), thread)
    _open(variant, call, thread, chunk, carried, lambda which: None)
    return carried


@cute.kernel
def gradients_kernel(variant: Constexpr, call: Call) -> None:
    thread = thread_coords()[0]
    carried = _begin(variant, call, thread)
    while cute.arch.vote_any_sync(carried.fields[0] < call.sizes.max_chunks):
        _take_chunk(variant, call, thread, carried)
    ptx.cp_async_wait_all()


@cute.jit
def _launch(
    variant: Constexpr,
    at: Addresses,
    sizes: Sizes,
    strides: Strides,
    scale: Float32,
    beta_scale: Float32,
    lower_bound: Float32,
    stream: Any,
) -> None:
    gradients_kernel(variant, Call(at, sizes, strides, scale, beta_scale, lower_bound)).launch(
        grid=(sizes.blocks, 1, 1),
        block=(smem.THREADS, 1, 1),
        smem=smem.SMEM_BYTES,
        stream=stream,
        min_blocks_per_mp=1,
        use_pdl=True,
    )


def compile_gradients(variant: Variant, options: str) -> Any:
    """Return a function of the fields of `Call` and a stream, all as plain numbers."""
    wide = Int64(0)
    call = Call(
        Addresses(*[wide] * len(Addresses._fields)),
        Sizes(*[Int32(0)] * len(Sizes._fields)),
        Strides(*[(wide, wide)] * len(Strides._fields)),
        *[Float32(0.0)] * 3,
    )
    return cute.compile(_launch, variant, *call, make_fake_stream(), options=options)
