"""A token's operands in smem: one warp finishes them, and then all threads of its block read them.

They are fp32, and ready to use: q and k are normalised, q is scaled, and the gates are factors.
"""

import math
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.gates import inverse_norm
from gdn_ops._device.cute.ptx import WARP, select
from gdn_ops.delta_rule.recurrent.block_cute import WorkCoords, scalar, vectors
from gdn_ops.delta_rule.recurrent.step_cute import beta_of, decay_of, dot, widen
from gdn_ops.delta_rule.recurrent.variant_cute import Addresses, Scalars, Variant

WORD = 4  # bytes


class Record(NamedTuple):
    """The smem addresses of one token's parts."""

    indices: Any  # the slot that takes its state, and where it starts from; padded to four words
    numbers: Any  # beta, q . k and a head's decay; likewise
    q: Any
    k: Any
    decays: Any  # of the channels
    v: Any  # the block's columns


class Operands(NamedTuple):
    """Of one thread."""

    q: list[Float32]
    k: list[Float32]
    decays: list[Float32]
    v: list[Float32]
    beta: Float32
    q_dot_k: Float32


def _block_columns(variant: Variant) -> int:
    return variant.V // variant.blocks_per_head


def _words(variant: Variant) -> Record:
    K = variant.K
    return Record(4, 4, K, K, K * variant.channel_gates, max(4, _block_columns(variant)))


def record_bytes(variant: Variant) -> int:
    return WORD * sum(_words(variant))


def record_at(variant: Variant, records: Int32, place: Int32) -> Record:
    start, words = records + place * record_bytes(variant), _words(variant)
    return Record._make(start + WORD * sum(words[:part]) for part in range(len(words)))


def _lane_run(size: int) -> tuple[Int32, int]:
    """A lane's first element of a vector, and how many it has. Spare lanes repeat others."""
    count = 1 << ((size - 1) // WARP).bit_length()
    return Int32(Uint32(cute.arch.lane_idx() * count) % size), count


def _run_of(row: cute.Pointer, size: int) -> cute.Tensor:
    first, count = _lane_run(size)
    return vectors(row + first, count, cute.make_layout(count))


def _first_column(variant: Variant, work: WorkCoords) -> Int32:
    """Of the block."""
    return work.first_column - work.value_thread * variant.tiling.columns


def lane_inputs(variant: Variant, rows: list[cute.Pointer], work: WorkCoords) -> list[cute.Tensor]:
    """The lane's parts of a token's q, k, v, a and b in global memory."""
    q, k, v, a, b = rows
    return [
        _run_of(q, variant.K),
        _run_of(k, variant.K),
        _run_of(v + _first_column(variant, work), _block_columns(variant)),
        _run_of(a, variant.K) if variant.channel_gates else scalar(a),
        scalar(b),
    ]


def lane_parameters(variant: Variant, at: Addresses, work: WorkCoords) -> list[list[Any]]:
    """A_log and dt_bias for each of the lane's gates."""
    first, count = _lane_run(variant.K) if variant.channel_gates else (0, 1)
    if variant.gate == "finished":
        return [[]] * count
    A_log = scalar(at.A_log + work.head)[0]
    biases = at.dt_bias + (work.head * (variant.K if variant.channel_gates else 1) + first)
    return [[A_log, scalar(biases + i)[0]] for i in range(count)]


def _vector_width(variant: Variant) -> int:
    return math.gcd(variant.key_run, 4)


def _store_by_key(variant: Variant, address: Int32, values: list[Float32]) -> None:
    """So that the n-th vectors of all key threads are neighbours, and meet no bank conflict."""
    first, count = _lane_run(variant.K)
    run, threads, width = variant.key_run, variant.tiling.key_threads, _vector_width(variant)
    for i in range(0, count, piece := math.gcd(width, count)):
        key = Uint32(first + i)
        vector = key // (run * threads) * (run // width) + key % run // width
        place = (vector * threads + key // run % threads) * width + key % width
        ptx.store_shared(address + WORD * Int32(place), values[i : i + piece])


def _load_by_key(variant: Variant, address: Int32, work: WorkCoords) -> list[Float32]:
    threads, width = variant.tiling.key_threads, _vector_width(variant)
    own = address + work.key_thread * (WORD * width)
    offsets = range(0, WORD * variant.K, WORD * width * threads)
    return [x for offset in offsets for x in ptx.load_shared(own + offset, Float32, width)]


def _sum_over_warp(x: Float32) -> Float32:
    for distance in (1, 2, 4, 8, 16):
        x += cute.arch.shuffle_sync_bfly(x, distance)
    return x


def stage(
    variant: Variant,
    record: Record,
    inputs: list[cute.Tensor],
    parameters: list[list[Any]],
    scalars: Scalars,
) -> None:
    """A whole warp calls this, with the registers of `lane_inputs`."""
    q, k, v, a, (b,) = map(widen, inputs)
    is_first = cute.arch.lane_idx() * len(k) < variant.K  # to have these channels

    def total(x: list[Float32], y: list[Float32]) -> Float32:
        return _sum_over_warp(select(is_first, dot(x, y), 0.0))

    q_factor, k_factor = scalars.scale, Float32(1.0)
    if variant.l2norm_qk:
        q_factor, k_factor = q_factor * inverse_norm(total(q, q)), inverse_norm(total(k, k))
    decays = [decay_of(variant.gate, *pair, scalars) for pair in zip(a, parameters, strict=True)]
    q_dot_k = total(q, k) * q_factor * k_factor
    _store_by_key(variant, record.q, [x * q_factor for x in q])
    _store_by_key(variant, record.k, [x * k_factor for x in k])
    if variant.channel_gates:
        _store_by_key(variant, record.decays, decays)
    ptx.store_shared(record.v + WORD * _lane_run(_block_columns(variant))[0], v)
    numbers = [beta_of(variant.gate, b, scalars), q_dot_k, decays[0], Float32(0.0)]
    ptx.store_shared(record.numbers, numbers, cute.arch.lane_idx() == 0)


def load_operands(variant: Variant, record: Record, work: WorkCoords) -> Operands:
    beta, q_dot_k, decay, _ = ptx.load_shared(record.numbers, Float32, 4)
    decays = [decay] * (variant.K // variant.tiling.key_threads)
    if variant.channel_gates:
        decays = _load_by_key(variant, record.decays, work)
    k, q = (_load_by_key(variant, address, work) for address in (record.k, record.q))
    columns, width = variant.tiling.columns, min(4, variant.tiling.columns)
    own = record.v + work.value_thread * (WORD * columns)
    pieces = (ptx.load_shared(own + WORD * i, Float32, width) for i in range(0, columns, width))
    return Operands(q, k, decays, [x for piece in pieces for x in piece], beta, q_dot_k)
