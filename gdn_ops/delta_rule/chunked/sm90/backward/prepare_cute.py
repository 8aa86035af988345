"""The backward's prepare kernel. It leaves what `chunked.prepare_triton` does, in the same layout.

A block of four warps has one chunk and one key head, whose value heads share `k k.T` and `q k.T`.
A warp holds its 16 rows of both in registers, as blocks of 16 columns from the diagonal leftwards.
"""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row, load_at_rows, matrix_address, times
from gdn_ops._device.cute.gates import inverse_norm
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, asm, select
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    WARPS,
    ThreadCoords,
    rematerialize,
    thread_coords,
)
from gdn_ops._device.cute.tiles import TILE_BYTES, assign, elements, swizzled_offset
from gdn_ops.delta_rule.chunked.sm90.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.backward import triangles_cute as triangles
from gdn_ops.delta_rule.chunked.sm90.backward.plan_triton import CHUNK_FIELDS
from gdn_ops.delta_rule.chunked.sm90.backward.variant import (
    PrepareAddresses,
    PrepareCall,
    PrepareSizes,
    PrepareStrides,
    PrepareVariant,
)
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import (
    chunk_gates,
    head_parameters,
    power_of_two,
)
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import load_uniform
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

BLOCKS_PER_SM = 3  # a fourth would spill registers


def _request_rows(
    thread: ThreadCoords, first: Int64, stride: Int64, tokens: Int32, matrix: Int32
) -> None:
    """The warp's own, with zeros past the sequence's end."""
    piece, top = thread.lane & 15, 16 * thread.warp + (thread.lane >> 4)
    source = first + 2 * stride * Int64(top) + Int64(16 * piece)
    for row in (top + more for more in range(0, 16, 2)):
        target = matrix + (piece >> 3) * TILE_BYTES + swizzled_offset(row, piece & 7)
        size = select(row < tokens, Int32(16), 0)
        asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", [], target, source, size)
        source = ptx.opaque(source + 4 * stride)


def _fetch_gates(
    variant: PrepareVariant, call: PrepareCall, lane: Int32, head: Int32, top: Int32, tokens: Int32
) -> list[Int32]:
    """The bits of g and of beta, for the lane's two tokens."""
    rows = [Int64(top + cutlass.min(2 * lane + i, tokens - 1)) for i in range(2)]
    gates = (
        (call.at.g, call.strides.g, variant.g),
        (call.at.beta, call.strides.beta, variant.beta),
    )
    return [
        ptx.load_bits(first + (row * stride + head) * dtype.itemsize, dtype)
        for first, stride, dtype in gates
        for row in rows
    ]


def _load_b(thread: ThreadCoords, matrix: Int32, distance: int, step: int) -> list[Int32]:
    """Two B operands: the 16 rows that lie so many blocks above the warp's own."""
    lane, block = thread.lane, cutlass.max(thread.warp - distance, Int32(0))
    row, piece = 16 * block + (lane & 7) + ((lane >> 4) << 3), 2 * (step % 4) + ((lane >> 3) & 1)
    return ptx.ldmatrix(matrix + step // 4 * TILE_BYTES + swizzled_offset(row, piece))


def _block_times(a: list[Int32], b: list[Int32], acc: list[Float32], dtype: Any) -> list[Float32]:
    return ptx.mma_sync(a, b[:2], acc[:4], dtype) + ptx.mma_sync(a, b[2:], acc[4:], dtype)


def _multiply(variant: PrepareVariant, thread: ThreadCoords) -> list[list[Float32]]:
    """The warp's blocks of `k k.T` and of `q k.T`, and its diagonal one of `q q.T`.

    A warp that has run out of blocks repeats the first column's, which costs less than a branch.
    """
    dtype, zeros = ELEMENT_TYPES[variant.dtype], [Float32(0.0)] * 8
    of_keys, of_queries, squares = [zeros] * WARPS, [zeros] * WARPS, zeros
    keys, queries = triangles.keys(thread), triangles.queries(thread)
    for step in range(DIM // 16):
        own_keys, own_queries = (
            ptx.ldmatrix(matrix_address(thread, x, step)) for x in (keys, queries)
        )
        for i in range(WARPS):
            b = _load_b(thread, keys, i, step)
            of_keys[i] = _block_times(own_keys, b, of_keys[i], dtype)
            of_queries[i] = _block_times(own_queries, b, of_queries[i], dtype)
        if variant.l2norm_qk:
            squares = _block_times(own_queries, _load_b(thread, queries, 0, step), squares, dtype)
    return [[x for block in blocks for x in block] for blocks in (of_keys, of_queries, [squares])]


def _share_factors(thread: ThreadCoords, block: list[Float32], vector: Int32) -> None:
    """The l2norm's, from the lanes that hold the diagonal."""
    lane = thread.lane
    for half in range(2):
        factor = inverse_norm(select((lane & 4) == 0, *block[6 * half : 6 * half + 2]))
        address = vector + 4 * first_row(thread) + 32 * half
        ptx.store_shared(address, [factor], only_if=(lane & 3) == (lane >> 3))


def _normalised(
    variant: PrepareVariant, thread: ThreadCoords, gram: list[Float32], vector: Int32, by: Float32
) -> list[Float32]:
    if not variant.l2norm_qk:
        return [x * by for x in gram]
    rows = [x * by for x in load_at_rows(thread, vector)]
    keys = triangles.key_factors(thread)
    columns = [x for i in range(WARPS) for x in triangles.load_at_block(thread, keys, i)]
    return [x * rows[i // 2 % 2] for i, x in enumerate(times(gram, columns))]


def _load_factors(variant: PrepareVariant, thread: ThreadCoords) -> list[list[Float32]]:
    """Of the lane's two keys, and of its two queries."""
    if not variant.l2norm_qk:
        return [[Float32(1.0)] * 2] * 2
    vectors = (triangles.key_factors(thread), triangles.query_factors(thread))
    return [ptx.load_shared(vector + 8 * thread.lane, Float32, 2) for vector in vectors]


def _has_extreme_factor(variant: PrepareVariant, thread: ThreadCoords, tokens: Int32) -> Boolean:
    """The scans rescale the rows of a split chunk only."""
    found = Boolean(False)
    for pair in _load_factors(variant, thread) if variant.rescales_rows else []:
        for i, factor in enumerate(pair):
            found |= (power_of_two(factor) != 1.0) & (2 * thread.lane + i < tokens)
    return found


def _store_vectors(
    variant: Any,
    call: Any,
    thread: ThreadCoords,
    fetched: list[Int32],
    head: Int32,
    tokens: Int32,
    chunk: Int64,
    shared: Int32,
) -> None:
    """A head's gains and factors. The forward's functions read only fields that these share."""
    parameters = list(head_parameters(variant, call, head))
    gates = chunk_gates(variant, call, thread.lane, fetched, parameters, tokens)
    (keys, queries), own = _load_factors(variant, thread), 8 * thread.lane
    ptx.store_shared(shared + own, gates.g_cumsum)
    ptx.store_shared(shared + smem.VECTOR_BYTES + own, gates.beta)
    gains = {
        smem.KEY_GAIN: times(keys, gates.from_start),
        smem.QUERY_GAIN: times([x * call.scale for x in queries], gates.from_start),
        smem.CARRY_GAIN: times(times(keys, gates.beta), gates.to_end),
        smem.STATE_GAIN: [gates.chunk_decay] * 2,
    }
    factors = {
        smem.G_CUMSUM: gates.g_cumsum,
        smem.BETA: gates.beta,
        smem.KEY_FACTOR: keys,
        smem.QUERY_FACTOR: queries,
    }
    for first, pairs in (
        (call.at.gains + chunk * smem.GAINS_PITCH, gains),
        (call.at.factors + chunk * smem.FACTORS_BYTES, factors),
    ):
        for vector, pair in pairs.items():
            ptx.store_global(first + Int64(own) + vector, pair)


@cute.jit
def _prepare(
    variant: Constexpr,
    call: PrepareCall,
    thread: ThreadCoords,
    chunk_index: Int32,
    key_head: Int32,
    top: Int32,
    tokens: Int32,
) -> None:
    at, sizes, strides = call.at, call.sizes, call.strides
    first_key = at.k + 2 * (Int64(top) * strides.k[0] + Int64(key_head) * strides.k[1])
    first_query = at.q + 2 * (Int64(top) * strides.q[0] + Int64(key_head) * strides.q[1])
    _request_rows(thread, first_key, strides.k[0], tokens, triangles.keys(thread))
    _request_rows(thread, first_query, strides.q[0], tokens, triangles.queries(thread))
    first_head, fetched = key_head * sizes.group, cute.make_rmem_tensor(4, Int32)
    own_head = first_head + cutlass.min(thread.warp, sizes.group - 1)
    assign(fetched, _fetch_gates(variant, call, thread.lane, own_head, top, tokens))
    ptx.store_shared(triangles.zeros(thread), [Int32(0)] * 4, (thread.warp | thread.lane) == 0)
    ptx.cp_async_wait_all()
    cute.arch.sync_threads()

    of_keys, of_queries, squares = _multiply(variant, thread)
    key_factors, query_factors = triangles.key_factors(thread), triangles.query_factors(thread)
    if cutlass.const_expr(variant.l2norm_qk):
        _share_factors(thread, of_keys, key_factors)
        _share_factors(thread, squares, query_factors)
        cute.arch.sync_threads()
    grams = cute.make_rmem_tensor(16 * WARPS, Float32)
    assign(grams, _normalised(variant, thread, of_keys, key_factors, Float32(-1.0)))
    assign(grams, _normalised(variant, thread, of_queries, query_factors, call.scale), 8 * WARPS)
    is_extreme = _has_extreme_factor(variant, thread, tokens)
    for index in cutlass.range(thread.warp, sizes.group, WARPS, unroll=1):
        head = first_head + index
        if index >= WARPS:
            assign(fetched, _fetch_gates(variant, call, thread.lane, head, top, tokens))
        flat, shared = Int64(head) * sizes.max_chunks + chunk_index, triangles.gates(thread, index)
        _store_vectors(variant, call, thread, elements(fetched), head, tokens, flat, shared)
    cute.arch.sync_threads()

    for index in cutlass.range(sizes.group, unroll=1):
        here, wide_head = functools.partial(rematerialize, thread), Int64(first_head + index)
        dtype, gates = ELEMENT_TYPES[variant.dtype], triangles.gates(thread, index)
        is_large = triangles.stage_triangles(here(), grams, gates, dtype, 1)
        is_split = ptx.named_barrier_any(Int32(0), WARP_GROUP, is_large | is_extreme)
        if is_split:
            triangles.stage_triangles(here(), grams, gates, dtype, 2)
            cute.arch.sync_threads()
        first_row_at = at.triangles + (wide_head * sizes.tokens + top) * (4 * CHUNK)
        triangles.store_triangles(here(), first_row_at, tokens, is_split)
        chunk, is_leader = (
            wide_head * sizes.max_chunks + chunk_index,
            (thread.warp | thread.lane) == 0,
        )
        ptx.store_global(at.is_split + 4 * chunk, [select(is_split, Int32(1), 0)], is_leader)
        ptx.store_global(at.added + 8 * chunk, [Int32(0)] * 2, is_leader)


@cute.kernel
def _prepare_kernel(variant: Constexpr, call: PrepareCall) -> None:
    thread, _, _ = thread_coords()
    block, heads = Uint32(cute.arch.block_idx()[0]), Uint32(call.sizes.key_heads)
    chunk_index, key_head = Int32(block // heads), Int32(block % heads)
    # A warp's work depends on its rows. This spreads each kind over the schedulers.
    thread = thread._replace(warp=(thread.warp + Int32(block * Uint32(0x61C88647) >> 30)) & 3)
    ptx.wait_for_previous_grid()
    record = call.at.chunks + Int64(chunk_index) * (4 * CHUNK_FIELDS.value)
    top, tokens = load_uniform(record, CHUNK_FIELDS.value)
    if tokens > 0:
        _prepare(variant, call, thread, chunk_index, key_head, top, tokens)


@cute.jit
def _launch(
    variant: Constexpr,
    at: PrepareAddresses,
    sizes: PrepareSizes,
    strides: PrepareStrides,
    scale: Float32,
    beta_scale: Float32,
    stream: Any,
) -> None:
    _prepare_kernel(variant, PrepareCall(at, sizes, strides, scale, beta_scale)).launch(
        grid=(sizes.max_chunks * sizes.key_heads, 1, 1),
        block=(WARP_GROUP, 1, 1),
        smem=triangles.SMEM_BYTES,
        stream=stream,
        min_blocks_per_mp=BLOCKS_PER_SM,
        preferred_smem_carveout=100,  # per cent; left out, the DSL would ask a GPU at compile time
        use_pdl=True,
    )


def compile_prepare(variant: PrepareVariant, options: str) -> Any:
    """Return a function of the fields of `PrepareCall` and a stream, all as plain numbers."""
    wide = Int64(0)
    call = PrepareCall(
        PrepareAddresses(*[wide] * len(PrepareAddresses._fields)),
        PrepareSizes(*[Int32(0)] * len(PrepareSizes._fields)),
        PrepareStrides((wide, wide), (wide, wide), wide, wide),
        Float32(0.0),
        Float32(0.0),
    )
    return cute.compile(_launch, variant, *call, make_fake_stream(), options=options)
