"""The work that goes by token: the l2norm and beta, and at the end their gradients.

Four lanes share a token, and each has four pieces of eight channels.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Boolean, Float16, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import times
from gdn_ops._device.cute.gates import inverse_norm, sigmoid
from gdn_ops._device.cute.ptx import pack, select, unpack
from gdn_ops._device.cute.threads import ThreadCoords, quad_reduce
from gdn_ops._device.cute.tiles import TILE_BYTES, swizzled_offset
from gdn_ops.delta_rule.chunked.channels.spans_triton import TOP_EXPONENT
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.copy_cute import (
    Chunk,
    dense_strides,
    row_address,
)
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.gates_cute import absent_gates
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import power
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import GROUP_SUMS, Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

FETCHED_WORDS = 33
_PIECES = range(4)
_BETA_RANGE = 24  # of the exponent that scales it


class Token(NamedTuple):
    rows: list[list[Int32]]  # the words of q and of k
    beta: Int32  # its raw bits

    @classmethod
    def of(cls, fetched: list[Int32]) -> "Token":
        return cls([fetched[:16], fetched[16:32]], fetched[32])


class Exponents(NamedTuple):
    """Of the powers of two that bring a chunk's operands into fp16's range."""

    rows: Int32
    beta: Int32
    pairs: Int32


def _place(thread: ThreadCoords) -> Int32:
    return 8 * smem.warp_in_block(thread) + (thread.lane >> 2)


def _token(thread: ThreadCoords) -> Int32:
    return smem.token_at(_place(thread))


def _piece(thread: ThreadCoords, index: int) -> Int32:
    """Within its tile. Neighbouring places start in different halves, and so in different banks."""
    return (thread.lane & 7) ^ (4 * (index & 1))


def _in_smem(thread: ThreadCoords, matrix: int, index: int) -> Int32:
    offset = swizzled_offset(_place(thread), _piece(thread, index))
    return thread.smem + offset + (matrix + index // 2 * TILE_BYTES)


def _in_row(thread: ThreadCoords, row: Int64, index: int) -> Int64:
    return row + Int64(16 * _piece(thread, index)) + index // 2 * 128


def _dot(xs: list[Float32], ys: list[Float32]) -> Float32:
    products = times(xs, ys)
    return quad_reduce([sum(products[2::2], products[0]) + sum(products[3::2], products[1])])[0]


def fetch_token(variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk) -> list[Int32]:
    at, strides, token, words = call.at, call.strides, _token(thread), []
    for first, stride in ((at.q, strides.q), (at.k, strides.k)):
        row = row_address(first, stride, chunk.top + token, chunk.key_head)
        for i in _PIECES:
            words += ptx.load_global_or_zero(_in_row(thread, row, i), token < chunk.tokens)
    last = select(token < chunk.tokens, chunk.top + token, 0)
    beta = row_address(at.beta, strides.beta, last, chunk.head, variant.beta.itemsize)
    return [*words, ptx.load_bits(beta, variant.beta)]


def _beta(variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk, bits: Int32) -> Float32:
    raw = ptx.widen(bits, variant.beta)
    beta = (sigmoid(raw) if variant.sigmoid_beta else raw) * call.beta_scale
    return select(_token(thread) < chunk.tokens, beta, 0.0)


def measure(
    variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk, token: Token
) -> list[Float32]:
    """The l2norm's factors. This posts the largest row and beta."""
    squares = [_dot(x, x) for x in (unpack(words, BFloat16) for words in token.rows)]
    factors = [inverse_norm(x) if variant.l2norm_qk else Float32(1.0) for x in squares]
    smem.post_maximum(thread, smem.SQUARE, cute.arch.fmax(*times(times(squares, factors), factors)))
    beta = _beta(variant, call, thread, chunk, token.beta)
    smem.post_maximum(thread, smem.BETA, smem.magnitude(beta))
    return factors


def store_operands(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    chunk: Chunk,
    token: Token,
    factors: list[Float32],
) -> tuple[Int32, Int32]:
    """q, k and beta k. Returns the first two of `Exponents`."""
    of_rows = TOP_EXPONENT.value - (smem.largest_exponent(thread, smem.SQUARE) >> 1)
    of_beta = -smem.largest_exponent(thread, smem.BETA)
    of_beta = Int32(cutlass.max(cutlass.min(of_beta, _BETA_RANGE), -_BETA_RANGE))
    beta = _beta(variant, call, thread, chunk, token.beta) * power(of_beta)
    ptx.store_shared(thread.smem + smem.BETAS + 4 * _token(thread), [beta], thread.lane & 3 == 0)
    by_query, by_key = (x * power(of_rows) for x in factors)
    targets = ([(smem.QUERIES, by_query)], [(smem.KEYS, by_key), (smem.WRITES, by_key * beta)])
    for words, matrices in zip(token.rows, targets, strict=True):
        for i in _PIECES:
            # Unpacked anew: what `measure` unpacked would take twice the registers till here.
            entries = ptx.unpack_again(words[4 * i : 4 * i + 4])
            for matrix, factor in matrices:
                scaled = pack([x * factor for x in entries], Float16)
                ptx.store_shared(_in_smem(thread, matrix, i), scaled)
    return of_rows, of_beta


def _load_row(thread: ThreadCoords, matrix: int, dtype: object) -> list[Float32]:
    pieces = [ptx.load_shared(_in_smem(thread, matrix, i), Int32, 4) for i in _PIECES]
    return unpack([word for piece in pieces for word in piece], dtype)


def _add_to_group(
    call: Call,
    thread: ThreadCoords,
    which: int,
    member: Int32,
    is_last: Boolean,
    row: list[Float32],
) -> list[Float32]:
    """The sums so far wait in global memory, where only this thread reads them."""
    first = Int64(cute.arch.block_idx()[0]) * GROUP_SUMS + Int64(4 * smem.thread_in_block(thread))
    first = call.at.group_sums + 4 * (first + which * GROUP_SUMS // 2)
    addresses = [first + 16 * smem.THREADS * i for i in range(len(row) // 4)]
    earlier = [x for at in addresses for x in ptx.load_global_or_zero(at, member > 0)]
    sums = [x + y for x, y in zip(row, ptx.widen_words(earlier, torch.float32), strict=True)]
    for i, address in enumerate(addresses):
        ptx.store_global(address, sums[4 * i : 4 * i + 4], only_if=~is_last)
    return sums


def store_row_gradient(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    chunk: Chunk,
    which: int,
    factors: list[Float32],
    exponents: Exponents,
) -> None:
    """dq or dk, from that of the normalised row in smem."""
    at, sizes, token = call.at, call.sizes, _token(thread)
    sides = ((smem.D_QUERIES, smem.QUERIES, at.d_q), (smem.D_KEYS, smem.KEYS, at.d_k))
    (staged, operand, target), factor = sides[which], power(-sum(exponents))
    factor *= factors[which] if variant.l2norm_qk else 1.0
    row, is_stored = [x * factor for x in _load_row(thread, staged, BFloat16)], token < chunk.tokens
    if variant.l2norm_qk:
        unit, shrink = _load_row(thread, operand, Float16), power(-exponents.rows)
        along = _dot(row, unit) * shrink * -shrink
        row = [x + y * along for x, y in zip(row, unit, strict=True)]
    if variant.is_grouped:
        member = chunk.head - chunk.key_head * sizes.group
        row = _add_to_group(call, thread, which, member, member == sizes.group - 1, row)
        is_stored &= member == sizes.group - 1
    first = row_address(target, dense_strides(sizes.key_heads), chunk.top + token, chunk.key_head)
    for i in _PIECES:
        words = pack(row[8 * i : 8 * i + 8], BFloat16)
        ptx.store_global(_in_row(thread, first, i), words, only_if=is_stored)


def copy_gates(variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk) -> None:
    """Start to. They take the room of just the gradients that this thread has read."""
    token, size = _token(thread), variant.g.itemsize
    first = row_address(call.at.g, call.strides.g, chunk.top + token, chunk.head, size)
    for i in range(2 * size):
        target = _in_smem(thread, smem.GATES, i)
        ptx.cp_async(target, _in_row(thread, first, i), only_if=token < chunk.tokens)
        ptx.store_shared(target, [Int32(absent_gates(variant))] * 4, only_if=token >= chunk.tokens)


def copy_gate_gradients(variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk) -> None:
    """If they went to smem."""
    if variant.g.itemsize == 2:
        token, strides = _token(thread), dense_strides(call.sizes.value_heads)
        first = row_address(call.at.d_g, strides, chunk.top + token, chunk.head)
        pieces = [ptx.load_shared(_in_smem(thread, smem.D_GATES, i), Int32, 4) for i in _PIECES]
        for i, words in enumerate(pieces):
            ptx.store_global(_in_row(thread, first, i), words, only_if=token < chunk.tokens)


def store_beta_gradient(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    chunk: Chunk,
    bits: Int32,
    exponents: Exponents,
) -> None:
    """As `gates_triton.beta_gradient`."""
    token, lane, heads = _token(thread), thread.lane & 3, call.sizes.value_heads
    shares = thread.smem + smem.D_BETAS + 4 * (token + 2 * CHUNK * lane)
    first, second = (ptx.load_shared(shares + more, Float32)[0] for more in (0, 4 * CHUNK))
    summed = quad_reduce([first + second])[0] * power(-exponents.rows)
    summed *= power(-exponents.rows - exponents.pairs)
    (write_scale,) = ptx.load_shared(thread.smem + smem.WRITE_SCALE + 4 * token, Float32)
    beta = _beta(variant, call, thread, chunk, bits)
    quotient = write_scale * -power(-exponents.pairs) * cute.arch.rcp_approx(beta)
    d_beta = select(beta > 1 / 8, quotient, summed) * call.beta_scale
    if variant.sigmoid_beta:
        raw = ptx.widen(bits, variant.beta)
        d_beta *= sigmoid(raw) * sigmoid(-raw)
    size = variant.beta.itemsize
    address = row_address(call.at.d_beta, (heads, 1), chunk.top + token, chunk.head, size)
    ptx.store_rounded(address, d_beta, variant.beta, (token < chunk.tokens) & (lane == 0))
