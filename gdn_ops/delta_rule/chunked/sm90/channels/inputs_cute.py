"""How a chunk's q, k, gates and beta reach smem, and what is found from them at once."""

import functools
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row
from gdn_ops._device.cute.gates import LOG2_E, exp, inverse_norm, sigmoid
from gdn_ops._device.cute.ptx import WARP, asm, mma_sync, pack, select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    SIDE,
    TILE_BYTES,
    TensorMap,
    assign,
    elements,
    swizzled_offset,
    tensor_map,
    tma_load,
    tma_prefetch,
)
from gdn_ops.delta_rule.chunked.channels.spans_triton import TOP_EXPONENT
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, STEPS, Chunk, only_if
from gdn_ops.delta_rule.chunked.sm90.channels.variant import Channels, ChannelVariant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

_LINE_BYTES = 128
_TWIN_COSINE = 0.985
# log(1 + s) / s on [0, 1], as in `channels.gates_triton.softplus`.
_LOG1P = (-0.00854356394, 0.0441569148, -0.107874095, 0.177684528, -0.24509302, 0.332795567)
_LOG1P_END = (-0.499979274, 1.0)


class RowMaps(NamedTuple):
    q: TensorMap
    k: TensorMap


def row_maps(variant: ChannelVariant, call: Call) -> RowMaps:
    at, strides, shape = call.at, call.strides, (call.sizes.tokens, call.sizes.key_heads, DIM)
    pairs = ((at.q, strides.q), (at.k, strides.k))
    return RowMaps(*(tensor_map(variant.dtype, first, shape, by) for first, by in pairs))


class Fetched(NamedTuple):
    """What a thread has asked of global memory. It has four channels of its block's gates."""

    gates: list[list[Int32]]  # by token
    biases: list[Int32]
    A_log: Int32 | None
    betas: list[Int32]  # at its two tokens


class Measures(NamedTuple):
    """At the thread's two tokens."""

    query_grows: list[Int32]  # bf16 words, with the powers of two that scale the rows
    key_grows: list[Int32]
    own: list[Float32]  # the scaled q . k


@cute.jit
def _load_rows(words: cute.Tensor, first: Int64, stride: Int32, tokens: Int32) -> None:
    """Some words of each of a block's rows, or zeros past its tokens."""
    size = cute.size(words) // BLOCK
    if tokens >= BLOCK:
        for row in cutlass.range_constexpr(BLOCK):
            assign(words, ptx.load_global(first + Int64(stride) * row, Int32, size), size * row)
    else:
        for row in cutlass.range_constexpr(BLOCK):
            address = first + Int64(stride) * row
            assign(words, ptx.load_global_or_zero(address, row < tokens, size), size * row)


class Inputs(NamedTuple):
    variant: ChannelVariant
    call: Call
    channels: Channels
    maps: RowMaps
    full: Int32  # the barrier of q and k

    def _boxes(self, chunk: Chunk) -> list[tuple[TensorMap, tuple[Any, ...], int]]:
        sizes = self.call.sizes
        head = Int32(Uint32(chunk.head * sizes.key_heads) // Uint32(sizes.value_heads))
        return [
            (tensor, (chunk.top, head, tile * SIDE), matrix + tile * TILE_BYTES)
            for tensor, matrix in zip(self.maps, (rows.QUERIES, rows.KEYS), strict=True)
            for tile in range(2)
        ]

    def request_rows(self, thread: ThreadCoords, chunk: Chunk) -> None:
        """One warp calls this."""
        ptx.arrive_expect_tx(ptx.mbarrier(self.full), Int32(4 * TILE_BYTES))
        for tensor, coord, offset in self._boxes(chunk):
            tma_load(tensor, coord, thread.smem + offset, ptx.mbarrier(self.full))

    def await_rows(self, thread: ThreadCoords, chunk: Chunk, phase: Int32) -> None:
        def zero_neighbours() -> None:
            first = BLOCK * thread.warp + (thread.lane >> 3)
            for token in (first + more for more in range(0, BLOCK, 4)):
                address = thread.smem + rows.QUERIES + token * ROW_BYTES + 16 * (thread.lane & 7)
                for tile in range(0, 4 * TILE_BYTES, TILE_BYTES):
                    ptx.store_shared(address + tile, [Int32(0)] * 4, token >= chunk.tokens)
            cute.arch.sync_warp()

        cute.arch.mbarrier_wait(ptx.mbarrier(self.full), phase)
        only_if(chunk.tokens < CHUNK, zero_neighbours)

    def _gates_at(self, chunk: Chunk, token: Int32) -> Int64:
        offset = Int64(chunk.top + token) * self.call.strides.g
        offset += chunk.head * self.channels.g_head_stride
        return self.call.at.g + self.variant.g.itemsize * offset

    def _beta_at(self, chunk: Chunk, token: Int32) -> Int64:
        offset = Int64(chunk.top + token) * self.call.strides.beta + chunk.head
        return self.call.at.beta + self.variant.beta.itemsize * offset

    def prefetch(self, thread: ThreadCoords, chunk: Chunk) -> None:
        """Into L2. One warp calls this."""
        for token in (thread.lane, thread.lane + WARP):
            gates, exists = self._gates_at(chunk, token), token < chunk.tokens
            for offset in range(0, self.variant.g.itemsize * DIM, _LINE_BYTES):
                ptx.prefetch_line(gates + offset, exists)
            ptx.prefetch_line(self._beta_at(chunk, token), exists)
        for tensor, coord, _ in self._boxes(chunk):
            tma_prefetch(tensor, coord)

    def fetch(self, thread: ThreadCoords, chunk: Chunk) -> Fetched:
        variant, at, size = self.variant, self.call.at, self.variant.g.itemsize
        address = self._gates_at(chunk, BLOCK * thread.warp) + Int64(4 * size * thread.lane)
        words, tokens = (
            cute.make_rmem_tensor(BLOCK * size, Int32),
            chunk.tokens - BLOCK * thread.warp,
        )
        _load_rows(words, address, Int32(self.call.strides.g) * size, tokens)
        gates = [elements(words, size * token, size) for token in range(BLOCK)]
        biases, A_log = [], None
        if variant.dt_bias is not None:
            width = variant.dt_bias.itemsize
            first = at.dt_bias + width * Int64(chunk.head * DIM + 4 * thread.lane)
            biases = [ptx.load_bits(first + width * i, variant.dt_bias) for i in range(4)]
        if variant.A_log is not None:
            first = at.A_log + variant.A_log.itemsize * Int64(chunk.head)
            A_log = ptx.load_bits(first, variant.A_log)
        lasts = [cutlass.min(first_row(thread) + more, chunk.tokens - 1) for more in (0, 8)]
        betas = [ptx.load_bits(self._beta_at(chunk, token), variant.beta) for token in lasts]
        return Fetched(gates, biases, A_log, betas)

    def store_gates(self, thread: ThreadCoords, chunk: Chunk, fetched: Fetched) -> None:
        """In base 2 and fp16, where -inf becomes finite. Their sums are of the unrounded ones."""
        variant, lane, factor = self.variant, thread.lane, Float32(LOG2_E)
        slope, biases = Float32(LOG2_E), [Float32(0.0)] * 4
        if variant.A_log is not None:
            factor = -exp(ptx.widen(fetched.A_log, variant.A_log))
        if variant.is_bounded:
            slope, factor = factor * LOG2_E, self.channels.lower_bound * LOG2_E
        if variant.dt_bias is not None:
            biases = [ptx.widen(bits, variant.dt_bias) * slope for bits in fetched.biases]
        # ptxas would move the arithmetic up to the loads, and wait for them there. It must wait for
        # this zero instead.
        zero = Int32(cute.arch.shuffle_sync(lane, 0))
        factor += ptx.widen(zero, torch.float32)
        first = thread.smem + rows.CARRIED + BLOCK * ROW_BYTES * thread.warp
        offset = (lane >> 4) * TILE_BYTES + 8 * (lane & 15)
        tokens, sums = chunk.tokens - BLOCK * thread.warp, None
        for token, words in enumerate(fetched.gates):
            if variant.A_log is not None or variant.g.itemsize < 4:
                words = [word + zero for word in words]
            gates, own = ptx.widen_words(words, variant.g), factor
            if variant.A_log is not None:
                gates = [
                    _activate(variant, x * slope + y) for x, y in zip(gates, biases, strict=True)
                ]
                own = select(token < tokens, factor, 0.0)
            gates = [x * own for x in gates]
            sums = gates if sums is None else [x + y for x, y in zip(sums, gates, strict=True)]
            text = "cvt.rn.satfinite.f16x2.f32 $0, $2, $1;"
            words = [asm(text, [Int32], *gates[i : i + 2], pure=True)[0] for i in (0, 2)]
            ptx.store_shared(first + (offset ^ (16 * (token % 8))) + token * ROW_BYTES, words)
        for i in (0, 2):
            channel = thread.warp * DIM + rows.channel_offset(4 * lane) + 2 * i
            ptx.store_shared(thread.smem + rows.BEFORE + 4 * channel, sums[i : i + 2])

    def measure_rows(
        self, thread: ThreadCoords, chunk: Chunk, fetched: Fetched
    ) -> tuple[Measures, Boolean]:
        """Store the tokens' vectors. With the measures comes whether the block's keys repeat."""
        variant, call, lane = self.variant, self.call, thread.lane
        offset = swizzled_offset(lane & 7, lane >> 4) + (lane & 8) * (rows.KEYS // 8)
        by_keys, by_queries = ([[Float32(0.0)] * 4] * 2 for _ in range(2))
        for step in range(STEPS):
            address = rows.at_step(thread, offset, thread.warp, step) + rows.QUERIES
            halves = [ptx.ldmatrix(address + 8 * half * ROW_BYTES) for half in range(2)]
            for piece in (0, 2):
                for half, words in enumerate(halves):
                    q, k = words[piece : piece + 2]
                    by_keys[half] = mma_sync([q, k], [k], by_keys[half], BFloat16)
                    by_queries[half] = mma_sync([q, k], [q], by_queries[half], BFloat16)

        measures, repeats = Measures([], [], []), Boolean(True)
        for half in range(2):
            token, factors = first_row(thread) + 8 * half, []
            repeats &= _has_twins(lane, by_keys[half][2:])
            own = _diagonal(lane, by_keys[half][:2])
            for grows, pair in zip(
                measures, (by_queries[half][:2], by_keys[half][2:]), strict=False
            ):
                square = _diagonal(lane, pair)
                grow, shrink = _powers(square)
                factors.append(shrink * inverse_norm(square) if variant.l2norm_qk else shrink)
                grows += pack([grow, grow], BFloat16)
                own *= grow
            measures.own.append(own)
            beta = ptx.widen(fetched.betas[half], variant.beta)
            beta = sigmoid(beta) if variant.sigmoid_beta else beta
            weight = select(token < chunk.tokens, beta * call.beta_scale * factors[1], 0.0)
            # Three of the lanes that have a token store one vector each.
            entry = select(lane & 3 == 1, factors[1], factors[0] * call.scale)
            address = thread.smem + rows.QUERY_FACTORS + 4 * ((lane & 3) * CHUNK + token)
            ptx.store_shared(address, [select(lane & 3 == 2, weight, entry)], lane & 3 < 3)
        return measures, repeats


def _activate(variant: ChannelVariant, x: Float32) -> Float32:
    """The gate but for a factor, from its argument in base 2."""
    if variant.is_bounded:
        return cute.arch.rcp_approx(1.0 + ptx.exp2(x))
    small = ptx.exp2(-asm("abs.f32 $0, $1;", [Float32], x, pure=True)[0])
    terms = [LOG2_E * term for term in _LOG1P + _LOG1P_END]
    fit: Any = functools.reduce(lambda total, term: small * total + term, terms)
    return small * fit + cute.arch.fmax(x, 0.0)


def _diagonal(lane: Int32, pair: list[Float32]) -> Float32:
    own = select((lane & 4) == 0, *pair)
    return Float32(cute.arch.shuffle_sync(own, (lane & 28) + (lane >> 3)))


def _has_twins(lane: Int32, products: list[Float32]) -> Boolean:
    """Whether eight keys with these products repeat, with a period of up to four."""
    square, is_twin = _diagonal(lane, products), Boolean(False)
    for i, product in enumerate(products):
        column = 2 * (lane & 3) + i
        limit = _TWIN_COSINE**2 * square * Float32(cute.arch.shuffle_sync(square, 4 * column))
        is_twin |= (product * product > limit) & (column != lane >> 2)
    return cute.arch.popc(cute.arch.vote_ballot_sync(is_twin)) >= 8


def _powers(square: Float32) -> tuple[Float32, Float32]:
    """The power of two that brings a row's length to about 2^TOP_EXPONENT, and its inverse."""
    bits = asm("mov.b32 $0, $1;", [Int32], square, pure=True)[0]
    exponent = ((((bits >> 23) & 255) - 127) >> 1) - TOP_EXPONENT.value
    grow, shrink = (ptx.widen((127 + x) << 23, torch.float32) for x in (-exponent, exponent))
    return grow, shrink
