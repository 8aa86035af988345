"""The kernel: one block on each SM takes chunks in turn, and of each a key head's value heads."""

import functools
from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import warpgroup
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import ThreadCoords, rematerialize, thread_coords
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import gates_cute as gates
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import levels_cute as levels
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import pairs_cute as pairs
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import tokens_cute as tokens
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.copy_cute import Chunk, copies, prefetch
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import power
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.table_triton import FIELDS
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import (
    Addresses,
    Call,
    Sizes,
    Strides,
    Variant,
)
import os

PARTS = int(os.environ.get("PARTS", 1))


def _fetch(call: Call, index: Int32, key_head: Int32, head: Int32) -> Chunk:
    address, exists = call.at.table + 4 * FIELDS.value * Int64(index), index < call.sizes.max_chunks
    return Chunk(index, key_head, head, *ptx.load_global_or_zero(address, exists))


def _fetch_next_item(call: Call, chunk: Chunk) -> Chunk:
    """The block's next chunk and key head, with its first value head."""
    sizes = call.sizes
    index, key_head = chunk.index + sizes.chunk_step, chunk.key_head + sizes.head_step
    wraps = key_head >= sizes.key_heads
    index, key_head = select(wraps, index + 1, index), key_head - select(wraps, sizes.key_heads, 0)
    return _fetch(call, index, key_head, key_head * sizes.group)


def _fetch_next(variant: Variant, call: Call, chunk: Chunk) -> Chunk:
    upcoming = _fetch_next_item(call, chunk)
    if not variant.is_grouped:
        return upcoming
    beside = chunk._replace(head=chunk.head + 1)
    is_last = beside.head == (chunk.key_head + 1) * call.sizes.group
    return Chunk._make(select(is_last, *x) for x in zip(upcoming, beside, strict=True))


@cute.jit
def _skip_idle(call: Call, fields: cute.Tensor) -> None:
    """`fields` are a `Chunk`'s. Past the last one, it has no tokens."""
    while cute.arch.vote_any_sync((fields[4] == 0) & (fields[0] < call.sizes.max_chunks)):
        assign(fields, _fetch_next_item(call, Chunk(*elements(fields))))


def _settle(call: Call, chunk: Chunk, fields: cute.Tensor) -> Chunk:
    assign(fields, chunk)
    _skip_idle(call, fields)
    assign(fields, [ptx.uniform(x) for x in elements(fields)])
    return Chunk(*elements(fields))


def _issue(*products: Callable[[], cute.Tensor]) -> list[cute.Tensor]:
    warpgroup.fence()
    accumulators = [product() for product in products]
    warpgroup.commit_group()
    return accumulators


def _take_chunk(
    variant: Variant, call: Call, thread: ThreadCoords, fields: cute.Tensor, fetched: cute.Tensor
) -> None:
    """It is in smem and in `fetched`. This leaves the next one there, and in `fields`."""
    here, chunk = functools.partial(rematerialize, thread), Chunk(*elements(fields))
    token, upcoming = tokens.Token.of(elements(fetched)), _fetch_next(variant, call, chunk)
    raw = gates.fetch_gates(variant, call, here(), chunk)

    # A warp can queue only about eight WGMMAs, so the other work goes between them.
    across, by_residual = _issue(
        lambda: pairs.issue_across(thread), lambda: pairs.issue_readers(thread)
    )
    factors = tokens.measure(variant, call, here(), chunk, token)
    (d_state_term,) = _issue(lambda: pairs.issue_d_state(thread))
    cute.arch.sync_threads()
    warpgroup.wait_group(1)
    d_over_chunk = pairs.diagonal(here(), across)
    words = ptx.split(elements(by_residual), BFloat16, PARTS)
    (d_pairs,) = _issue(lambda: pairs.issue_inverse(thread, words))
    of_rows, of_beta = tokens.store_operands(variant, call, here(), chunk, token, factors)
    warpgroup.wait_group(0)
    (d_reads,) = _issue(lambda: pairs.issue_state(thread))
    largest = pairs.largest(elements(d_state_term))
    words = ptx.split(elements(d_state_term), BFloat16, PARTS)
    pairs.post_largest_pair(call, here(), d_pairs)
    (d_writes,) = _issue(lambda: pairs.issue_inverse(thread, words))
    decays = gates.decays_of(variant, call, raw)
    warpgroup.wait_group(1)
    smem.post_maximum(here(), smem.STATE_TERM, pairs.largest([*elements(d_reads), largest]))
    warpgroup.wait_group(0)
    cute.arch.sync_threads()
    exponents = tokens.Exponents(of_rows, of_beta, pairs.pair_exponent(here(), of_rows, of_beta))
    pairs.store_pairs(call, here(), d_pairs, exponents.pairs)
    upcoming = _settle(call, upcoming, fields)
    smem.fence_and_sync()
    prefetch(variant, call, here(), upcoming)

    terms = (elements(d_reads, 0, 32), elements(d_reads, 32), elements(d_writes))
    gradients, scale = levels.Sides._make(map(smem.block_of, terms)), power(sum(exponents))
    scales = (scale * call.scale, -scale, power(exponents.rows + exponents.pairs))
    d_logs, over_chunk = levels.descend(here, gradients, decays, scales, copies(call, upcoming))
    again = None if variant.A_log is None else gates.fetch_gates(variant, call, here(), chunk)
    levels.finish_tokens(here(), gradients, decays, d_logs)
    ptx.cp_async_wait_all()
    smem.fence_and_sync()

    assign(fetched, tokens.fetch_token(variant, call, here(), upcoming))
    unscale, shrink = power(-sum(exponents)), power(-exponents.rows)
    d_gates = [
        [x * shrink * unscale + gradient * decay for x in row]
        for row, gradient, decay in zip(d_logs, d_over_chunk, over_chunk, strict=True)
    ]
    gates.store_gate_gradients(variant, call, here(), chunk, again, d_gates)
    tokens.store_row_gradients(variant, call, here(), chunk, factors, exponents)
    tokens.store_beta_gradient(variant, call, here(), chunk, token.beta, exponents)


def _begin(
    variant: Variant, call: Call, thread: ThreadCoords, fields: cute.Tensor, fetched: cute.Tensor
) -> None:
    smem.zero_sparse_matrices(thread)
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    block, heads = Uint32(cute.arch.block_idx()[0]), Uint32(call.sizes.key_heads)
    index, key_head = Int32(block // heads), Int32(block % heads)
    chunk = _settle(call, _fetch(call, index, key_head, key_head * call.sizes.group), fields)
    assign(fetched, tokens.fetch_token(variant, call, thread, chunk))
    for copy in copies(call, chunk):
        copy(thread)
    ptx.cp_async_wait_all()
    smem.fence_and_sync()


@cute.kernel
def gradients_kernel(variant: Constexpr, call: Call) -> None:
    thread, fields = thread_coords()[0], cute.make_rmem_tensor(len(Chunk._fields), Int32)
    fetched = cute.make_rmem_tensor(tokens.FETCHED_WORDS, Int32)
    _begin(variant, call, thread, fields, fetched)
    while cute.arch.vote_any_sync(fields[0] < call.sizes.max_chunks):
        _take_chunk(variant, call, thread, fields, fetched)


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
