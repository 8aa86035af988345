"""The products over V: the corrections u, the gradients of the pairs, and the states' terms.

The formulas are those of `channels.pair_gradients_triton`. The first warp group takes the pairs
with a query, and the second those of two keys.
"""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float16, Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import store_fragment
from gdn_ops._device.cute.ptx import pack, select, split
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import (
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


def load_inverse(thread: ThreadCoords) -> ptx.Parts:
    """As an A operand, with both its rows and its columns by place."""
    lane, block = thread.lane, thread.lane & 3
    piece = 4 * (lane >> 3) + (thread.warp ^ block)
    first = thread.smem + smem.INVERSE + BLOCK * block * 4 * CHUNK + 16 * piece + (lane & 4)
    rows = [
        [ptx.load_shared(first + (4 * CHUNK * t + 8 * half), Float32)[0] for t in range(BLOCK)]
        for half in range(2)
    ]
    return split(smem.entries_of(rows), BFloat16, 2)


def issue_corrections(thread: ThreadCoords, inverse: ptx.Parts) -> tuple[cute.Tensor, cute.Tensor]:
    """With them, a matrix whose diagonal is the gradient of the decay over the chunk."""
    corrections, across = make_accumulator(DIM), make_accumulator()
    for index, part in enumerate(reversed(inverse)):
        options: dict[str, Any] = {"columns": DIM, "transposed": False, "accumulate": index > 0}
        wgmma(corrections, part, thread.smem + smem.RESIDUALS, BFloat16, **options)
    halves = (_half(thread, smem.STATE), _half(thread, smem.D_STATE))
    wgmma(across, *halves, BFloat16, transposed=False, rows=DIM, a_transposed=True)
    return corrections, across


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


def store_corrections(thread: ThreadCoords, words: list[Int32]) -> None:
    """Both warp groups have them all."""
    half = [select(thread.warp_group == 0, words[i], words[i + 16]) for i in range(16)]
    store_fragment(thread, thread.smem + smem.CORRECTIONS + thread.warp_group * TILE_BYTES, half)


def issue_pairs(thread: ThreadCoords, corrections: ptx.Parts) -> cute.Tensor:
    """Rows are writers. Among similar keys their u cancel, so it has two parts."""
    pairs = make_accumulator()
    readers = thread.smem + smem.D_OUTPUT + thread.warp_group * (smem.D_VALUE - smem.D_OUTPUT)
    for index, part in enumerate(reversed(corrections)):
        wgmma(pairs, part, readers, BFloat16, columns=DIM, accumulate=index > 0)
    return pairs


def issue_state_terms(thread: ThreadCoords) -> list[cute.Tensor]:
    """S do, S dv and dS u."""
    terms = [make_accumulator() for _ in range(3)]
    states = (smem.STATE, smem.STATE, smem.D_STATE)
    tokens = (smem.D_OUTPUT, smem.D_VALUE, smem.CORRECTIONS)
    for acc, state, rows in zip(terms, states, tokens, strict=True):
        wgmma(
            acc, _half(thread, state), thread.smem + rows, BFloat16, columns=DIM, a_transposed=True
        )
    return terms


def _largest(entries: list[Float32]) -> Float32:
    magnitudes = [smem.magnitude(x) for x in entries]
    chains = [functools.reduce(cute.arch.fmax, magnitudes[i::4]) for i in range(4)]
    return functools.reduce(cute.arch.fmax, chains)


def _sign(call: Call, thread: ThreadCoords) -> Float32:
    return select(thread.warp_group == 0, call.scale, -1.0)


def post_largest_pair(call: Call, thread: ThreadCoords, pairs: cute.Tensor) -> None:
    largest = _largest(elements(pairs)) * smem.magnitude(_sign(call, thread))
    smem.post_maximum(thread, smem.PAIR, largest)


def post_largest_term(thread: ThreadCoords, terms: list[cute.Tensor]) -> None:
    smem.post_maximum(thread, smem.STATE_TERM, _largest([x for y in terms for x in elements(y)]))


def pair_exponent(thread: ThreadCoords, of_rows: Int32, of_beta: Int32) -> Int32:
    of_terms = smem.largest_exponent(thread, smem.STATE_TERM) + of_rows + cutlass.max(of_beta, 0)
    exponent = TOP_EXPONENT.value - smem.largest_exponent(thread, smem.PAIR)
    exponent = cutlass.min(exponent, _EXPONENT_RANGE - of_terms)
    exponent = cutlass.min(exponent, _EXPONENT_RANGE - cutlass.max(of_rows, 0))
    return Int32(cutlass.max(exponent, -_EXPONENT_RANGE - cutlass.min(of_rows, 0)))


def _store_within_blocks(thread: ThreadCoords, pairs: Block, warp: int) -> None:
    """In each block, the thread's two writers are 4 `warp` and 2 more, or the tokens after them."""
    lane, block, is_odd = thread.lane, thread.lane & 3, (thread.lane >> 2) & 1
    is_within = lane >> 3 == block
    for half, row in enumerate(pairs):
        writer = 4 * warp + 2 * half
        own = thread.smem + smem.OWN + thread.warp_group * (smem.WRITE_SCALE - smem.OWN)
        entry = select(is_odd == 0, row[writer], row[writer + 1])
        ptx.store_shared(own + 4 * (BLOCK * block + is_odd + writer), [entry], is_within)
        for level in (level for level in range(smem.INNER_LEVELS) if not writer >> level & 1):
            writers, readers = smem.roles(level)
            index = writers.index(writer)
            place = 8 * (index // 2) + 2 * block + (is_odd if level else index % 2)
            is_writer = is_within if level else is_within & (is_odd == 0)
            for piece in range(4):
                two = readers[2 * piece : 2 * piece + 2]
                meets = [(reader ^ writer) >> level == 1 for reader in two]
                if any(meets):
                    entries = [
                        row[t] if x else Float32(0.0) for t, x in zip(two, meets, strict=True)
                    ]
                    offset = swizzled_offset(place, 4 * thread.warp_group + piece) + 4 * block
                    address = thread.smem + smem.PAIRS[level] + offset
                    ptx.store_shared(address, pack(entries, Float16), is_writer)


def store_pairs(call: Call, thread: ThreadCoords, pairs: cute.Tensor, exponent: Int32) -> None:
    """Each goes to its level's matrix, and a token's with itself to a vector."""
    factor = _sign(call, thread) * smem.power(exponent)
    entries = [x * factor for x in elements(pairs)]
    words, writer, reader = pack(entries, Float16), thread.lane >> 3, thread.lane & 3
    for bit, matrix in enumerate(smem.PAIRS[smem.INNER_LEVELS :]):
        meets = (writer < reader) & ((writer ^ reader) >> bit == 1)
        tile = thread.smem + matrix + thread.warp_group * TILE_BYTES
        store_fragment(thread, tile, [select(meets, word, 0) for word in words])
    for warp in range(WARPS):
        store = functools.partial(_store_within_blocks, thread, smem.block_of(entries), warp)
        _only_if(thread.warp == warp, store)
