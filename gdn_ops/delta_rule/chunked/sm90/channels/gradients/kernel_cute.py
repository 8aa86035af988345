"""The kernel: one block on each SM takes chunks in turn, and of each a key head's value heads."""

import functools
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


def _fetch(call: Call, index: Int32, key_head: Int32, head: Int32) -> Chunk:
    address, exists = call.at.table + 4 * FIELDS.value * Int64(index), index < call.sizes.max_chunks
    return Chunk(index, key_head, head, *ptx.load_global_or_zero(address, exists))


def _fetch_item(call: Call, index: Int32, key_head: Int32) -> Chunk:
    """The first value head of this key head, which may count on into later chunks."""
    sizes, heads = call.sizes, Uint32(call.sizes.key_heads)
    index, key_head = index + Int32(Uint32(key_head) // heads), Int32(Uint32(key_head) % heads)
    return _fetch(call, index, key_head, key_head * Int32(Uint32(sizes.value_heads) // heads))


def _fetch_next(variant: Variant, call: Call, chunk: Chunk) -> Chunk:
    sizes = call.sizes
    if not variant.is_grouped:
        return _fetch_item(call, chunk.index, chunk.key_head + sizes.blocks)
    is_last = (chunk.head + 1) * sizes.key_heads == (chunk.key_head + 1) * sizes.value_heads
    upcoming = _fetch_item(call, chunk.index, chunk.key_head + select(is_last, sizes.blocks, 0))
    return upcoming._replace(head=select(is_last, upcoming.head, chunk.head + 1))


@cute.jit
def _skip_idle(call: Call, fields: cute.Tensor) -> None:
    """`fields` are a `Chunk`'s. Past the last one, it has no tokens."""
    while (Chunk(*elements(fields)).tokens == 0) & (fields[0] < call.sizes.max_chunks):
        assign(fields, _fetch_item(call, fields[0], fields[1] + call.sizes.blocks))


def _settle(call: Call, chunk: Chunk, fields: cute.Tensor) -> Chunk:
    assign(fields, chunk)
    _skip_idle(call, fields)
    assign(fields, [ptx.uniform(x) for x in elements(fields)])
    return Chunk(*elements(fields))


def _take_chunk(variant: Variant, call: Call, thread: ThreadCoords, fields: cute.Tensor) -> None:
    """Its copies have been started. This starts those of the next, which it leaves in `fields`."""
    here, chunk = functools.partial(rematerialize, thread), Chunk(*elements(fields))
    token = tokens.fetch_token(variant, call, here(), chunk)
    upcoming = _fetch_next(variant, call, chunk)
    ptx.cp_async_wait_all()
    smem.fence_and_sync()

    inverse = pairs.load_inverse(here())
    warpgroup.fence()
    corrections, across = pairs.issue_corrections(thread, inverse)
    warpgroup.commit_group()
    factors = tokens.measure(variant, call, here(), chunk, token)
    warpgroup.wait_group(0)
    d_over_chunk = pairs.diagonal(here(), across)
    parts = ptx.split(elements(corrections), BFloat16, 2)
    pairs.store_corrections(here(), parts[0])
    warpgroup.fence()
    d_pairs = pairs.issue_pairs(thread, parts)
    warpgroup.commit_group()
    raw = gates.fetch_gates(variant, call, here(), chunk)
    smem.fence_and_sync()
    of_rows, of_beta = tokens.store_operands(variant, call, here(), chunk, token, factors)
    warpgroup.wait_group(0)

    warpgroup.fence()
    terms = pairs.issue_state_terms(thread)
    warpgroup.commit_group()
    pairs.post_largest_pair(call, here(), d_pairs)
    decays = gates.decays_of(variant, call, raw)
    warpgroup.wait_group(0)
    pairs.post_largest_term(here(), terms)
    smem.fence_and_sync()
    exponents = tokens.Exponents(of_rows, of_beta, pairs.pair_exponent(here(), of_rows, of_beta))
    pairs.store_pairs(call, here(), d_pairs, exponents.pairs)
    upcoming = _settle(call, upcoming, fields)
    prefetch(variant, call, here(), upcoming)
    smem.fence_and_sync()

    gradients = levels.Sides._make(smem.block_of(elements(x)) for x in terms)
    scale = power(sum(exponents))
    scales = (scale * call.scale, -scale, power(exponents.rows + exponents.pairs))
    d_logs, over_chunk = levels.descend(here, gradients, decays, scales, copies(call, upcoming))
    again = None if variant.A_log is None else gates.fetch_gates(variant, call, here(), chunk)
    smem.fence_and_sync()
    levels.finish_tokens(here(), gradients, decays, d_logs)
    unscale, shrink = power(-sum(exponents)), power(-exponents.rows)
    d_gates = [
        [x * shrink * unscale + gradient * decay for x in row]
        for row, gradient, decay in zip(d_logs, d_over_chunk, over_chunk, strict=True)
    ]
    gates.store_gate_gradients(variant, call, here(), chunk, again, d_gates)
    cute.arch.sync_threads()
    tokens.store_row_gradients(variant, call, here(), chunk, factors, exponents)
    tokens.store_beta_gradient(variant, call, here(), chunk, token.beta, exponents)


def _begin(call: Call, thread: ThreadCoords, fields: cute.Tensor) -> None:
    smem.zero_inner_pairs(thread)
    ptx.wait_for_previous_grid()
    first = _fetch_item(call, Int32(0), Int32(cute.arch.block_idx()[0]))
    for copy in copies(call, _settle(call, first, fields)):
        copy(thread)


@cute.kernel
def gradients_kernel(variant: Constexpr, call: Call) -> None:
    thread, fields = thread_coords()[0], cute.make_rmem_tensor(len(Chunk._fields), Int32)
    _begin(call, thread, fields)
    while fields[0] < call.sizes.max_chunks:
        _take_chunk(variant, call, thread, fields)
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
