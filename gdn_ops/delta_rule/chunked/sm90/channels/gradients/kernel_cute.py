"""The kernel: one block on each SM takes chunks in turn, and of each a key head's value heads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import warpgroup
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import ThreadCoords, rematerialize, thread_coords
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import copy_cute
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import gates_cute as gates
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import levels_cute as levels
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import pairs_cute as pairs
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import tokens_cute as tokens
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.copy_cute import Chunk, copies
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import power
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.table_triton import FIELDS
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
    by_residual: cute.Tensor
    d_over_chunk: cute.Tensor


def _fetch_entry(call: Call, thread: ThreadCoords, index: Int32) -> list[Int32]:
    """A lane loads one field. If all loaded the same, ptxas would wait to make it uniform."""
    address = call.at.table + 4 * (FIELDS.value * Int64(index) + Int64(thread.lane & 3))
    return ptx.load_global_or_zero(address, index < call.sizes.max_chunks, 1)


def _chunk_of(place: Sequence[Int32], entry: Int32) -> Chunk:
    fields = (Int32(cute.arch.shuffle_sync(entry, lane)) for lane in range(FIELDS.value))
    return Chunk(*place, *fields)


def _next_item(call: Call, chunk: Chunk) -> list[Int32]:
    """The block's next chunk index and key head, with its first value head."""
    sizes = call.sizes
    index, key_head = chunk.index + sizes.chunk_step, chunk.key_head + sizes.head_step
    wraps = key_head >= sizes.key_heads
    index, key_head = select(wraps, index + 1, index), key_head - select(wraps, sizes.key_heads, 0)
    return [index, key_head, key_head * sizes.group]


def _next_place(variant: Variant, call: Call, chunk: Chunk) -> list[Int32]:
    if not variant.is_grouped:
        return _next_item(call, chunk)
    beside = (chunk.index, chunk.key_head, chunk.head + 1)
    is_last = chunk.head + 1 == (chunk.key_head + 1) * call.sizes.group
    return [select(is_last, *x) for x in zip(_next_item(call, chunk), beside, strict=True)]


def _is_idle(call: Call, fields: cute.Tensor) -> Boolean:
    chunk = Chunk(*elements(fields))
    return cute.arch.vote_any_sync((chunk.tokens == 0) & (chunk.index < call.sizes.max_chunks))


@cute.jit
def _skip_idle(call: Call, thread: ThreadCoords, fields: cute.Tensor) -> None:
    while _is_idle(call, fields):
        place = _next_item(call, Chunk(*elements(fields)))
        assign(fields, _chunk_of(place, *_fetch_entry(call, thread, place[0])))


def _first_busy(call: Call, thread: ThreadCoords, chunk: Chunk, fields: cute.Tensor) -> Chunk:
    """From this one on. It is also left in `fields`. Past the last, it has no tokens."""
    assign(fields, chunk)
    _skip_idle(call, thread, fields)
    assign(fields, [ptx.uniform(x) for x in elements(fields)])
    return Chunk(*elements(fields))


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
    assign(carried.entry, _fetch_entry(call, here(), _next_place(variant, call, chunk)[0]))
    assign(carried.token, tokens.fetch_token(variant, call, here(), chunk))
    smem.keep_order(thread, "q")
    across = _issue(pairs.issue_across, thread)
    store_row_gradients(0)
    by_residual = _issue(pairs.issue_readers, thread)
    smem.keep_order(thread, "h")
    store_row_gradients(1)
    tokens.copy_gates(variant, call, here(), chunk)
    smem.keep_order(thread, "h")
    warpgroup.wait_group(0)
    assign(carried.d_over_chunk, pairs.diagonal(here(), across))
    assign(carried.by_residual, ptx.pack(elements(by_residual), BFloat16))


def _take_chunk(variant: Variant, call: Call, thread: ThreadCoords, carried: Carried) -> None:
    here, chunk = functools.partial(rematerialize, thread), Chunk(*elements(carried.fields))
    order = functools.partial(smem.keep_order, thread)
    token = tokens.Token.of(elements(carried.token))
    upcoming = _chunk_of(_next_place(variant, call, chunk), *elements(carried.entry))
    upcoming = _first_busy(call, here(), upcoming, carried.fields)
    parameters = gates.fetch_parameters(variant, call, here(), chunk)

    # A warp can queue only about eight WGMMAs, so the other work goes between them.
    d_state_term = _issue(pairs.issue_d_state, thread)
    factors = tokens.measure(variant, call, here(), chunk, token)
    d_pairs = _issue(pairs.issue_inverse, thread, elements(carried.by_residual))
    order("a")
    warpgroup.wait_group(1)
    largest = pairs.largest(elements(d_state_term))
    d_writes = _issue(pairs.issue_inverse, thread, ptx.pack(elements(d_state_term), BFloat16))
    ptx.cp_async_wait_all()
    cute.arch.sync_threads()
    d_reads = _issue(pairs.issue_state, thread)
    order("b")
    of_rows, of_beta = tokens.store_operands(variant, call, here(), chunk, token, factors)
    decays = gates.decays_of(variant, call, gates.load_gates(variant, here()), parameters)
    others, over_chunk = levels.decays_beside(decays)
    spanning = [x * y for x, y in zip(elements(carried.d_over_chunk), over_chunk, strict=True)]
    ptx.store_shared(smem.parked(here()), spanning + factors, only_if=thread.lane & 3 == 0)
    order("c")
    warpgroup.wait_group(0)
    pairs.post_largest_pair(call, here(), d_pairs)
    smem.post_maximum(here(), smem.STATE_TERM, pairs.largest([*elements(d_reads), largest]))
    cute.arch.sync_threads()
    exponents = tokens.Exponents(of_rows, of_beta, pairs.pair_exponent(here(), of_rows, of_beta))
    pairs.store_pairs(call, here(), d_pairs, exponents.pairs)
    smem.fence_and_sync()

    terms = (elements(d_reads, 0, 32), elements(d_reads, 32), elements(d_writes))
    gradients, scale = levels.Sides._make(map(smem.block_of, terms)), power(sum(exponents))
    scales = (scale * call.scale, -scale, power(exponents.rows + exponents.pairs))
    chores = [[copy] for copy in copies(call, upcoming)]
    chores[0].append(functools.partial(copy_cute.prefetch_inverse, call, upcoming))
    chores[4].append(functools.partial(copy_cute.prefetch_rows, variant, call, upcoming))
    d_logs = levels.descend(here, gradients, decays, others, scales, chores)
    order("e")
    if variant.A_log is not None:
        words = gates.fetch_gates(variant, call, here(), chunk)
        parameters = gates.fetch_parameters(variant, call, here(), chunk)
    parked = ptx.load_shared(smem.parked(here()), Float32, 4)
    unscale, shrink, now = power(-sum(exponents)), power(-exponents.rows), here()
    for four in levels.finish_tokens(now, gradients, decays, d_logs):
        for row, spanning in zip(d_logs, parked[:2], strict=True):
            row[four.start : four.stop] = [row[t] * shrink * unscale + spanning for t in four]
        if variant.A_log is None:
            gates.store_gate_gradients(variant, call, now, chunk, d_logs, four)
            order("s")
    if variant.A_log is not None:
        order("g")
        d_raw = gates.through_activation(variant, call, here(), chunk, words, parameters, d_logs)
        for four in smem.FOURS:
            gates.store_gate_gradients(variant, call, now, chunk, d_raw, four)

    def store_row_gradients(which: int) -> None:
        tokens.store_row_gradient(variant, call, here(), chunk, which, parked[2:], exponents)
        if which == 0:
            tokens.copy_gate_gradients(variant, call, here(), chunk)
            tokens.store_beta_gradient(variant, call, here(), chunk, token.beta, exponents)

    _open(variant, call, thread, upcoming, carried, store_row_gradients)


def _begin(variant: Variant, call: Call, thread: ThreadCoords) -> Carried:
    counts = (len(Chunk._fields), 1, tokens.FETCHED_WORDS, 16)
    words = (cute.make_rmem_tensor(count, Int32) for count in counts)
    carried = Carried._make((*words, cute.make_rmem_tensor(2, Float32)))
    smem.zero_sparse_matrices(thread)
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    block, heads = Uint32(cute.arch.block_idx()[0]), Uint32(call.sizes.key_heads)
    index, key_head = Int32(block // heads), Int32(block % heads)
    place = (index, key_head, key_head * call.sizes.group)
    chunk = _chunk_of(place, *_fetch_entry(call, thread, index))
    chunk = _first_busy(call, thread, chunk, carried.fields)
    for copy in copies(call, chunk):
        copy(thread)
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
