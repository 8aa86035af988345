"""A thread's gates: from the op's raw arguments to decays, and their gradients back to those."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.gates import LOG2_E, exp
from gdn_ops._device.cute.threads import ThreadCoords, quad_reduce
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
_MINUS_INFINITY = {torch.float32: 0xFF800000, torch.bfloat16: 0xFF80, torch.float16: 0xFC00}
_LARGEST = 1e30  # stands in for an infinity that a zero multiplies


class Gates(NamedTuple):
    """Raw bits."""

    raw: Block
    A_log: Int32 | None
    dt_bias: list[Int32] | None


def _channel(thread: ThreadCoords) -> Int32:
    """The other is 8 further on."""
    return 16 * smem.warp_in_block(thread) + (thread.lane >> 2)


def _rows(
    variant: Variant, thread: ThreadCoords, chunk: Chunk, first: Int64, strides: Any
) -> Iterator[tuple[Int64, Boolean]]:
    """For each of the thread's tokens, its first channel's address and whether it exists."""
    size, top = variant.g.itemsize, BLOCK * (thread.lane & 3)
    address = row_address(first, strides, chunk.top + top, chunk.head, size)
    address, left = address + Int64(size * _channel(thread)), chunk.tokens - top
    for token in range(BLOCK):
        yield next_rows(address, Int32(strides[0]), size * token), left > token


def fetch_gates(variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk) -> Gates:
    """Absent tokens get the raw gate that does not decay."""
    at, dtype, size = call.at, variant.g, variant.g.itemsize
    absent = 0 if variant.A_log is None else _MINUS_INFINITY[dtype]
    loads = (
        f"mov.b32 ${i}, {absent}; @p ld.global.u{8 * size} ${i}, [x+{8 * size * i}];"
        for i in (0, 1)
    )
    text = (
        "{.reg .pred p; .reg .b64 x; mov.b64 x, $2; setp.ne.b32 p, $3, 0; " + " ".join(loads) + "}"
    )
    pairs = [
        ptx.asm(text, [Int32] * 2, address, ptx.select(exists, Int32(1), 0))
        for address, exists in _rows(variant, thread, chunk, at.g, call.strides.g)
    ]
    A_log = dt_bias = None
    if variant.A_log is not None:
        A_log = ptx.load_bits(at.A_log + Int64(variant.A_log.itemsize * chunk.head), variant.A_log)
    if variant.dt_bias is not None:
        size = variant.dt_bias.itemsize
        first = at.dt_bias + Int64(size * (chunk.head * DIM + _channel(thread)))
        dt_bias = [ptx.load_bits(first + size * more, variant.dt_bias) for more in (0, 8)]
    return Gates([list(row) for row in zip(*pairs, strict=True)], A_log, dt_bias)


def _arguments(variant: Variant, gates: Gates) -> tuple[Block, Float32]:
    """Of the raw gates' softplus or sigmoid, in base 2, and the rate."""
    assert variant.A_log is not None
    rate, biases = exp(ptx.widen(gates.A_log, variant.A_log)), [Float32(0.0)] * 2
    slope = rate * LOG2_E if variant.is_bounded else Float32(LOG2_E)
    if variant.dt_bias is not None and gates.dt_bias is not None:
        biases = [ptx.widen(x, variant.dt_bias) * slope for x in gates.dt_bias]
    rows = zip(gates.raw, biases, strict=True)
    return [[ptx.widen(x, variant.g) * slope + bias for x in row] for row, bias in rows], rate


def _softplus(x: Float32, small: Float32) -> Float32:
    """In base 2. `small` is exp2(-|x|)."""
    fit: Any = functools.reduce(lambda total, term: small * total + term, _LOG1P)
    return small * fit + cute.arch.fmax(x, 0.0)


def decays_of(variant: Variant, call: Call, gates: Gates) -> Block:
    if variant.A_log is None:
        return [
            [ptx.volatile_exp2(ptx.widen(x, variant.g) * LOG2_E) for x in row] for row in gates.raw
        ]
    arguments, rate = _arguments(variant, gates)
    factor = call.lower_bound * LOG2_E if variant.is_bounded else -rate

    def activate(x: Float32) -> Float32:
        if variant.is_bounded:
            return cute.arch.rcp_approx(1.0 + ptx.exp2(-x))
        return _softplus(x, ptx.exp2(-smem.magnitude(x)))

    return [[ptx.volatile_exp2(activate(x) * factor) for x in row] for row in arguments]


def _through_activation(
    variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk, gates: Gates, d_gates: Block
) -> Block:
    """The raw gates' gradients. Their terms of the parameters' are stored."""
    arguments, rate = _arguments(variant, gates)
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
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    chunk: Chunk,
    gates: Gates | None,
    d_gates: Block,
) -> None:
    """`gates` are there if they are raw."""
    if gates is not None:
        d_gates = _through_activation(variant, call, thread, chunk, gates, d_gates)
    rows = _rows(variant, thread, chunk, call.at.d_g, dense_strides(call.sizes.value_heads))
    for token, (address, exists) in enumerate(rows):
        for half, row in enumerate(d_gates):
            ptx.store_rounded(
                address + 8 * half * variant.g.itemsize, row[token], variant.g, exists
            )
