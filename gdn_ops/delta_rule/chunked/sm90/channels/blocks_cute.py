"""What a warp does with its block alone: the gates, and the pairs of tokens within the block.

The spans and levels are those of `channels.spans_triton`. All sums of gates within a block take the
same fp16 roundings of them, so the result is exact for gates that are off by a relative 2^-11.
"""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Boolean, Constexpr, Float16, Float32, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row
from gdn_ops._device.cute.gates import LOG2_E, exp, inverse_norm, sigmoid
from gdn_ops._device.cute.ptx import WARP, asm, mma_sync, multiply_words, pack, select, unpack
from gdn_ops._device.cute.threads import ThreadCoords, quad_reduce
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.channels.spans_triton import TOP_EXPONENT
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels.products_cute import only_if, rounding_errors
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, GROUP, GROUPS, Chunk
from gdn_ops.delta_rule.chunked.sm90.channels.variant import Channels, ChannelVariant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

_LINE_BYTES = 128
_ONES = 0x3C003C00
_LOWEST_GATES = -0x27002700  # -160 in both halves of a word: exp2 of it is zero in fp32
_LATER_TOKENS = (0, 1, 8, 9)
_TWIN_COSINE = 0.985
_SUMS = 7  # accumulators: for each half three levels, and the level between the halves
# log(1 + s) / s on [0, 1], as in `channels.gates_triton.softplus`.
_LOG1P = (-0.00854356394, 0.0441569148, -0.107874095, 0.177684528, -0.24509302, 0.332795567)
_LOG1P_END = (-0.499979274, 1.0)


def _gate_token(thread: ThreadCoords) -> Int32:
    """Gates are B operands. Lane 4 r + c has channels 4 r to 4 r + 3, of this and later tokens."""
    return BLOCK * thread.warp + 2 * (thread.lane & 3)


def fetch_gates(
    variant: ChannelVariant,
    call: Call,
    channels: Channels,
    thread: ThreadCoords,
    chunk: Chunk,
    group: Int32 | int,
) -> list[Int32]:
    size, token, stride = variant.g.itemsize, _gate_token(thread), Int64(call.strides.g)
    first = (chunk.top + token) * stride + chunk.head * channels.g_head_stride
    first = ptx.opaque(call.at.g + size * (first + Int64(thread.lane & 28)))
    first += Int64(size * GROUP * group)
    tokens = select(Int32(group) < GROUPS, chunk.tokens, 0)
    return [
        word
        for more in _LATER_TOKENS
        for word in ptx.load_global_or_zero(
            first + size * more * stride, token + more < tokens, size
        )
    ]


def _activate(variant: ChannelVariant, raw: Float32, bias: Float32, rate: Float32) -> Float32:
    """The gate, but for a factor. The bias comes multiplied by `_slope`."""
    if variant.A_log is None:
        return raw
    x = raw * _slope(variant, rate) + bias
    if variant.is_bounded:
        return cute.arch.rcp_approx(1.0 + ptx.exp2(x))
    small = ptx.exp2(-asm("abs.f32 $0, $1;", [Float32], x, pure=True)[0])
    terms = [LOG2_E * term for term in _LOG1P + _LOG1P_END]
    fit: Any = functools.reduce(lambda total, term: small * total + term, terms)
    return small * fit + cute.arch.fmax(x, 0.0)


def _slope(variant: ChannelVariant, rate: Float32) -> Float32:
    return rate * -LOG2_E if variant.is_bounded else Float32(LOG2_E)


def _gate_operands(
    variant: ChannelVariant,
    channels: Channels,
    thread: ThreadCoords,
    chunk: Chunk,
    group: Int32,
    fetched: list[Int32],
    rate: Float32,
) -> list[list[Int32]]:
    """In base 2, one for each of the thread's channels. Their unrounded sums go to smem."""
    channel, biases = group * GROUP + (thread.lane & 28), [Float32(0.0)] * 4
    if variant.dt_bias is not None:
        biases = ptx.load_shared(thread.smem + rows.BIASES + 4 * channel, Float32, 4)
    factor = Float32(LOG2_E) if variant.A_log is None else -rate
    factor = channels.lower_bound * LOG2_E if variant.is_bounded else factor
    factors = [select(_gate_token(thread) + x < chunk.tokens, factor, 0.0) for x in _LATER_TOKENS]
    gates = [
        _activate(variant, raw, biases[i % 4], rate) * factors[i // 4]
        for i, raw in enumerate(ptx.widen_words(fetched, variant.g))
    ]
    sums = quad_reduce([sum(gates[i + 4 :: 4], gates[i]) for i in range(4)])
    address = thread.smem + rows.OVER + 4 * (thread.warp * DIM + channel)
    ptx.store_shared(address, sums, only_if=(thread.lane & 3) == 0)
    floor, lowest = "max.NaN.f16x2 $0, $1, $2;", Int32(_LOWEST_GATES)  # 0 times -inf is NaN
    return [
        [asm(floor, [Int32], word, lowest, pure=True)[0] for word in pack(gates[i::4], Float16)]
        for i in range(4)
    ]


def _spans(lane: Int32) -> list[Int32]:
    """Words of 8 x 8 zeros and ones: three levels, the gates after a token's, and the others."""
    token = lane >> 2

    def eight(half: int, looks_back: Any) -> Int32:
        word = Int32(0)
        for i in range(2):
            gate = 2 * (lane & 3) + i
            is_spanned = ((token ^ gate) < half) & ((gate <= token) == looks_back)
            word |= select(is_spanned, Int32(0x3C00 << 16 * i), 0)
        return ptx.opaque(word)

    back = eight(8, token >= 0)
    return [*(eight(half, (token & half) != 0) for half in (1, 2, 4)), back ^ _ONES, back]


def _key_head(call: Call, chunk: Chunk) -> Int32:
    return Int32(Uint32(chunk.head * call.sizes.key_heads) // Uint32(call.sizes.value_heads))


def prefetch_chunk(
    variant: ChannelVariant, call: Call, channels: Channels, thread: ThreadCoords, chunk: Chunk
) -> None:
    """Into L2. Two lanes share a row."""
    at, strides, token = call.at, call.strides, BLOCK * thread.warp + (thread.lane >> 1)
    row, line, exists = (
        Int64(chunk.top + token),
        _LINE_BYTES * (thread.lane & 1),
        token < chunk.tokens,
    )
    key_head, size = _key_head(call, chunk), variant.g.itemsize
    for first, (by_token, by_head) in ((at.q, strides.q), (at.k, strides.k)):
        ptx.prefetch_line(first + 2 * (row * by_token + key_head * by_head) + line, exists)
    gates = at.g + size * (row * strides.g + chunk.head * channels.g_head_stride) + line
    for offset in range(0, size * DIM, 2 * _LINE_BYTES):
        ptx.prefetch_line(gates + offset, exists)
    ptx.prefetch_line(at.beta + variant.beta.itemsize * (row * strides.beta + chunk.head), exists)


def _load_rows(
    call: Call, thread: ThreadCoords, chunk: Chunk, first: Int64, strides: Any
) -> list[list[list[Int32]]]:
    """The words of q or k, by half and group."""
    first += 2 * (_key_head(call, chunk) * strides[1]) + Int64(16 * (thread.lane & 3))
    halves = []
    for token in (first_row(thread), first_row(thread) + 8):
        row, exists = ptx.opaque(first + 2 * (chunk.top + token) * strides[0]), token < chunk.tokens
        halves.append([ptx.load_global_or_zero(row + 2 * GROUP * i, exists) for i in range(GROUPS)])
    return halves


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


def _store_rows(
    thread: ThreadCoords, matrix: int, halves: list[list[list[Int32]]], grows: list[Int32]
) -> None:
    for group in range(GROUPS):
        for step in range(2):
            words = [half[group][word] for word in (step, step + 2) for half in halves]
            scaled = unpack(multiply_words(words, grows * 2, BFloat16), BFloat16)
            address = rows.operand(thread, matrix, thread.warp, Int32(group), step)
            ptx.store_shared(address + 16 * thread.lane, pack(scaled, Float16))


def _parameter(first: Int64, dtype: torch.dtype, index: Int64) -> Float32:
    return ptx.widen(ptx.load_bits(first + dtype.itemsize * index, dtype), dtype)


def load_block(
    variant: ChannelVariant, call: Call, thread: ThreadCoords, chunk: Chunk
) -> tuple[Float32, Boolean]:
    """Fill smem with q, k and the vectors. Return the gate's rate, and whether the keys repeat."""
    at, lane, head = call.at, thread.lane, Int64(chunk.head)
    queries = _load_rows(call, thread, chunk, at.q, call.strides.q)
    keys = _load_rows(call, thread, chunk, at.k, call.strides.k)
    tokens = [first_row(thread) + more for more in (0, 8)]
    lasts = [Int64(chunk.top + cutlass.min(token, chunk.tokens - 1)) for token in tokens]
    betas = [_parameter(at.beta, variant.beta, x * call.strides.beta + head) for x in lasts]
    rate = Float32(1.0) if variant.A_log is None else exp(_parameter(at.A_log, variant.A_log, head))
    if variant.dt_bias is not None:
        channel = WARP * thread.warp + lane
        bias = _parameter(at.dt_bias, variant.dt_bias, head * DIM + channel)
        ptx.store_shared(thread.smem + rows.BIASES + 4 * channel, [bias * _slope(variant, rate)])

    grows, repeats = [], Boolean(True)
    for half, token in enumerate(tokens):
        by_keys = by_queries = [Float32(0.0)] * 4
        for q, k in zip(queries[half], keys[half], strict=True):
            for step in (slice(0, 2), slice(2, 4)):
                both = [x[i] for i in range(4)[step] for x in (q, k)]
                by_keys = mma_sync(both, k[step], by_keys, BFloat16)
                by_queries = mma_sync(both, q[step], by_queries, BFloat16)
        repeats &= _has_twins(lane, by_keys[2:])
        own, factors = _diagonal(lane, by_keys[:2]), []
        for pair in (by_queries[:2], by_keys[2:]):
            square = _diagonal(lane, pair)
            grow, shrink = _powers(square)
            factors.append(shrink * inverse_norm(square) if variant.l2norm_qk else shrink)
            grows += pack([grow, grow], BFloat16)
            own *= grow
        beta = sigmoid(betas[half]) if variant.sigmoid_beta else betas[half]
        weight = select(token < chunk.tokens, beta * call.beta_scale * factors[1], 0.0)
        # The four lanes that have a token store one vector each.
        entry = factors[0] * call.scale
        for index, other in enumerate((factors[1], weight, own), 1):
            entry = select(lane & 3 == index, other, entry)
        address = thread.smem + rows.QUERY_FACTORS + 4 * ((lane & 3) * CHUNK + token)
        ptx.store_shared(address, [entry])
    _store_rows(thread, rows.QUERIES, queries, grows[::2])
    _store_rows(thread, rows.KEYS, keys, grows[1::2])
    return rate, repeats


def _add_group(
    thread: ThreadCoords,
    repeats: Boolean,
    group: Int32,
    gates: list[list[Int32]],
    spans: list[Int32],
    sums: cute.Tensor,
) -> None:
    """Add these channels' pairs, and replace their rows in smem by decayed ones.

    Both triangles and the writes share the decays' roundings, which similar keys therefore forgive.
    """

    def address(matrix: int, step: int) -> Int32:
        return rows.operand(thread, matrix, thread.warp, group, step) + 16 * thread.lane

    def add(index: int, queries: list[Int32], keys: list[Int32], others: list[Int32]) -> None:
        """Eight tokens against eight: two entries for the queries, and two for the keys."""
        for q, k, other in zip(queries, keys, others, strict=True):
            acc = mma_sync([q, k], [other], elements(sums, 4 * index, 4), Float16)
            assign(sums, acc, 4 * index)

    def decays(span: list[Int32], operands: list[list[Int32]]) -> list[Int32]:
        logs = [mma_sync(span, b, [Float32(0.0)] * 4, Float16) for b in operands]
        return pack([ptx.exp2(x[i]) for i in (0, 2, 1, 3) for x in logs], Float16)

    def store_low(step: int, k: list[Int32], to_end: list[Int32], carried: list[Int32]) -> None:
        low = rounding_errors(k, to_end, carried)
        ptx.stmatrix(rows.step_address(thread, rows.LOW_CARRIED, thread.warp, group, step), low)

    (*levels, on, back), zero, ones = spans, Int32(0), Int32(_ONES)
    for step in range(2):
        q, k = (ptx.load_shared(address(x, step), Int32, 4) for x in (rows.QUERIES, rows.KEYS))
        pair, widest = gates[2 * step : 2 * step + 2], []
        for half, between_halves in enumerate((on, back)):
            for first, two in ((0, levels[:2]), (2, [levels[2], between_halves])):
                found = decays(two, [x[half : half + 1] for x in pair])
                for level, factors in enumerate((found[::2], found[1::2]), first):
                    queries, keys = (multiply_words(x[half::2], factors, Float16) for x in (q, k))
                    if level < 3:
                        add(3 * half + level, queries, keys, keys)
                    else:
                        widest.append((queries, keys))
        add(_SUMS - 1, *widest[1], widest[0][1])
        from_start = decays([back, ones, zero, back], pair)
        ptx.store_shared(address(rows.QUERIES, step), multiply_words(q, from_start, Float16))
        ptx.store_shared(address(rows.KEYS, step), multiply_words(k, from_start, Float16))
        to_end = decays([on, zero, ones, on], pair)
        carried = multiply_words(k, to_end, Float16)
        ptx.stmatrix(rows.step_address(thread, rows.CARRIED, thread.warp, group, step), carried)
        only_if(repeats, functools.partial(store_low, step, k, to_end, carried))


def _assemble(lane: Int32, sums: list[Float32], diagonal: list[Float32]) -> list[Float32]:
    """A block from its levels. `sums` starts at the entries of the queries, or of the keys."""
    row, halves = lane >> 2, []
    for half in range(2):
        for i in range(2):
            column, entry = 2 * (lane & 3) + i, diagonal[half]
            for level in range(3):
                entry = select((row ^ column) >> level == 1, sums[12 * half + 4 * level + i], entry)
            halves.append(select(row >= column, entry, 0.0))
    return halves[:2] + sums[4 * (_SUMS - 1) :][:2] + [Float32(0.0)] * 2 + halves[2:]


@cute.jit
def pair_within_block(
    variant: Constexpr,
    call: Call,
    channels: Channels,
    thread: ThreadCoords,
    chunk: Chunk,
    fetched: cute.Tensor,
    rate: Float32,
    repeats: Boolean,
    scores: cute.Tensor,
    lower: cute.Tensor,
) -> None:
    """Fill `scores` and `lower` with their diagonal blocks. `fetched` has the first gates."""
    spans, sums = _spans(thread.lane), cute.make_rmem_tensor(4 * _SUMS, Float32)
    sums.fill(0.0)
    for group in cutlass.range(GROUPS, unroll=1):
        gates = _gate_operands(variant, channels, thread, chunk, group, elements(fetched), rate)
        assign(fetched, fetch_gates(variant, call, channels, thread, chunk, group + 1))
        _add_group(thread, repeats, group, gates, spans, sums)
    assign(scores, _assemble(thread.lane, elements(sums), rows.load_by_token(thread, rows.OWN)))
    assign(lower, _assemble(thread.lane, elements(sums)[2:], [Float32(0.0)] * 2))
