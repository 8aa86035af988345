"""The pooled update in CuTe DSL, for one gate to a head. Importing this module imports the DSL.

From sm_90 on, the kernel keeps memory busy where loads alone cannot. Its first blocks start while
the previous kernel drains and prefetch their states, and blocks prefetch for later ones.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops._pools.rounding_cute import dither_words
from gdn_ops.delta_rule.recurrent.block_cute import (
    WorkCoords,
    assert_indices,
    fetch,
    in_memory_order,
    key_layout,
    locate,
    make_reduction_buffer,
    null_pointers,
    owned_rows,
    prefetch_own_and_wait,
    prefetch_share,
    sample_numbers,
    scalar,
    slot_of_block,
    span,
    state_tile,
    sum_over_keys,
    token_rows,
    vectors,
    write_output,
    zero_unowned_rows,
)
from gdn_ops.delta_rule.recurrent.step_cute import advance, beta_of, decay_of, partial_sums, widen
from gdn_ops.delta_rule.recurrent.variant_cute import Addresses, Geometry, Scalars, Variant


def _token_inputs(
    variant: Variant,
    at: Addresses,
    geometry: Geometry,
    work: WorkCoords,
    origin: Int64,
    token: Int64,
) -> list[cute.Tensor]:
    """The thread's parts of q, k, v, a and b in global memory."""
    q, k, v, a, b = token_rows(variant, at, geometry, work, origin, token)
    shape, strides = key_layout(variant)
    keys, columns = cute.make_layout(shape, stride=strides), variant.tiling.columns
    return [
        vectors(q + work.first_key, variant.key_run, keys),
        vectors(k + work.first_key, variant.key_run, keys),
        vectors(v + work.first_column, columns, cute.make_layout(columns)),
        scalar(a),
        scalar(b),
    ]


def _gate_parameters(variant: Variant, at: Addresses, work: WorkCoords) -> list[Any]:
    return [scalar(x + work.head)[0] for x in (at.A_log, at.dt_bias) if variant.gate != "finished"]


@cute.kernel
def _update_kernel(variant: Constexpr, at: Addresses, geometry: Geometry, scalars: Scalars) -> None:
    block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    work = locate(variant, block)
    reduction_buffer = make_reduction_buffer(variant)
    prefetch_own_and_wait(variant, at, geometry, block, blocks)

    # Everything that does not depend on the slot is requested while the slot is on its way.
    slot = Int64(scalar(at.indices + work.sequence)[0])
    if const_expr(variant.prefetches):
        later_block = block + geometry.lookahead
        later_slot = slot_of_block(variant, at, later_block, blocks)
    start, size = span(variant, at, geometry, work.sequence)
    origin = work.sequence
    if const_expr(variant.tokens == "packed"):
        origin = start
        first, end = owned_rows(at, geometry)
    parameters = _gate_parameters(variant, at, work)
    sources = _token_inputs(variant, at, geometry, work, origin, Int64(0))
    inputs = [cute.make_fragment_like(source) for source in sources]
    if size > 0:
        fetch(sources, inputs)
    cute.arch.sync_warp()  # or ptxas sinks these loads to their uses, one latency after another

    # An empty sequence may name a slot that another one is writing.
    live = (slot >= 0) & (slot < geometry.slots) & (size > 0)
    tile = state_tile(variant, at.pool, geometry, work, slot)
    stored = cute.make_fragment_like(tile)
    stored.fill(0.0)
    if live:
        cute.autovec_copy(tile, stored)
    if const_expr(variant.prefetches):
        prefetch_share(variant, at, geometry, later_block, later_slot)
    state = cute.make_fragment_like(stored, Float32)
    words = in_memory_order(cute.recast_tensor(stored, Int32))
    assign(in_memory_order(state), ptx.widen_words(elements(words), variant.dtypes.pool))

    for token in cutlass.range(size, unroll=1):
        q, k, v, (a,), (b,) = [widen(registers) for registers in inputs]
        decay, beta = (
            decay_of(variant.gate, a, parameters, scalars),
            beta_of(variant.gate, b, scalars),
        )
        parts = partial_sums(state, q, k)
        sums = sum_over_keys(variant, reduction_buffer, work, token & 1, parts)
        o = advance(state, k, v, decay, beta, sums, variant.l2norm_qk)
        o = [select(live, x * scalars.scale, 0.0) for x in o]
        write_output(variant, at.o, work, start + token, o)
        if token + 1 < size:
            fetch(_token_inputs(variant, at, geometry, work, origin, Int64(token + 1)), inputs)

    if live:
        assign(words, list(dither_words(elements(in_memory_order(state)), variant.dtypes.pool)))
        cute.autovec_copy(stored, tile)
    if const_expr(variant.tokens == "packed"):
        zero_unowned_rows(variant, at, geometry, work, first, end)
    assert_indices(variant, at, geometry)


@cute.jit
def _launch(
    variant: Constexpr, at: Addresses, geometry: Geometry, scalars: Scalars, stream: Any
) -> None:
    _update_kernel(variant, at, geometry, scalars).launch(
        grid=(Int32(geometry.sequences) * (variant.HV * variant.blocks_per_head), 1, 1),
        block=(variant.tiling.threads, 1, 1),
        stream=stream,
        min_blocks_per_mp=variant.blocks_per_sm,
        preferred_smem_carveout=25,  # per cent; left out, the DSL would ask a GPU at compile time
        use_pdl=variant.prefetches,
    )


def compile_update(variant: Variant, options: str) -> Any:
    """Return a function of `(Addresses, Geometry, Scalars, stream)`, all as plain numbers."""
    at, geometry, scalars = Addresses._make(null_pointers(variant.dtypes)), *sample_numbers()
    return cute.compile(
        _launch, variant, at, geometry, scalars, make_fake_stream(), options=options
    )
