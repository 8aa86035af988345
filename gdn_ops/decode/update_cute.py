"""The pooled update in CuTe DSL. Importing this module imports the DSL.

A block owns some columns of one head's state and moves them straight between global memory and
registers, in vectors along the pool's contiguous dimension. Its threads form a grid over K and V,
and all the sums over K that a token needs are taken in one exchange.

Tensors arrive as bare addresses and strides, which a launch passes far faster than tensors.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Constexpr, Float32, Int32, Int64, const_expr
from cutlass._mlir.dialects import llvm
from cutlass.cute.runtime import make_fake_stream, nullptr

from gdn_ops.decode.steps import VECTOR_BYTES
from gdn_ops.decode.variant_cute import Addresses, Geometry, Scalars, Variant

WARP = 32
LOG2_E = math.log2(math.e)
ELEMENT_TYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: Float32,
    torch.int32: Int32,
    torch.int64: Int64,
}


class Place(NamedTuple):
    """What a thread works on."""

    sequence: Int64
    head: Int64
    key_thread: Int32
    value_thread: Int32
    first_key: Int32
    first_column: Int32


def _scalar(address: cute.Pointer) -> cute.Tensor:
    return cute.make_tensor(address, cute.make_layout(1))


def _vectors(address: cute.Pointer, width: int, layout: cute.Layout) -> cute.Tensor:
    """A global tensor that the compiler may access `width` elements at a time."""
    alignment = math.gcd(VECTOR_BYTES, width * address.dtype.width // 8)
    aligned = cute.make_ptr(
        address.dtype, address.toint(), cutlass.AddressSpace.gmem, assumed_align=alignment
    )
    return cute.make_tensor(aligned, layout)


def _locate(variant: Variant) -> Place:
    tiling = variant.tiling
    thread, block = (
        cutlass.Uint32(cute.arch.thread_idx()[0]),
        cutlass.Uint32(cute.arch.block_idx()[0]),
    )
    if variant.layout == "K":
        key_thread, value_thread = thread % tiling.key_threads, thread // tiling.key_threads
    else:
        key_thread, value_thread = thread // tiling.value_threads, thread % tiling.value_threads
    blocks = variant.blocks_per_head
    first_column = (block % blocks * tiling.value_threads + value_thread) * tiling.columns
    return Place(
        Int64(block // (blocks * variant.HV)),
        Int64(block // blocks % variant.HV),
        Int32(key_thread),
        Int32(value_thread),
        Int32(key_thread * variant.key_run),
        Int32(first_column),
    )


def _key_layout(variant: Variant, by_key: int = 1) -> tuple[tuple[int, int], tuple[int, int]]:
    """Shape and strides of a thread's keys: runs of neighbours, interleaved with other threads'."""
    run, threads = variant.key_run, variant.tiling.key_threads
    return (run, variant.K // (run * threads)), (by_key, by_key * run * threads)


def _state_tile(
    variant: Variant, at: Addresses, geometry: Geometry, place: Place, slot: Int64
) -> cute.Tensor:
    """The thread's part of the pool, as (keys, columns)."""
    by_key, by_column = (1, variant.K) if variant.layout == "K" else (variant.V, 1)
    shape, strides = _key_layout(variant, by_key)
    columns = variant.tiling.columns
    head = at.pool + (slot * geometry.pool_by_slot + place.head * geometry.pool_by_head)
    return _vectors(
        head + (place.first_key * by_key + place.first_column * by_column),
        variant.key_run if variant.layout == "K" else columns,
        cute.make_layout((shape, columns), stride=(strides, by_column)),
    )


def _token_inputs(
    variant: Variant, at: Addresses, geometry: Geometry, place: Place, origin: Int64, token: Int64
) -> list[cute.Tensor]:
    """The thread's parts of q, k, v, a and b in global memory."""
    key_head = Int64(cutlass.Uint32(place.head) // (variant.HV // variant.H))
    heads = (key_head, key_head, place.head, place.head, place.head)
    q, k, v, a, b = (
        address + (origin * by_sequence + token * by_token + head * by_head)
        for address, head, (by_sequence, by_token, by_head) in zip(
            at[:5], heads, geometry.input_strides, strict=True
        )
    )
    shape, strides = _key_layout(variant)
    keys, columns = cute.make_layout(shape, stride=strides), variant.tiling.columns
    return [
        _vectors(q + place.first_key, variant.key_run, keys),
        _vectors(k + place.first_key, variant.key_run, keys),
        _vectors(v + place.first_column, columns, cute.make_layout(columns)),
        _scalar(a),
        _scalar(b),
    ]


def _fetch(sources: list[cute.Tensor], registers: list[cute.Tensor]) -> None:
    for source, register in zip(sources, registers, strict=True):
        cute.autovec_copy(source, register)


def _widen(registers: cute.Tensor) -> list[Float32]:
    return [Float32(registers[i]) for i in range(cute.size(registers))]


def _exp(x: Float32) -> Float32:
    return cute.math.exp2(x * LOG2_E, fastmath=True)


def _log1p_exp(x: Float32) -> Float32:
    """The series of `gdn_ops._runtime.gates.log1p_exp`, so that both kernels decay alike."""
    small = _exp(-cute.arch.fmax(x, -x))
    u = small * cute.arch.rcp_approx(2.0 + small)
    series = Float32(1 / 13)
    for odd in range(11, 0, -2):
        series = series * (u * u) + 1 / odd
    return cute.arch.fmax(x, 0.0) + 2.0 * u * series


def _gates(a: Float32, b: Float32, A_log: Float32, scalars: Scalars) -> tuple[Float32, Float32]:
    """The decay factor and beta. `a` includes dt_bias."""
    sharpened = scalars.softplus_beta * a
    curved = _log1p_exp(sharpened) * cute.arch.rcp_approx(scalars.softplus_beta)
    softplus = Float32(cutlass.select_(sharpened > scalars.softplus_threshold, a, curved))
    return _exp(-_exp(A_log) * softplus), scalars.beta_scale * cute.arch.rcp_approx(1.0 + _exp(-b))


def _dot(xs: list[Float32], ys: list[Float32]) -> Float32:
    total = xs[0] * ys[0]
    for x, y in zip(xs[1:], ys[1:], strict=True):
        total += x * y
    return total


def _sum_within_warp(variant: Variant, parts: list[Float32]) -> list[Float32]:
    tiling = variant.tiling
    lane_step = 1 if variant.layout == "K" else tiling.value_threads
    distance = lane_step
    while distance < min(WARP, lane_step * tiling.key_threads):
        parts = [part + cute.arch.shuffle_sync_bfly(part, distance) for part in parts]
        distance *= 2
    return parts


def _make_exchange(variant: Variant) -> cute.Tensor | None:
    """Shared memory for sums that span warps: (sums, value thread, warp, parity of the token).

    With a buffer for each parity, one barrier a token keeps writers from overtaking readers.
    """
    tiling = variant.tiling
    if variant.layout == "K" or tiling.threads <= WARP:
        return None
    sums = 2 * tiling.columns + 4
    layout = cute.make_layout((sums, tiling.value_threads, tiling.threads // WARP, 2))
    return cute.make_tensor(
        cute.arch.alloc_smem(Float32, cute.cosize(layout), VECTOR_BYTES), layout
    )


@cute.jit
def _sum_across_warps(
    variant: Constexpr, exchange: cute.Tensor, place: Place, parity: Int32, parts: list[Float32]
) -> list[Float32]:
    key_threads_per_warp = WARP // variant.tiling.value_threads
    sums = cute.make_rmem_tensor(exchange.shape[0], Float32)
    sums.fill(0.0)
    for i in cutlass.range_constexpr(len(parts)):
        sums[i] = parts[i]
    if place.key_thread % key_threads_per_warp == 0:
        warp = place.key_thread // key_threads_per_warp
        cute.autovec_copy(sums, exchange[None, place.value_thread, warp, parity])
    cute.arch.sync_threads()
    total = exchange[None, place.value_thread, 0, parity].load()
    for other in cutlass.range_constexpr(1, exchange.shape[2]):
        total += exchange[None, place.value_thread, other, parity].load()
    return [total[i] for i in range(len(parts))]


def _step(
    variant: Variant,
    state: cute.Tensor,
    operands: list[list[Float32]],
    decay: Float32,
    beta: Float32,
    sum_over_keys: Any,
) -> list[Float32]:
    """Advance `state` by one token and return the unscaled output, formed from the old state."""
    q, k, v = operands
    old = [_widen(state[None, column]) for column in range(len(v))]
    parts = [_dot(column, vector) for vector in (k, q) for column in old]
    *sums, q_dot_k, q_dot_q, k_dot_k = sum_over_keys([*parts, _dot(q, k), _dot(q, q), _dot(k, k)])
    q_factor = k_factor = Float32(1.0)
    if variant.l2norm_qk:
        q_factor = cute.math.rsqrt(q_dot_q + 1e-6, fastmath=True)
        k_factor = cute.math.rsqrt(k_dot_k + 1e-6, fastmath=True)
    o = []
    for column, (recalled, answered) in enumerate(zip(sums, sums[len(v) :], strict=False)):
        correction = (beta * k_factor) * (v[column] - (decay * k_factor) * recalled)
        o.append(q_factor * (decay * answered + q_dot_k * correction))
        for key in range(len(k)):
            state[key, column] = decay * old[column][key] + k[key] * correction
    return o


@cute.jit
def _write_output(
    variant: Constexpr, o: cute.Pointer, place: Place, row: Int64, values: list[Float32]
) -> None:
    columns = variant.tiling.columns
    wide = cute.make_rmem_tensor(columns, Float32)
    for column in cutlass.range_constexpr(columns):
        wide[column] = values[column]
    if place.key_thread == 0:
        address = o + ((row * variant.HV + place.head) * variant.V + place.first_column)
        _vectors(address, columns, wide.layout).store(wide.load().to(o.dtype))


def _edge(at: Addresses, geometry: Geometry, index: Int64) -> Int64:
    """An entry of cu_seqlens, clamped to the tensor as in `gdn_ops._runtime.sequences`."""
    edge = Int64(_scalar(at.cu_seqlens + index)[0])
    return cutlass.min(cutlass.max(edge, Int64(0)), geometry.length)


def _span(
    variant: Variant, at: Addresses, geometry: Geometry, sequence: Int64
) -> tuple[Int64, Int32]:
    """A sequence's first row and its number of tokens."""
    if variant.tokens == "one":
        return sequence, Int32(1)
    if variant.tokens == "dense":
        return sequence * geometry.length, Int32(geometry.length)
    start = _edge(at, geometry, sequence)
    return start, Int32(cutlass.max(_edge(at, geometry, sequence + 1) - start, Int64(0)))


@cute.jit
def _zero_unowned_rows(
    variant: Constexpr, at: Addresses, geometry: Geometry, place: Place, first: Int64, end: Int64
) -> None:
    """The sequences take turns at the rows before the first of them and after the last."""
    owned = cutlass.max(end - first, Int64(0))
    turn = place.sequence
    while turn < geometry.length - owned:
        row = Int64(cutlass.select_(turn < first, turn, turn + owned))
        _write_output(variant, at.o, place, row, [Float32(0.0)] * variant.tiling.columns)
        turn += geometry.sequences


@cute.jit
def _await_previous_kernel(
    variant: Constexpr, at: Addresses, geometry: Geometry, place: Place
) -> None:
    """Blocks may start while the kernel before them drains, and use that time to warm the L2.

    That kernel may yet write the indices or the state. A stale index only wastes the prefetch.
    """
    if const_expr(variant.overlap == 3):
        block = cute.arch.block_idx()[0]
        if (cute.arch.thread_idx()[0] == 0) & (block < (variant.lookahead or 2**30)):
            _prefetch_share(variant, at, geometry, block, _slot_of(variant, at, block))
    if const_expr(variant.overlap == 2):
        index = cute.arch.load(at.indices + place.sequence, at.indices.dtype, cop="cv")
        slot = Int64(index)
        if (slot >= 0) & (slot < geometry.slots):
            tile = _state_tile(variant, at, geometry, place, slot)
            _prefetch(variant, tile)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def _slot_of(variant: Variant, at: Addresses, block: Int32) -> Int64:
    sequence = cutlass.Uint32(block) // (variant.HV * variant.blocks_per_head)
    return Int64(cute.arch.load(at.indices + sequence, at.indices.dtype, cop="cg"))


@cute.jit
def _prefetch_share(
    variant: Constexpr, at: Addresses, geometry: Geometry, block: Int32, slot: Int64
) -> None:
    blocks = variant.blocks_per_head
    share = variant.K * variant.V // blocks
    head = Int64(cutlass.Uint32(block) // blocks % variant.HV)
    part = Int64(cutlass.Uint32(block) % blocks)
    if (slot >= 0) & (slot < geometry.slots):
        address = at.pool + (
            slot * geometry.pool_by_slot + head * geometry.pool_by_head + part * share
        )
        llvm.inline_asm(
            None,
            [address.toint().ir_value()],
            f"cp.async.bulk.prefetch.L2.global [$0], {share * at.pool.dtype.width // 8};",
            "l",
            has_side_effects=True,
        )


def _prefetch(variant: Variant, tile: cute.Tensor) -> None:
    keys, columns = cute.size(tile, mode=[0]), variant.tiling.columns
    key_step, column_step = (variant.key_run, 1) if variant.layout == "K" else (1, columns)
    for column in range(0, columns, column_step):
        for key in range(0, keys, key_step):
            address = tile.iterator + tile.layout((key, column))
            cute.arch.prefetch(address.llvm_ptr, cache_level="L2")


@cute.kernel
def _update_kernel(variant: Constexpr, at: Addresses, geometry: Geometry, scalars: Scalars) -> None:
    place = _locate(variant)
    exchange = _make_exchange(variant)
    if const_expr(variant.overlap):
        _await_previous_kernel(variant, at, geometry, place)

    # Everything that does not depend on the slot is requested while the slot is on its way.
    slot = Int64(_scalar(at.indices + place.sequence)[0])
    if const_expr(variant.lookahead):
        later = cute.arch.block_idx()[0] + variant.lookahead
        later_slot = Int64(-1)
        if later < cute.arch.grid_dim()[0]:
            later_slot = _slot_of(variant, at, later)
    start, size = _span(variant, at, geometry, place.sequence)
    origin = place.sequence
    if const_expr(variant.tokens == "packed"):
        origin = start
        first, end = _edge(at, geometry, Int64(0)), _edge(at, geometry, geometry.sequences)
    A_log, dt_bias = _scalar(at.A_log + place.head)[0], _scalar(at.dt_bias + place.head)[0]
    sources = _token_inputs(variant, at, geometry, place, origin, Int64(0))
    upcoming = [cute.make_fragment_like(source) for source in sources]
    if size > 0:
        _fetch(sources, upcoming)
    if const_expr(variant.fence):
        cute.arch.sync_warp()

    # An empty sequence may name a slot that another one is writing.
    live = (slot >= 0) & (slot < geometry.slots) & (size > 0)
    tile = _state_tile(variant, at, geometry, place, slot)
    stored = cute.make_fragment_like(tile)
    stored.fill(0.0)
    if live:
        cute.autovec_copy(tile, stored)
    if const_expr(variant.lookahead):
        if cute.arch.thread_idx()[0] == 0:
            _prefetch_share(variant, at, geometry, later, later_slot)
    state = cute.make_fragment_like(stored, Float32)
    state.store(stored.load().to(Float32))

    for token in cutlass.range(size, unroll=1):
        q, k, v, (a,), (b,) = [_widen(registers) for registers in upcoming]
        if token + 1 < size:
            _fetch(_token_inputs(variant, at, geometry, place, origin, Int64(token + 1)), upcoming)
        decay, beta = _gates(a + Float32(dt_bias), b, Float32(A_log), scalars)
        o = _step(
            variant, state, [q, k, v], decay, beta, _summer(variant, exchange, place, token & 1)
        )
        o = [Float32(cutlass.select_(live, x * scalars.scale, Float32(0.0))) for x in o]
        _write_output(variant, at.o, place, start + token, o)

    if live:
        stored.store(state.load().to(stored.element_type))
        cute.autovec_copy(stored, tile)
    if const_expr(variant.tokens == "packed"):
        _zero_unowned_rows(variant, at, geometry, place, first, end)


def _summer(variant, exchange, place, parity):
    def total(parts):
        parts = _sum_within_warp(variant, parts)
        return (
            parts
            if exchange is None
            else _sum_across_warps(variant, exchange, place, parity, parts)
        )

    return total


@cute.jit
def _launch(
    variant: Constexpr, at: Addresses, geometry: Geometry, scalars: Scalars, stream: Any
) -> None:
    _update_kernel(variant, at, geometry, scalars).launch(
        grid=(Int32(geometry.sequences) * (variant.HV * variant.blocks_per_head), 1, 1),
        block=(variant.tiling.threads, 1, 1),
        stream=stream,
        min_blocks_per_mp=variant.min_blocks,
        preferred_smem_carveout=25 if variant.min_blocks > 1 else None,
        use_pdl=bool(variant.overlap),
    )


def compile_update(variant: Variant, options: str) -> Any:
    """Return a function of `(Addresses, Geometry, Scalars, stream)`, all as plain numbers."""
    at = Addresses(
        *(nullptr(ELEMENT_TYPES[dtype], cutlass.AddressSpace.gmem) for dtype in variant.dtypes)
    )
    size = Int64(0)
    geometry = Geometry(size, size, size, size, size, ((size, size, size),) * 5)
    scalars = Scalars(*[Float32(0.0)] * len(Scalars._fields))
    return cute.compile(
        _launch, variant, at, geometry, scalars, make_fake_stream(), options=options
    )
