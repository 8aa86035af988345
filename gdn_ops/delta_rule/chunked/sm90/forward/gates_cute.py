"""A chunk's vectors: its gates and the l2norm's factors, as the triangles and the scan use them.

One warp works out the gates and stores the vectors, lane l those of tokens 2 l and 2 l + 1. Each
warp later folds the l2norm's factors into the entries of its own 16 tokens.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row, load_fragment, matrix_address, times
from gdn_ops._device.cute.gates import LOG2_E, exp, inverse_norm, log1p_exp, sigmoid
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, asm, pack, select
from gdn_ops._device.cute.threads import WARPS, ThreadCoords, quad_reduce
from gdn_ops._device.cute.tiles import elements
from gdn_ops._device.triton import gates
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM, Call, Variant

LOWEST_GATE = gates.LOWEST_GATE.value


class Gates(NamedTuple):
    """Each but the last for the lane's two tokens."""

    g_cumsum: list[Float32]  # in base 2
    from_start: list[Float32]
    to_end: list[Float32]
    beta: list[Float32]
    chunk_decay: Float32


def head_parameters(variant: Variant, call: Call, head: Int32) -> tuple[Float32, ...]:
    """exp(A_log) and dt_bias."""
    A_log, dt_bias = (
        Float32(0.0)
        if dtype is None
        else ptx.widen(ptx.load_bits(first + dtype.itemsize * head, dtype), dtype)
        for first, dtype in ((call.at.A_log, variant.A_log), (call.at.dt_bias, variant.dt_bias))
    )
    return exp(A_log), dt_bias


def fetch_gates(
    variant: Variant, call: Call, lane: Int32, head: Int32, top: Int32, end: Int32
) -> list[Int32]:
    """The bits of g and of beta. Tokens from `end` on repeat the one before it."""
    rows = [Uint32(cutlass.min(top + 2 * lane + i, end - 1)) for i in range(2)]
    return [
        ptx.load_bits(
            first + dtype.itemsize * head + Int64(row) * Int64(Uint32(stride * dtype.itemsize)),
            dtype,
        )
        for first, stride, dtype in (
            (call.at.g, call.strides.g, variant.g),
            (call.at.beta, call.strides.beta, variant.beta),
        )
        for row in rows
    ]


def _cumsum(pair: list[Float32], lane: Int32) -> tuple[list[Float32], Float32]:
    total = pair[0] + pair[1]
    for level in range(5):
        earlier = cute.arch.shuffle_sync_up(total, 1 << level, mask_and_clamp=0)
        total += select(lane >= 1 << level, Float32(earlier), 0.0)
    return [total - pair[1], total], cute.arch.shuffle_sync(total, WARP - 1)


def chunk_gates(
    variant: Variant,
    call: Call,
    lane: Int32,
    fetched: list[Int32],
    parameters: list[Float32],
    tokens: Int32,
) -> Gates:
    """As `gdn_ops.delta_rule.chunked.gates_triton`, with its coarse and fine sums."""
    coarse, fine, betas = [], [], []
    for i in range(2):
        g, beta = ptx.widen(fetched[i], variant.g), ptx.widen(fetched[2 + i], variant.beta)
        if variant.A_log is not None:
            g = -parameters[0] * log1p_exp(g + parameters[1])
        valid = 2 * lane + i < tokens
        g = select(valid, select(g < LOWEST_GATE, Float32(LOWEST_GATE), g) * LOG2_E, 0.0)
        rounded = asm("cvt.rni.f32.f32 $0, $1;", [Float32], g * 256.0, pure=True)[0] * (1 / 256)
        coarse.append(rounded)
        fine.append(g - rounded)
        beta = sigmoid(beta) if variant.sigmoid_beta else beta
        betas.append(select(valid, beta * call.beta_scale, 0.0))
    (coarse, all_coarse), (fine, all_fine) = _cumsum(coarse, lane), _cumsum(fine, lane)
    g_cumsum = [coarse[i] + fine[i] for i in range(2)]
    to_end = [ptx.exp2((all_coarse - coarse[i]) + (all_fine - fine[i])) for i in range(2)]
    from_start = [ptx.exp2(x) for x in g_cumsum]
    return Gates(g_cumsum, from_start, to_end, betas, ptx.exp2(all_coarse + all_fine))


def _inverse_norms(thread: ThreadCoords, matrix: Int32, dtype: Any, K: int) -> list[Float32]:
    """Not on tensor cores, where every dependent MMA queues behind the consumers'."""
    squares = [Float32(0.0)] * 4
    for step in range(K // 16):
        for i, x in enumerate(load_fragment(thread, matrix, step, dtype)):
            squares[i % 4] += x * x
    sums = quad_reduce([squares[0] + squares[1], squares[2] + squares[3]])
    return [inverse_norm(x) for x in sums]


def key_factors_from(thread: ThreadCoords, acc: cute.Tensor) -> tuple[Float32, Float32]:
    """Wait for `k k.T`, and read them off its diagonal."""
    warpgroup.wait_group(0)
    squares = [elements(acc, 6 * half, 2) for half in range(2)]
    for warp in range(1, WARPS):
        for half, pair in enumerate(squares):
            others = elements(acc, 8 * warp + 6 * half, 2)
            pair[:] = [
                select(thread.warp == warp, *both) for both in zip(others, pair, strict=True)
            ]
    own = [select((thread.lane & 4) == 0, *pair) for pair in squares]
    on_diagonal = (thread.lane & ~3) + (thread.lane >> 3)
    first, second = (inverse_norm(cute.arch.shuffle_sync(x, on_diagonal)) for x in own)
    return first, second


def power_of_two(factor: Float32) -> Float32:
    """1 for an ordinary factor, and else one near it that fp16 holds."""
    floor = "{.reg .b32 x; mov.b32 x, $1; and.b32 x, x, 0x7f800000; mov.b32 $0, x;}"
    power = cute.arch.fmax(asm(floor, [Float32], factor, pure=True)[0], 2.0**-14)
    return select((factor > 16.0) | (factor < 1 / 256), Float32(power), 1.0)


def _scale_rows(thread: ThreadCoords, matrix: Int32, powers: list[Float32]) -> None:
    scales = [pack([power, power], cutlass.Float16)[0] for power in powers]
    for step in range(DIM // 16):
        address = matrix_address(thread, matrix, step)
        words = [
            asm("mul.f16x2 $0, $1, $2;", [Int32], word, scales[i % 2], pure=True)[0]
            for i, word in enumerate(ptx.ldmatrix(address))
        ]
        ptx.stmatrix(address, words)
    ptx.fence_proxy_async()


def rescales_rows(variant: Variant) -> bool:
    return variant.l2norm_qk and variant.dtype == torch.float16


@cute.jit
def l2norm_factors(
    variant: Constexpr, thread: ThreadCoords, matrix: Int32
) -> tuple[Float32, Float32]:
    """What the l2norm multiplies the thread's two accumulator rows by.

    An extreme factor would take operands out of fp16's range, so most of it goes into the rows.
    """
    first, second = Float32(1.0), Float32(1.0)
    if cutlass.const_expr(variant.l2norm_qk):
        dtype = ELEMENT_TYPES[variant.dtype]
        first, second = _inverse_norms(thread, matrix, dtype, variant.K)
        if cutlass.const_expr(rescales_rows(variant)):
            powers = [power_of_two(first), power_of_two(second)]
            if cute.arch.vote_any_sync((powers[0] != 1.0) | (powers[1] != 1.0)):
                _scale_rows(thread, matrix, powers)
                first, second = first / powers[0], second / powers[1]
    return first, second


def store_vectors(lane: Int32, vectors: Int32, gates: Gates, scale: Float32) -> None:
    """The exponents hold magnitudes. Only a split chunk restores the signs of beta and scale."""
    pairs = {
        smem.KEY_GAIN: gates.from_start,
        smem.QUERY_GAIN: [x * scale for x in gates.from_start],
        smem.CARRY_GAIN: times(gates.beta, gates.to_end),
        smem.KEY_EXPONENT: gates.g_cumsum,
        smem.QUERY_EXPONENT: [x + ptx.log2(scale) for x in gates.g_cumsum],
        smem.COLUMN_EXPONENT: [
            x - ptx.log2(beta) for x, beta in zip(gates.g_cumsum, gates.beta, strict=True)
        ],
    }
    for vector, pair in pairs.items():
        ptx.store_shared(vectors + vector + smem.token_offset(2 * lane), pair)
    is_negative = cute.arch.vote_any_sync((cute.arch.fmin(*gates.beta) < 0.0) | (scale < 0.0))
    ptx.store_shared(
        vectors + smem.STATE_GAIN, [gates.chunk_decay, select(is_negative, Int32(1), 0)]
    )


class Entries(NamedTuple):
    """Of the vectors that take k's factors, or q's. A row's four lanes share them out."""

    address: Int32
    values: list[Float32]  # at the thread's two accumulator rows
    is_gain: Boolean
    sign: Float32  # of the factor's logarithm, in an exponent


def _load_entries(thread: ThreadCoords, vector: Int32, is_gain: Boolean, sign: Float32) -> Entries:
    address = vector + smem.token_offset(first_row(thread))
    values = [ptx.load_shared(address + 8 * half, Float32)[0] for half in range(2)]
    return Entries(address, values, is_gain, sign)


def key_entries(thread: ThreadCoords, vectors: Int32) -> Entries:
    offset = smem.KEY_GAIN + smem.VECTOR_STEP * (thread.lane & 3)
    sign = select(offset == smem.COLUMN_EXPONENT, Float32(-1.0), 1.0)
    return _load_entries(thread, vectors + offset, offset < smem.KEY_EXPONENT, sign)


def query_entries(thread: ThreadCoords, vectors: Int32) -> Entries:
    offset = smem.QUERY_GAIN + smem.VECTOR_STEP * (thread.lane & 1)
    return _load_entries(thread, vectors + offset, offset == smem.QUERY_GAIN, Float32(1.0))


def fold_factors(entries: Entries, factors: tuple[Float32, Float32]) -> None:
    cute.arch.sync_warp()  # two lanes may have the same entry
    for half, (x, factor) in enumerate(zip(entries.values, factors, strict=True)):
        folded = select(entries.is_gain, x * factor, x + entries.sign * ptx.log2(factor))
        ptx.store_shared(entries.address + 8 * half, [folded])
