"""The levels, from the whole chunk down to single tokens.

At a level, a reader is decayed from the start of its half and a writer to the end of its own. One
level up, each has one more factor: the decay over the other half. So by Horner's rule, a step down
multiplies the gradients by that decay, and an MMA adds the level's pairs. Before that MMA, a half's
operands times their gradients are the gradient of the other half's gates, all of which they span.
No term reaches a gate that it does not span, so none has to cancel.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import times, transposed_matrix_address
from gdn_ops._device.cute.ptx import pack, select, unpack
from gdn_ops._device.cute.threads import ThreadCoords, pingpong_arrive, pingpong_wait
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    TILE_BYTES,
    assign,
    elements,
    make_accumulator,
    swizzled_offset,
    wgmma,
)
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import BLOCK, Block, entries_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

Chore = Callable[[ThreadCoords], None]


class Sides(NamedTuple):
    """Operands, or their gradients."""

    queries: Block
    reads: Block
    writes: Block


def _load(thread: ThreadCoords, matrix: int, tokens: Sequence[int]) -> Block:
    """These tokens, and perhaps others. Loading them at each level saves 48 registers."""
    lane, eights = thread.lane, sorted({token // 2 for token in tokens})
    row = (lane & 7) + (lane >> 4) * 8 * (eights[1] - eights[0])
    first = thread.smem + thread.warp_group * TILE_BYTES
    first += swizzled_offset(row, 2 * thread.warp + ((lane >> 3) & 1))
    block: Block = [[None] * BLOCK for _ in range(2)]
    for two in zip(eights[::2], eights[1::2], strict=True):
        words = ptx.ldmatrix(first + (matrix + 8 * ROW_BYTES * two[0]), transposed=True)
        for word, (eight, half) in zip(words, itertools.product(two, range(2)), strict=True):
            block[half][2 * eight : 2 * eight + 2] = unpack([word], Float16)
    return block


def _load_sides(thread: ThreadCoords, level: int) -> Sides:
    writers, readers = smem.roles(level)
    queries, keys = (_load(thread, matrix, readers) for matrix in (smem.QUERIES, smem.KEYS))
    return Sides(queries, keys, _load(thread, smem.WRITES, writers))


def _decay_readers(
    rows: list[list[Float32]], decays: list[Float32], tokens: range, first: Float32 | None = None
) -> Float32:
    """From the first token's start, where the decay is `first`. Returns that after the last."""
    for token in tokens:
        first = decays[token] if first is None else first * decays[token]
        for row in rows:
            row[token] *= first
    return first


def _decay_writers(
    row: list[Float32], decays: list[Float32], tokens: range, last: Float32 | None = None
) -> Float32:
    for token in reversed(tokens):
        if last is not None:
            row[token] *= last
        last = decays[token] if last is None else last * decays[token]
    return last


def _step_down(
    gradients: list[Float32], operands: list[Float32], tokens: range, decay: Float32, total: Float32
) -> Float32:
    for token in tokens:
        gradients[token] *= decay
        total += gradients[token] * operands[token]
    return total


def _add_pairs(
    thread: ThreadCoords,
    level: int,
    gradients: Sides,
    operands: Sides,
    meanwhile: Chore,
) -> None:
    writers, readers = smem.roles(level)
    tokens, matrix = (readers, readers, writers), thread.smem + smem.PAIRS[level]
    queries, reads, writes = (
        pack(entries_of(*x), Float16) for x in zip(operands, tokens, strict=True)
    )
    rows = 4 * len(writers)
    by_reader, by_writer = make_accumulator(2 * rows), make_accumulator(rows)
    assign(by_reader, entries_of(gradients.queries, readers) + entries_of(gradients.reads, readers))
    assign(by_writer, entries_of(gradients.writes, writers))
    shape: dict[str, Any] = {"rows": rows, "columns": 2 * rows, "accumulate": True}
    warpgroup.fence()
    wgmma(by_reader, writes, matrix, Float16, transposed=False, **shape)
    wgmma(by_writer, queries + reads, matrix, Float16, **shape)
    warpgroup.commit_group()
    meanwhile(thread)
    warpgroup.wait_group(0)
    sums, count = elements(by_reader) + elements(by_writer), rows // 2
    for side, (block, own) in enumerate(zip(gradients, tokens, strict=True)):
        for row, found in zip(block, smem.block_of(sums[side * count :][:count]), strict=True):
            for token, x in zip(own, found, strict=True):
                row[token] = x


def _exchange(x: Float32, distance: int) -> Float32:
    return Float32(cute.arch.shuffle_sync_bfly(x, distance))


def _between_blocks(
    thread: ThreadCoords,
    level: int,
    gradients: Sides,
    decays: Block,
    others: list[list[Float32]],
    scales: Sequence[Float32 | float],
    d_logs: Block,
) -> Sides:
    bit, operands, tokens = level - smem.INNER_LEVELS, _load_sides(thread, level), range(BLOCK)
    is_later, is_odd = (thread.lane >> bit) & 1 != 0, thread.lane & 1 != 0
    for half in range(2):
        first = last = None
        if bit:
            first, last = (
                select(is_odd, others[half][0], 1.0),
                select(~is_odd, others[half][0], 1.0),
            )
        _decay_readers([x[half] for x in operands[:2]], decays[half], tokens, first)
        _decay_writers(operands.writes[half], decays[half], tokens, last)
        by_query, by_read, by_write = (
            _step_down(x[half], y[half], tokens, select(steps, others[half][bit], 1.0) * scale, 0.0)
            for x, y, steps, scale in zip(
                gradients, operands, (is_later, is_later, ~is_later), scales, strict=True
            )
        )
        total = select(is_later, by_query + by_read, by_write)
        if bit:
            total += _exchange(total, 1)
        d_logs[half][0] += _exchange(total, 1 << bit)
    return operands


def _within_blocks(
    thread: ThreadCoords, level: int, gradients: Sides, decays: Block, d_logs: Block
) -> Sides:
    operands, size = _load_sides(thread, level), 1 << level
    for half in range(2):
        (d_queries, d_reads, d_writes), (queries, reads, writes) = (
            [x[half] for x in sides] for sides in (gradients, operands)
        )
        wholes, d_logs[half] = d_logs[half], []
        for start, whole in zip(range(0, BLOCK, 2 * size), wholes, strict=True):
            earlier, later = range(start, start + size), range(start + size, start + 2 * size)
            over_later = _decay_readers([queries, reads], decays[half], later)
            over_earlier = _decay_writers(writes, decays[half], earlier)
            total = _step_down(d_queries, queries, later, over_earlier, whole)
            d_logs[half].append(_step_down(d_reads, reads, later, over_earlier, total))
            d_logs[half].append(_step_down(d_writes, writes, earlier, over_later, whole))
    return operands


def decays_beside(decays: Block) -> tuple[Block, list[Float32]]:
    """For each channel, those over the other block and the other half, and that over the chunk."""
    others, over_chunk = [], []
    for row in decays:
        # In an order that shares no product with a level, which would keep it in a register.
        own = functools.reduce(operator.mul, times(row[:8], row[8:]))
        beside = _exchange(own, 1)
        others.append([beside, _exchange(own * beside, 2)])
        over_chunk.append(own * beside * others[-1][1])
    return others, over_chunk


def descend(
    here: Callable[[], ThreadCoords],
    gradients: Sides,
    decays: Block,
    others: Block,
    scales: Sequence[Float32],
    chores: Sequence[Chore],
) -> Block:
    """Bring `gradients`, which still lack their `scales`, from the top level to the lowest.

    Returns the gates' gradients so far. Each level's MMAs hide one of the `chores`.
    """
    d_logs: Block = [[Float32(0.0)] for _ in decays]
    for level, meanwhile in zip(reversed(range(smem.LEVELS)), chores, strict=True):
        thread = here()
        if level < smem.INNER_LEVELS:
            operands = _within_blocks(thread, level, gradients, decays, d_logs)
        else:
            factors = scales if level == smem.LEVELS - 1 else [1.0] * 3
            operands = _between_blocks(thread, level, gradients, decays, others, factors, d_logs)
        _add_pairs(thread, level, gradients, operands, meanwhile)
        if level == smem.INNER_LEVELS:
            pingpong_arrive(thread)  # dq and dk may have the room of the pairs so far
    return d_logs


def _store_beta_terms(thread: ThreadCoords, terms: list[Float32]) -> None:
    """Summed over the warp's channels. At each step a lane keeps half of its tokens."""
    for distance in (16, 8, 4):
        keeps_later, count = thread.lane & distance != 0, len(terms) // 2
        terms = [
            select(keeps_later, later, earlier)
            + _exchange(select(keeps_later, earlier, later), distance)
            for earlier, later in zip(terms[:count], terms[count:], strict=True)
        ]
    token = BLOCK * (thread.lane & 3) + 2 * (thread.lane >> 2)
    ptx.store_shared(
        thread.smem + smem.D_BETAS + 4 * (CHUNK * smem.warp_in_block(thread) + token), terms
    )


def finish_tokens(
    thread: ThreadCoords, gradients: Sides, decays: Block, d_logs: Block
) -> Iterator[range]:
    """A reader's own gate, and each token's pair with itself. dq, dk and dbeta then go to smem.

    Yields the tokens whose `d_logs` are complete.
    """
    terms = [Float32(0.0)] * BLOCK
    pingpong_wait(thread)
    for step, tokens in enumerate(smem.FOURS):
        operands = [_load(thread, x, tokens) for x in (smem.QUERIES, smem.KEYS, smem.WRITES)]
        first = thread.smem + 4 * (BLOCK * (thread.lane & 3) + tokens[0])
        owns, betas = (ptx.load_shared(first + x, Float32, 4) for x in (smem.OWN, smem.BETAS))
        for (token, own, beta), half in itertools.product(
            zip(tokens, owns, betas, strict=True), range(2)
        ):
            d_query, d_read, d_write = (x[half][token] for x in gradients)
            query, key, write = (x[half][token] for x in operands)
            d_query, d_read = d_query * decays[half][token], d_read * decays[half][token]
            d_logs[half][token] = d_logs[half][token] + d_query * query + d_read * key
            d_write += own * query
            terms[token] += d_write * key
            gradients.queries[half][token] = d_query + own * write
            gradients.reads[half][token] = d_read + beta * d_write
        for matrix, block in ((smem.D_QUERIES, gradients.queries), (smem.D_KEYS, gradients.reads)):
            tile = thread.smem + matrix + thread.warp_group * TILE_BYTES
            words = pack(entries_of(block, tokens), BFloat16)
            ptx.stmatrix(transposed_matrix_address(thread, tile, step), words, transposed=True)
        yield tokens
    _store_beta_terms(thread, terms)
