"""The last pass's work on a chunk: dq, dk and the terms of the gates' gradients, from smem.

The formulas are those of `inter_gradients_triton` and `intra_gradients_triton`, and `terms_triton`
lays out the terms. Rows are tokens. The first warp group makes dq from do, the second dk from dv:

    d_gram = (source u^T * D) diag(beta), the gradient of q k^T or of k k^T
    gradient = gain (source S^T) + d_gram k

The second also adds what only dk has: its path through dS, and both d_grams transposed.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import (
    first_row,
    load_at_columns,
    load_at_rows,
    load_fragment,
    row_dots,
    scale_rows,
    store_fragment,
    times,
)
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, asm, pack, select, split
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, ThreadCoords, quad_reduce, rematerialize
from gdn_ops._device.cute.tiles import (
    TILE_BYTES,
    assign,
    elements,
    make_accumulator,
    wgmma,
)
from gdn_ops.delta_rule.chunked.sm90.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.backward import terms_triton as terms
from gdn_ops.delta_rule.chunked.sm90.backward.copy_cute import (
    Window,
    d_v_window,
    flat_chunk_index,
    store_rows_masked,
    tokens_from,
    top_of,
    wait_for_earlier_head,
)
from gdn_ops.delta_rule.chunked.sm90.backward.jobs_cute import Job
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import Stage
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

_INTRA_ADDED = 4  # a named barrier


def _by_warp_group(thread: ThreadCoords, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [select(thread.warp_group == 0, *both) for both in zip(first, second, strict=True)]


def _after_rescaling(variant: Variant, factors: list[Float32]) -> list[Float32]:
    """What is left of the l2norm's factors for the rows as they lie in smem."""
    return [x / power_of_two(x) for x in factors] if variant.rescales_rows else factors


def _own_factors(thread: ThreadCoords) -> Int32:
    return select(thread.warp_group == 0, Int32(smem.QUERY_FACTOR), smem.KEY_FACTOR)


def _l2norm_factors(variant: Variant, thread: ThreadCoords) -> list[Float32]:
    if not variant.l2norm_qk:
        return [Float32(1.0)] * 2
    return load_at_rows(thread, smem.factors(thread) + _own_factors(thread))


def _l2norm_backward(
    variant: Variant,
    thread: ThreadCoords,
    gradient: cute.Tensor,
    rows: Int32,
    factors: list[Float32],
) -> None:
    """The gradient already carries the factors; this takes off its part along the rows."""
    dtype = ELEMENT_TYPES[variant.dtype]
    dots = quad_reduce(row_dots(thread, gradient, rows, dtype))
    along = [x * f * f for x, f in zip(dots, _after_rescaling(variant, factors), strict=True)]
    for step in range(DIM // 16):
        own = load_fragment(thread, rows, step, dtype)
        entries = zip(elements(gradient, 8 * step, 8), own, strict=True)
        assign(gradient, [x - y * along[i // 2 % 2] for i, (x, y) in enumerate(entries)], 8 * step)
    if variant.rescales_rows:
        scale_rows(gradient, [power_of_two(factor) for factor in factors])


def _mma_snapshot(acc: cute.Tensor, rows: Int32, snapshot: Int32, dtype: Any) -> None:
    for half in range(2):
        a, b = rows + half * TILE_BYTES, snapshot + half * smem.ROWS_BYTES
        wgmma(acc, a, b, dtype, columns=DIM, transposed=False, accumulate=half > 0)
    warpgroup.commit_group()


def _plus(xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    return [x + y for x, y in zip(xs, ys, strict=True)]


class IntraTerms(NamedTuple):
    as_reader: list[Float32]  # the thread's parts, for its two rows
    diagonal: list[Float32]  # likewise: OWN in the first warp group, WRITE_SCALE in the second
    as_writer: list[Float32]  # the warp's parts, for tokens 2 lane and 2 lane + 1


def _sum_columns(lane: Int32, sums: list[Float32]) -> list[Float32]:
    """Over the warp's rows. At each level a lane passes on half of its columns."""
    for distance in (16, 8, 4):
        is_upper, half = (lane & distance) != 0, len(sums) // 2
        sums = [
            select(is_upper, upper, lower)
            + cute.arch.shuffle_sync_bfly(select(is_upper, lower, upper), distance)
            for lower, upper in zip(sums[:half], sums[half:], strict=True)
        ]
    return sums


def _weights(variant: Variant, thread: ThreadCoords, factors: list[Float32]) -> list[Float32]:
    """The decay and both factors of each entry. Above the diagonal they may overflow."""
    g_cumsum = smem.factors(thread) + smem.G_CUMSUM
    rows, columns = load_at_rows(thread, g_cumsum), load_at_columns(thread, g_cumsum)
    weights = [ptx.exp2(rows[i // 2 % 2] - x) * factors[i // 2 % 2] for i, x in enumerate(columns)]
    if not variant.l2norm_qk:
        return weights
    keys = load_at_columns(thread, smem.factors(thread) + smem.KEY_FACTOR)
    return times(weights, _after_rescaling(variant, keys))


def _mask_and_decay(
    variant: Variant,
    thread: ThreadCoords,
    d_gram: cute.Tensor,
    gram: cute.Tensor,
    row_factors: list[Float32],
) -> IntraTerms:
    """Wait for two MMAs, and turn `d_gram` into the gradient of `gram`.

    They are `do u.T` and `q k.T` in the first warp group, and `dv u.T` and `k k.T` in the second,
    where the diagonal has no gradient.
    """
    factors, zero = smem.factors(thread), Float32(0.0)
    diagonal = first_row(thread) - 2 * (thread.lane & 3)  # from the thread's first column
    last = diagonal - thread.warp_group
    as_reader, as_writer = [zero] * 2, [zero] * 16
    own_d_gram, own_pairs = [zero] * 2, [zero] * 2
    betas = load_at_columns(thread, factors + smem.BETA)
    weights = _weights(variant, thread, row_factors)
    warpgroup.wait_group(0)
    for block in range(4):
        entries = zip(elements(d_gram, 8 * block, 8), elements(gram, 8 * block, 8), strict=True)
        for i, (d_entry, entry) in enumerate(entries):
            right, half = i // 4, i // 2 % 2
            column = 16 * block + 8 * (right - half) + i % 2
            weight, beta = weights[8 * block + i], betas[8 * block + i]
            weighted = select(last >= column, d_entry * weight, 0.0)
            pair = weighted * entry
            if right == half:
                is_own = diagonal == column
                own_d_gram[half] = select(is_own, d_entry, own_d_gram[half])
                own_pairs[half] = select(is_own, pair, own_pairs[half])
                pair = select(is_own, zero, pair)
            as_reader[half] += pair * beta
            index = 4 * block + 2 * right + i % 2
            as_writer[index] = pair if half == 0 else as_writer[index] + pair
            assign(d_gram, [weighted * beta], 8 * block + i)
    own = _by_warp_group(thread, own_pairs, own_d_gram)
    return IntraTerms(as_reader, own, _sum_columns(thread.lane, as_writer))


class Side(NamedTuple):
    """A warp group's tiles."""

    source: Int32  # do or dv. Its room then takes the low part of `d_gram`
    rows: Int32  # q or k
    d_gram: Int32  # the gradient of `rows k.T`, in the room of the scores or the inverse
    gradient: Int32  # where dq or dk waits for TMA


def _sides(thread: ThreadCoords, stage: Stage) -> tuple[Side, Side]:
    return (
        Side(stage.values, stage.queries, stage.scores, stage.d_queries),
        Side(smem.d_values(thread), stage.keys, stage.inverse, stage.d_keys),
    )


def _own_side(thread: ThreadCoords, stage: Stage) -> Side:
    return Side(*_by_warp_group(thread, *_sides(thread, stage)))


def _add_intra(
    thread: ThreadCoords,
    stage: Stage,
    gradient: cute.Tensor,
    is_low: Boolean,
    warp_group: int,
    dtype: Any,
) -> None:
    sides = _sides(thread, stage)
    d_gram = [select(is_low, side.source, side.d_gram) for side in sides]
    options: dict[str, Any] = {"columns": DIM, "transposed": False, "accumulate": True}
    warpgroup.fence()
    wgmma(gradient, d_gram[warp_group], stage.keys, dtype, **options)
    for a, side in zip(d_gram if warp_group == 1 else [], sides, strict=False):
        wgmma(gradient, a, side.rows, dtype, a_transposed=True, **options)
    warpgroup.commit_group()
    warpgroup.wait_group(0)


@dataclasses.dataclass(frozen=True)
class Gradients:
    """Plain Python that unrolls as it is traced."""

    variant: Variant
    call: Call
    job: Job
    chunk: Int32
    stage: Stage
    thread: ThreadCoords

    @property
    def dtype(self) -> Any:
        return ELEMENT_TYPES[self.variant.dtype]

    def fetch_l2norm_factors(self) -> list[Float32]:
        """The thread's, from global memory, for when the next chunk's are on their way to smem."""
        call, thread = self.call, self.thread
        first = call.at.factors + flat_chunk_index(call, self.job, self.chunk) * smem.FACTORS_BYTES
        first += Int64(_own_factors(thread) + 4 * first_row(thread))
        return [ptx.load_global(first + more, Float32)[0] for more in (0, 32)]

    def store_d_gram(self, d_gram: cute.Tensor, phase: Int32) -> list[Float32]:
        """Store it and its terms, but return the thread's parts of AS_READER."""
        variant, thread, stage, dtype = self.variant, self.thread, self.stage, self.dtype
        side, gram = _own_side(thread, stage), make_accumulator()
        warpgroup.fence()
        wgmma(d_gram, side.source, smem.corrections(thread), dtype, columns=DIM)
        wgmma(gram, side.rows, stage.keys, dtype, columns=DIM)
        warpgroup.commit_group()
        sign = select(thread.warp_group == 0, self.call.scale, -1.0)
        factors = [x * sign for x in _after_rescaling(variant, _l2norm_factors(variant, thread))]
        sums = _mask_and_decay(variant, thread, d_gram, gram, factors)
        smem.wait_for(smem.d_values_staged(thread), phase)  # the other step has read the triangles
        store_fragment(thread, side.d_gram, pack(elements(d_gram), dtype))
        self._store_row_term(terms.OWN_ROW.value + thread.warp_group, sums.diagonal)
        row = terms.AS_WRITER_ROW.value + WARPS * thread.warp_group + thread.warp
        ptx.store_global(self._term_address(row, 2 * thread.lane), sums.as_writer)
        return sums.as_reader

    def inter_d_queries(
        self, d_queries: cute.Tensor, as_reader: list[Float32], store_low: Callable[[], None]
    ) -> None:
        """dq through the entering state."""
        thread, stage, dtype = self.thread, self.stage, self.dtype
        warpgroup.fence()
        _mma_snapshot(d_queries, stage.values, smem.snapshot(thread), dtype)
        self._store_across()
        gains = load_at_rows(thread, stage.gains + smem.QUERY_GAIN)
        warpgroup.wait_group(0)
        store_low()
        scale_rows(d_queries, gains)
        entering = row_dots(thread, d_queries, stage.queries, dtype)
        self._store_row_term(terms.AS_READER_ROW.value, _plus(as_reader, entering))

    def inter_d_keys(
        self, d_keys: cute.Tensor, as_reader: list[Float32], store_low: Callable[[], None]
    ) -> None:
        """dk through the entering state, and through the leaving one."""
        thread, stage, dtype = self.thread, self.stage, self.dtype
        carried = make_accumulator(DIM)
        warpgroup.fence()
        _mma_snapshot(d_keys, smem.d_values(thread), smem.snapshot(thread), dtype)
        store_low()  # there are no registers for it beside both accumulators
        warpgroup.fence()
        _mma_snapshot(carried, smem.corrections(thread), smem.d_snapshot(thread), dtype)
        key_gains = load_at_rows(thread, stage.gains + smem.KEY_GAIN)
        carry_gains = load_at_rows(thread, stage.gains + smem.CARRY_GAIN)
        warpgroup.wait_group(0)
        entering, leaving = [Float32(0.0)] * 2, [Float32(0.0)] * 2
        for step in range(DIM // 16):
            both = zip(elements(d_keys, 8 * step, 8), elements(carried, 8 * step, 8), strict=True)
            keys = load_fragment(thread, stage.keys, step, dtype)
            for i, (through_state, written) in enumerate(both):
                half = i // 2 % 2
                erased = through_state * -key_gains[half]
                entering[half] += erased * keys[i]
                leaving[half] += written * keys[i]
                assign(d_keys, [erased + written * carry_gains[half]], 8 * step + i)
        if self.variant.rescales_rows:
            factors = load_at_rows(thread, smem.factors(thread) + smem.KEY_FACTOR)
            leaving = [x / power_of_two(factor) for x, factor in zip(leaving, factors, strict=True)]
        self._store_row_term(terms.AS_READER_ROW.value + 1, _plus(as_reader, entering))
        self._store_row_term(terms.LEAVING_ROW.value, leaving)

    def store_last_gradients(self, sums: Any) -> None:
        call, thread, job, chunk = self.call, self.thread, self.job, self.chunk
        rows = (call.sizes.key_heads, job.key_head, top_of(job, chunk), tokens_from(job, chunk))
        sides, addresses = _sides(thread, self.stage), (call.at.d_q, call.at.d_k)
        for side, address in zip(sides, addresses, strict=True):
            store_rows_masked(thread, side.gradient, Window(address, *rows), sums)

    def _term_address(self, row: Int32 | int, token: Int32) -> Int64:
        chunk_bytes = terms.HOPPER_TERMS.value * smem.VECTOR_BYTES
        first = flat_chunk_index(self.call, self.job, self.chunk) * chunk_bytes
        return self.call.at.terms + first + Int64(row * smem.VECTOR_BYTES + 4 * token)

    def _store_row_term(self, row: Int32 | int, parts: list[Float32]) -> None:
        """A term, from each thread's parts for its two rows."""
        thread = self.thread
        address = self._term_address(row, first_row(thread) + 8 * (thread.lane & 1))
        total = select((thread.lane & 1) == 0, *quad_reduce(parts))
        ptx.store_global(address, [total], only_if=(thread.lane & 2) == 0)

    def _store_across(self) -> None:
        """On tensor cores: the diagonal of an MMA pairs up the words that a lane gives it."""
        thread = self.thread
        tidx, sums = thread.warp * WARP + thread.lane, [[Float32(0.0)] * 4] * 4
        for index, offset in enumerate(range(0, smem.SNAPSHOT_BYTES, 16 * WARP_GROUP)):
            state, d_state = (
                ptx.load_shared(tiles + 16 * tidx + offset, Int32, 4)
                for tiles in (smem.snapshot(thread), smem.d_snapshot(thread))
            )
            for half in range(2):
                which = 2 * (index % 2) + half
                sums[which] = ptx.mma_sync(state, d_state[half::2], sums[which], self.dtype)
        even, odd = (sums[0][i] + sums[2][i] + sums[1][2 + i] + sums[3][2 + i] for i in range(2))
        column = (thread.lane >> 2) - 2 * (thread.lane & 3)
        total = select(column == 0, even, select(column == 1, odd, 0.0))
        total += cute.arch.shuffle_sync_bfly(total, 1)
        address = self._term_address(terms.ACROSS_ROW.value, tidx >> 1)
        ptx.store_global(address, [total], only_if=(tidx & 1) == 0)


@cute.jit
def _store_low(
    thread: ThreadCoords, stage: Stage, low: cute.Tensor, is_split: Boolean, phase: Int32
) -> None:
    """A split chunk's low part of `d_gram`, once the last MMA with the source has been issued."""
    if is_split:
        warpgroup.wait_group(0)
        smem.wait_for(smem.d_values_drained(thread), phase)
        smem.fence_and_sync()
        here = rematerialize(thread)
        store_fragment(here, _own_side(here, stage).source, elements(low))


@cute.jit
def chunk_gradients(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    job: Job,
    chunk: Int32,
    iteration: Int32,
    is_split: Boolean,
) -> None:
    """It follows the warp group's step. The first one needs nothing of the other's for a while."""
    dtype, stage = ELEMENT_TYPES[variant.dtype], smem.reverse_stage(thread, iteration)
    gradient, d_gram = make_accumulator(DIM), make_accumulator()
    gradients_of = functools.partial(Gradients, variant, call, job, chunk, stage)
    phase, is_last = iteration & 1, tokens_from(job, chunk) < CHUNK
    smem.wait_for(smem.replay_full(thread), phase)
    if is_last:
        store_rows_masked(thread, smem.d_values(thread), d_v_window(call, job, chunk))
    if thread.warp_group == 1:
        smem.wait_for(smem.d_values_staged(thread), phase)
    as_reader = gradients_of(rematerialize(thread)).store_d_gram(d_gram, phase)
    low = cute.make_rmem_tensor(cute.size(d_gram) // 2, Int32)
    low.fill(0)
    if is_split:  # among similar keys the sums over d_gram cancel
        assign(low, split(elements(d_gram), dtype, 2)[1])
    store_low = functools.partial(_store_low, thread, stage, low, is_split, phase)
    if thread.warp_group == 0:
        gradients_of(rematerialize(thread)).inter_d_queries(gradient, as_reader, store_low)
    else:
        gradients_of(rematerialize(thread)).inter_d_keys(gradient, as_reader, store_low)
    smem.wait_for(smem.d_values_drained(thread), phase)
    smem.fence_and_arrive(smem.replay_empty(thread))
    smem.sync_consumers()
    if cutlass.const_expr(variant.l2norm_qk):
        factors = gradients_of(rematerialize(thread)).fetch_l2norm_factors()

    for part in cutlass.range(select(is_split, Int32(2), 1), unroll=1):
        if thread.warp_group == 0:
            _add_intra(thread, stage, gradient, part == 1, 0, dtype)
        else:
            _add_intra(thread, stage, gradient, part == 1, 1, dtype)
    # The gradients take the room of operands: dk always, and dq if there were low parts.
    if is_split | (thread.warp_group == 1):
        ptx.named_barrier_sync(_INTRA_ADDED, smem.THREADS)
    else:
        asm(f"bar.arrive {_INTRA_ADDED}, {smem.THREADS};", [])
    here = rematerialize(thread)
    side = _own_side(here, stage)
    if cutlass.const_expr(variant.l2norm_qk):
        _l2norm_backward(variant, here, gradient, side.rows, factors)
    store_fragment(here, side.gradient, pack(elements(gradient), dtype))
    if is_last:
        if job.adds:
            wait_for_earlier_head(call, job, chunk, thread.warp_group)
            gradients_of(thread).store_last_gradients(dtype)
        else:
            gradients_of(thread).store_last_gradients(None)
    smem.fence_and_arrive(smem.staged(thread, thread.warp_group, iteration))
