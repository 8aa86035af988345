"""A thread's gates: from the op's raw arguments to decays, and their gradients back to those."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import transposed_matrix_address
from gdn_ops._device.cute.gates import LOG2_E, exp
from gdn_ops._device.cute.threads import ThreadCoords, quad_reduce
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, swizzled_offset
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.copy_cute import (
    Chunk,
    dense_strides,
    next_rows,
    row_address,
)
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import BLOCK, Block
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM

# log2(1 + s) / s on [0, 1], to a relative 7e-5. The forward's fp16 gates are coarser than that.
_LOG1P = (0.05837191, -0.2245016, 0.4402088, -0.7166318, 1.442601)
_MINUS_INFINITY = {torch.float32: -0x800000, torch.bfloat16: -0x7F0080, torch.float16: -0x3FF0400}
_LARGEST = 1e30  # stands in for an infinity that a zero multiplies


class Parameters(NamedTuple):
    """Raw bits."""

    A_log: Int32 | None
    dt_bias: list[Int32] | None


def _channel(thread: ThreadCoords) -> Int32:
    """The other is 8 further on."""
    return 16 * smem.warp_in_block(thread) + (thread.lane >> 2)


def _rows(
    variant: Variant, thread: ThreadCoords, chunk: Chunk, first: Int64, strides: Any
) -> Iterator[tuple[Int64, Boolean]]:
    """The addresses of the thread's words, with a second 8 channels on, and whether they exist.

    A word has two 16-bit channels of a token, until it is transposed with those of other lanes.
    """
    size, top, channel = variant.g.itemsize, BLOCK * (thread.lane & 3), _channel(thread)
    if size == 2:
        top = smem.token_at(thread.lane >> 2)
        channel = 16 * smem.warp_in_block(thread) + 2 * (thread.lane & 3)
    address = row_address(first, strides, chunk.top + top, chunk.head, size)
    address, left = address + Int64(size * channel), chunk.tokens - top
    for token in range(0, BLOCK, 4 // size):
        yield next_rows(address, Int32(strides[0]), size * token), left > token


def absent_gates(variant: Variant) -> int:
    """A word of the gates that do not decay."""
    return 0 if variant.A_log is None else _MINUS_INFINITY[variant.g]


def load_gates(variant: Variant, thread: ThreadCoords) -> Block:
    """From smem."""
    if variant.g.itemsize == 2:
        tile = thread.smem + smem.GATES + thread.warp_group * TILE_BYTES
        steps = (transposed_matrix_address(thread, tile, step) for step in range(4))
        words = [word for address in steps for word in ptx.ldmatrix(address, transposed=True)]
        return smem.block_of(ptx.widen_words(words, variant.g))
    lane, tile = (
        thread.lane,
        thread.smem + smem.GATES + (smem.warp_in_block(thread) >> 1) * TILE_BYTES,
    )

    def load(half: int, token: int) -> Float32:
        piece = 4 * (thread.warp & 1) + 2 * half + (lane >> 4)
        address = tile + swizzled_offset(2 * (lane & 3) + token % 2, piece) + (lane & 12)
        return ptx.load_shared(address + token // 2 * 8 * ROW_BYTES, Float32)[0]

    return [[load(half, token) for token in range(BLOCK)] for half in range(2)]


def fetch_gates(variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk) -> Block:
    """Their words, from global memory."""
    size, text = (
        variant.g.itemsize,
        "{.reg .pred p; .reg .b64 x; mov.b64 x, $2; setp.ne.b32 p, $3, 0; ",
    )
    for half in range(2):
        text += f"mov.b32 ${half}, {absent_gates(variant)}; "
        text += f"@p ld.global.b32 ${half}, [x+{8 * size * half}]; "
    pairs = [
        ptx.asm(text + "}", [Int32] * 2, address, ptx.select(exists, Int32(1), 0))
        for address, exists in _rows(variant, thread, chunk, call.at.g, call.strides.g)
    ]
    return [list(row) for row in zip(*pairs, strict=True)]


def fetch_parameters(
    variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk
) -> Parameters:
    at, A_log, dt_bias = call.at, None, None
    if variant.A_log is not None:
        A_log = ptx.load_bits(at.A_log + Int64(variant.A_log.itemsize * chunk.head), variant.A_log)
    if variant.dt_bias is not None:
        size = variant.dt_bias.itemsize
        first = at.dt_bias + Int64(size * (chunk.head * DIM + _channel(thread)))
        dt_bias = [ptx.load_bits(first + size * more, variant.dt_bias) for more in (0, 8)]
    return Parameters(A_log, dt_bias)


def _arguments(variant: Variant, raw: Block, parameters: Parameters) -> tuple[Block, Float32]:
    """Of the raw gates' softplus or sigmoid, in base 2, and the rate."""
    assert variant.A_log is not None
    rate, biases = exp(ptx.widen(parameters.A_log, variant.A_log)), [Float32(0.0)] * 2
    slope = rate * LOG2_E if variant.is_bounded else Float32(LOG2_E)
    if variant.dt_bias is not None and parameters.dt_bias is not None:
        biases = [ptx.widen(x, variant.dt_bias) * slope for x in parameters.dt_bias]
    return [[x * slope + bias for x in row] for row, bias in zip(raw, biases, strict=True)], rate


def _softplus(x: Float32, small: Float32) -> Float32:
    """In base 2. `small` is exp2(-|x|)."""
    fit: Any = functools.reduce(lambda total, term: small * total + term, _LOG1P)
    return small * fit + cute.arch.fmax(x, 0.0)


def decays_of(variant: Variant, call: Call, gates: Block, parameters: Parameters) -> Block:
    if variant.A_log is None:
        return [[ptx.volatile_exp2(x * LOG2_E) for x in row] for row in gates]
    arguments, rate = _arguments(variant, gates, parameters)
    factor = call.lower_bound * LOG2_E if variant.is_bounded else -rate

    def activate(x: Float32) -> Float32:
        if variant.is_bounded:
            return cute.arch.rcp_approx(1.0 + ptx.exp2(-x))
        return _softplus(x, ptx.exp2(-smem.magnitude(x)))

    return [[ptx.volatile_exp2(activate(x) * factor) for x in row] for row in arguments]


def through_activation(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    chunk: Chunk,
    words: Block,
    parameters: Parameters,
    d_gates: Block,
) -> Block:
    """The raw gates' gradients. Their terms of the parameters' are stored."""
    if variant.g.itemsize == 2:
        words = [[ptx.movmatrix(word) for word in row] for row in words]
    raw = [ptx.widen_words(row, variant.g) for row in words]
    arguments, rate = _arguments(variant, raw, parameters)
    factor = rate * call.lower_bound if variant.is_bounded else -rate
    d_raw: Block = [[], []]
    d_A_log = [Float32(0.0)] * 2
    for half in range(2):
        for x, d_gate in zip(arguments[half], d_gates[half], strict=True):
            small = ptx.exp2(-smem.magnitude(x))
            larger = cute.arch.rcp_approx(1.0 + small)  # of sigmoid(x) and sigmoid(-x)
            d_gate *= factor
            if variant.is_bounded:
                d_raw[half].append(d_gate * (small * larger * larger))
                d_A_log[half] += d_raw[half][-1] * ptx.select(small > 0.0, x, 0.0)
            else:
                d_raw[half].append(d_gate * ptx.select(x < 0.0, small * larger, larger))
                d_A_log[half] += d_gate * cute.arch.fmin(_softplus(x, small), _LARGEST)
    unit = math.log(2) * cute.arch.rcp_approx(rate) if variant.is_bounded else math.log(2)
    sums = quad_reduce([x * unit for x in d_A_log] + [sum(row[1:], row[0]) for row in d_raw])
    lane, total = thread.lane & 3, sums[0]
    for index in range(1, 4):
        total = ptx.select(lane == index, sums[index], total)
    first = (Int64(chunk.index) * call.sizes.value_heads + chunk.head) * (2 * DIM)
    entry = first + Int64(_channel(thread) + (lane >> 1) * DIM + 8 * (lane & 1))
    ptx.store_global(call.at.d_parameters + 4 * entry, [total])
    return d_raw


def store_gate_gradients(
    variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk, d_gates: Block, tokens: range
) -> None:
    """Of four tokens."""
    if variant.g.itemsize == 2:  # a warp's stores would fill only halves of sectors
        words = ptx.pack(smem.entries_of(d_gates, tokens), ptx.ELEMENT_TYPES[variant.g])
        tile = thread.smem + smem.D_GATES + thread.warp_group * TILE_BYTES
        ptx.stmatrix(
            transposed_matrix_address(thread, tile, tokens[0] // 4), words, transposed=True
        )
        return
    rows = list(_rows(variant, thread, chunk, call.at.d_g, dense_strides(call.sizes.value_heads)))
    for token in tokens:
        address, exists = rows[token]
        for half, row in enumerate(d_gates):
            ptx.store_global(address + 32 * half, [row[token]], exists)
