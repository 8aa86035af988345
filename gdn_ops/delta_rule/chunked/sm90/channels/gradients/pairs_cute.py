"""The products over V: the gradients of the pairs, and the states' terms.

The formulas are those of `channels.pair_gradients_triton`, but the products take the residuals r,
and the inverse comes last. Among similar keys the tokens' u cancel, and then so do the rounding
errors. The first warp group has the pairs with a query, and the second those of two keys.
"""

import functools

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float16, Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import transposed_matrix_address
from gdn_ops._device.cute.ptx import pack, select
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    TILE_BYTES,
    elements,
    make_accumulator,
    swizzled_offset,
    wgmma,
)
from gdn_ops.delta_rule.chunked.channels.spans_triton import TOP_EXPONENT
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import BLOCK, Block
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import Call
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

_EXPONENT_RANGE = 100  # of the scales, and of the states' terms once they share them


@cute.jit
def _only_if(condition: Boolean, work: Constexpr) -> None:
    if cute.arch.vote_any_sync(condition):
        work()


def _half(thread: ThreadCoords, state: int) -> Int32:
    return thread.smem + state + thread.warp_group * 2 * TILE_BYTES


def issue_across(thread: ThreadCoords) -> cute.Tensor:
    """Its diagonal is the gradient of the decay over the chunk."""
    acc, halves = make_accumulator(), (_half(thread, smem.STATE), _half(thread, smem.D_STATE))
    wgmma(acc, *halves, BFloat16, transposed=False, rows=DIM, a_transposed=True)
    return acc


def issue_readers(thread: ThreadCoords) -> cute.Tensor:
    """do or dv, against r."""
    acc, readers = make_accumulator(), thread.smem + smem.READERS + thread.warp_group * TILE_BYTES
    for half in range(2):
        residuals = thread.smem + smem.RESIDUALS + half * TILE_BYTES
        wgmma(acc, readers + half * 2 * TILE_BYTES, residuals, BFloat16, accumulate=half > 0)
    return acc


def issue_d_state(thread: ThreadCoords) -> cute.Tensor:
    """dS against r."""
    acc, residuals = make_accumulator(), thread.smem + smem.RESIDUALS
    wgmma(acc, _half(thread, smem.D_STATE), residuals, BFloat16, columns=DIM, a_transposed=True)
    return acc


def issue_state(thread: ThreadCoords) -> cute.Tensor:
    """S against do and dv."""
    acc = make_accumulator(2 * CHUNK)
    readers = thread.smem + smem.READERS
    wgmma(
        acc,
        _half(thread, smem.STATE),
        readers,
        BFloat16,
        rows=2 * CHUNK,
        columns=DIM,
        a_transposed=True,
    )
    return acc


def issue_inverse(thread: ThreadCoords, product: ptx.Parts) -> cute.Tensor:
    """From a product against r, that against u."""
    acc, terms = make_accumulator(), (x for x in ptx.part_pairs(2) if x[0] < len(product))
    for index, (i, j) in enumerate(terms):
        wgmma(acc, product[i], thread.smem + smem.INVERSE[j], BFloat16, accumulate=index > 0)
    return acc


def diagonal(thread: ThreadCoords, matrix: cute.Tensor) -> list[Float32]:
    """At the thread's two rows."""
    lane, entries, found = thread.lane, elements(matrix), []
    for half in range(2):
        pair = entries[6 * half : 6 * half + 2]
        for warp in range(1, WARPS):
            others = entries[8 * warp + 6 * half :]
            pair = [select(thread.warp == warp, others[i], pair[i]) for i in range(2)]
        own = select((lane & 4) == 0, *pair)
        found.append(Float32(cute.arch.shuffle_sync(own, (lane & 28) + (lane >> 3))))
    return found


def largest(entries: list[Float32]) -> Float32:
    magnitudes = [smem.magnitude(x) for x in entries]
    chains = [functools.reduce(cute.arch.fmax, magnitudes[i::4]) for i in range(4)]
    return functools.reduce(cute.arch.fmax, chains)


def _sign(call: Call, thread: ThreadCoords) -> Float32:
    return select(thread.warp_group == 0, call.scale, -1.0)


def post_largest_pair(call: Call, thread: ThreadCoords, pairs: cute.Tensor) -> None:
    found = largest(elements(pairs)) * smem.magnitude(_sign(call, thread))
    smem.post_maximum(thread, smem.PAIR, found)


def pair_exponent(thread: ThreadCoords, of_rows: Int32, of_beta: Int32) -> Int32:
    of_terms = smem.largest_exponent(thread, smem.STATE_TERM) + of_rows + cutlass.max(of_beta, 0)
    exponent = TOP_EXPONENT.value - smem.largest_exponent(thread, smem.PAIR)
    exponent = cutlass.min(exponent, _EXPONENT_RANGE - of_terms)
    exponent = cutlass.min(exponent, _EXPONENT_RANGE - cutlass.max(of_rows, 0))
    return Int32(cutlass.max(exponent, -_EXPONENT_RANGE - cutlass.min(of_rows, 0)))


def _store_within_blocks(thread: ThreadCoords, pairs: Block, warp: int) -> None:
    """In each block, the thread's two readers are 4 `warp` and 2 more, or the tokens after them."""
    lane, block, is_odd = thread.lane, thread.lane & 3, (thread.lane >> 2) & 1
    is_within = lane >> 3 == block
    corner = swizzled_offset(2 * block, 4 * thread.warp_group) + 4 * block
    for half, row in enumerate(pairs):
        reader = 4 * warp + 2 * half
        own = thread.smem + smem.OWN + thread.warp_group * (smem.WRITE_SCALE - smem.OWN)
        entry = select(is_odd == 0, row[reader], row[reader + 1])
        ptx.store_shared(own + 4 * (BLOCK * block + is_odd + reader), [entry], is_within)
        for writer in range(reader + 1):
            level = ((reader + 1) ^ writer).bit_length() - 1
            writers, readers = smem.roles(level)
            down, across = writers.index(writer), readers.index(reader + (level == 0))
            offset = (corner ^ 16 * (across // 2 ^ down % 2)) + 2 * (
                is_odd if level else across % 2
            )
            offset += smem.PAIRS[level] + (8 * (down // 2) + down % 2) * ROW_BYTES
            is_reader = is_within if level else is_within & (is_odd == 1)
            ptx.store_shared_half(thread.smem + offset, row[writer], is_reader)


def store_pairs(call: Call, thread: ThreadCoords, pairs: cute.Tensor, exponent: Int32) -> None:
    """Each goes to its level's matrix, and a token's with itself to a vector."""
    factor = _sign(call, thread) * smem.power(exponent)
    entries = [x * factor for x in elements(pairs)]
    words, reader, writer = pack(entries, Float16), thread.lane >> 3, thread.lane & 3
    for bit, matrix in enumerate(smem.PAIRS[smem.INNER_LEVELS :]):
        meets = (writer < reader) & ((writer ^ reader) >> bit == 1)
        tile = thread.smem + matrix + thread.warp_group * TILE_BYTES
        for step in range(4):
            masked = [select(meets, word, 0) for word in words[4 * step : 4 * step + 4]]
            ptx.stmatrix(transposed_matrix_address(thread, tile, step), masked, transposed=True)
    for warp in range(WARPS):
        store = functools.partial(_store_within_blocks, thread, smem.block_of(entries), warp)
        _only_if(thread.warp == warp, store)
