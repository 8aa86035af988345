"""How a chunk's gates and beta reach smem. A thread has four channels of its warp's block."""

import functools
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.gates import LOG2_E, exp, sigmoid
from gdn_ops._device.cute.ptx import WARP, asm, select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    TILE_BYTES,
    assign,
    elements,
)
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, Chunk
from gdn_ops.delta_rule.chunked.sm90.channels.variant import Channels, ChannelVariant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM, Call

_LINE_BYTES = 128
# log(1 + s) / s on [0, 1], as in `channels.gates_triton.softplus`.
_LOG1P = (-0.00854356394, 0.0441569148, -0.107874095, 0.177684528, -0.24509302, 0.332795567)
_LOG1P_END = (-0.499979274, 1.0)


class Fetched(NamedTuple):
    """What a thread has asked of global memory."""

    gates: list[list[Int32]]  # by token
    biases: list[Int32]
    A_log: Int32 | None
    beta: Int32  # of one token


class Activated(NamedTuple):
    gates: list[list[Int32]]  # in base 2 and fp16, where -inf has become finite
    sums: list[Float32]  # of the unrounded ones
    beta: Float32

    def store(self, thread: ThreadCoords) -> None:
        lane, first = thread.lane, thread.smem + rows.CARRIED + BLOCK * ROW_BYTES * thread.warp
        offset = (lane >> 4) * TILE_BYTES + 8 * (lane & 15)
        for token, words in enumerate(self.gates):
            ptx.store_shared(first + (offset ^ (16 * (token % 8))) + token * ROW_BYTES, words)
        for i in (0, 2):
            channel = thread.warp * DIM + rows.channel_offset(4 * lane) + 2 * i
            ptx.store_shared(thread.smem + rows.BEFORE + 4 * channel, self.sums[i : i + 2])
        address = thread.smem + rows.WEIGHTS + 4 * (BLOCK * thread.warp + lane)
        ptx.store_shared(address, [self.beta], only_if=lane < BLOCK)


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


def _activate(variant: ChannelVariant, x: Float32) -> Float32:
    """The gate but for a factor, from its argument in base 2."""
    if variant.is_bounded:
        return cute.arch.rcp_approx(1.0 + ptx.exp2(x))
    small = ptx.exp2(-asm("abs.f32 $0, $1;", [Float32], x, pure=True)[0])
    terms = [LOG2_E * term for term in _LOG1P + _LOG1P_END]
    fit: Any = functools.reduce(lambda total, term: small * total + term, terms)
    return small * fit + cute.arch.fmax(x, 0.0)


class Gates(NamedTuple):
    variant: ChannelVariant
    call: Call
    channels: Channels
    chunk: Chunk

    def _gates_at(self, token: Int32) -> Int64:
        offset = Int64(self.chunk.top + token) * self.call.strides.g
        offset += self.chunk.head * self.channels.g_head_stride
        return self.call.at.g + self.variant.g.itemsize * offset

    def _beta_at(self, token: Int32) -> Int64:
        offset = Int64(self.chunk.top + token) * self.call.strides.beta + self.chunk.head
        return self.call.at.beta + self.variant.beta.itemsize * offset

    def prefetch(self, thread: ThreadCoords) -> None:
        """Into L2. One warp calls this."""
        for token in (thread.lane, thread.lane + WARP):
            gates, exists = self._gates_at(token), token < self.chunk.tokens
            for offset in range(0, self.variant.g.itemsize * DIM, _LINE_BYTES):
                ptx.prefetch_line(gates + offset, exists)
            ptx.prefetch_line(self._beta_at(token), exists)

    def fetch(self, thread: ThreadCoords) -> Fetched:
        """The chunk must have a token."""
        (variant, call, _, chunk), size = self, self.variant.g.itemsize
        token = cutlass.min(BLOCK * thread.warp + (thread.lane & (BLOCK - 1)), chunk.tokens - 1)
        beta, biases, A_log = ptx.load_bits(self._beta_at(token), variant.beta), [], None
        if variant.dt_bias is not None:
            width = variant.dt_bias.itemsize
            first = call.at.dt_bias + width * Int64(chunk.head * DIM + 4 * thread.lane)
            biases = [ptx.load_bits(first + width * i, variant.dt_bias) for i in range(4)]
        if variant.A_log is not None:
            first = call.at.A_log + variant.A_log.itemsize * Int64(chunk.head)
            A_log = ptx.load_bits(first, variant.A_log)
        first = self._gates_at(BLOCK * thread.warp) + Int64(4 * size * thread.lane)
        words = cute.make_rmem_tensor(BLOCK * size, Int32)
        _load_rows(words, first, Int32(call.strides.g) * size, chunk.tokens - BLOCK * thread.warp)
        return Fetched([elements(words, size * i, size) for i in range(BLOCK)], biases, A_log, beta)

    def activate(self, thread: ThreadCoords, fetched: Fetched, zero: Int32) -> Activated:
        """ptxas would move this up to the loads and wait for them there, but for a late `zero`."""
        variant, factor, slope = self.variant, Float32(LOG2_E), Float32(LOG2_E)

        def late(bits: Any) -> Int32:
            return bits + zero

        if variant.A_log is not None:
            factor = -exp(ptx.widen(late(fetched.A_log), variant.A_log))
        else:
            factor += ptx.widen(zero, torch.float32)
        if variant.is_bounded:
            slope, factor = factor * LOG2_E, self.channels.lower_bound * LOG2_E
        biases = [Float32(0.0)] * 4
        if variant.dt_bias is not None:
            biases = [ptx.widen(late(bits), variant.dt_bias) * slope for bits in fetched.biases]
        tokens, rounded = self.chunk.tokens - BLOCK * thread.warp, []
        sums: list[Float32] = []
        for token, words in enumerate(fetched.gates):
            is_ready = variant.A_log is None and variant.g.itemsize == 4  # for the factor
            gates = ptx.widen_words(words if is_ready else [*map(late, words)], variant.g)
            own = factor
            if variant.A_log is not None:
                gates = [
                    _activate(variant, x * slope + y) for x, y in zip(gates, biases, strict=True)
                ]
                own = select(token < tokens, factor, 0.0)
            gates = [x * own for x in gates]
            sums = [x + y for x, y in zip(sums, gates, strict=True)] if sums else gates
            text = "cvt.rn.satfinite.f16x2.f32 $0, $2, $1;"
            rounded.append([asm(text, [Int32], *gates[i : i + 2])[0] for i in (0, 2)])
        beta = ptx.widen(late(fetched.beta), variant.beta)
        beta = (sigmoid(beta) if variant.sigmoid_beta else beta) * self.call.beta_scale
        return Activated(rounded, sums, select(thread.lane < tokens, beta, 0.0))
