"""An attending group's traffic with global memory: its queries and gates in, its results out."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import CopyUniversalOp, LoadCacheMode, OperandMajorMode, cpasync, warpgroup

from gdn_ops._device.cute.gates import LOG2_E
from gdn_ops._device.cute.ptx import (
    ELEMENT_TYPES,
    WARP,
    exp2,
    load_matrices,
    multiply_here,
    pack,
    select,
    store_global,
    store_matrices,
    unpack,
)
from gdn_ops._device.cute.threads import WARP_GROUP, Seat, sync_group
from gdn_ops._device.cute.tiles import SIDE, TILE_BYTES, assign, elements, matrix_at, piece_offset
from gdn_ops.attention.pack_gqa_cute import PackGQA
from gdn_ops.attention.sm90 import shared_cute as shared
from gdn_ops.attention.sm90.softmax_cute import Row, half_of
from gdn_ops.attention.sm90.variant import GROUP_ROWS, Call, Variant
from gdn_ops.attention.sm90.work_cute import Work, quotient

RUN = 8  # elements that a thread copies at once


def packed_row(variant: Variant, seat: Seat, work: Work, half: int) -> Int32:
    """The packed row, in the sequence, of one of a thread's two rows of a product."""
    return _block(variant, seat, work) * GROUP_ROWS + 16 * seat.warp + 8 * half + (seat.lane >> 2)


def _block(variant: Variant, seat: Seat, work: Work) -> Int32:
    return work.tile * variant.attenders + seat.group


def _packing(variant: Variant) -> PackGQA:
    return PackGQA(GROUP_ROWS, variant.columns, variant.dim < variant.columns, variant.group)


def _place(variant: Variant, seat: Seat, work: Work) -> tuple[Int32, Int32, Int32]:
    """The last three arguments of PackGQA's methods."""
    return seat.warp * WARP + seat.lane, _block(variant, seat, work), work.queries


def _row_copy(op: Any, dtype: Any) -> cute.TiledCopy:
    atom = cute.make_copy_atom(op, dtype, num_bits_per_copy=RUN * dtype.width)
    threads = cute.make_ordered_layout((WARP_GROUP * RUN // SIDE, SIDE // RUN), order=(1, 0))
    return cute.make_tiled_copy_tv(atom, threads, cute.make_layout((1, RUN)))


def _packed_rows(
    variant: Variant, work: Work, address: Int64, dtype: Any, strides: Any, entry: Int32
) -> cute.Tensor:
    """The block's sequence and KV head as `((G, queries), D)`."""
    by_entry, by_token, by_head = strides
    offset = Int64(entry) * by_entry + Int64(work.start) * by_token
    offset += Int64(work.kv_head * variant.group) * by_head
    first = cute.make_ptr(dtype, address + offset * (dtype.width // 8), cutlass.AddressSpace.gmem)
    shape = ((variant.group, work.queries), variant.dim)
    return cute.make_tensor(first, cute.make_layout(shape, stride=((by_head, by_token), 1)))


def request_rows(variant: Variant, seat: Seat, work: Work, address: Int64, strides: Any) -> None:
    """Start to copy the group's rows of q or of the gate to its tile."""
    dtype = ELEMENT_TYPES[variant.dtype]
    _packing(variant).load_Q(
        _packed_rows(variant, work, address, dtype, strides, work.entry),
        matrix_at(shared.own_tile(variant, seat), dtype, variant.columns),
        _row_copy(cpasync.CopyG2SOp(LoadCacheMode.GLOBAL), dtype),
        *_place(variant, seat, work),
    )
    cute.arch.cp_async_commit_group()


def _result_entry(call: Call, work: Work) -> Int32:
    return Int32(cute.arch.block_idx()[1]) * call.sizes.batch + work.entry


def _output_rows(variant: Variant, call: Call, work: Work, dtype: Any) -> cute.Tensor:
    by_token = Int64(call.sizes.kv_heads) * (variant.group * variant.dim)
    strides = (by_token * call.sizes.tokens, by_token, variant.dim)
    return _packed_rows(variant, work, call.at.output, dtype, strides, _result_entry(call, work))


def _store_lse(variant: Variant, call: Call, seat: Seat, work: Work, rows: list[Row]) -> None:
    tokens = Int64(call.sizes.tokens)
    strides = (tokens * call.sizes.kv_heads * variant.group, 1, tokens)
    lse = _packed_rows(variant, work, call.at.lse, Float32, strides, _result_entry(call, work))
    values = cute.make_rmem_tensor(len(rows), Float32)
    assign(values, [row.lse for row in rows])
    major, shape = OperandMajorMode.K, (GROUP_ROWS, variant.columns, 16)
    product = warpgroup.MmaF16BF16Op(
        ELEMENT_TYPES[variant.dtype], Float32, shape, warpgroup.OperandSource.RMEM, major, major
    )
    _packing(variant).store_LSE(
        lse[None, 0], values, cute.make_tiled_mma(product), *_place(variant, seat, work)
    )


def _store_partial(
    variant: Variant, call: Call, seat: Seat, work: Work, rows: list[Row], output: cute.Tensor
) -> None:
    tensor = _output_rows(variant, call, work, Float32)
    for half, (is_blind, factor, _) in enumerate(rows):
        row = packed_row(variant, seat, work, half)
        token = quotient(row, variant.group)
        corner = ((row - token * variant.group, token), 2 * (seat.lane & 3))
        address = (tensor.iterator + cute.crd2idx(corner, tensor.layout)).toint()
        for block in range(variant.dim // 8):
            pair = (multiply_here(x, factor) for x in elements(output, 4 * block + 2 * half, 2))
            values = [select(is_blind, Float32(0.0), x) for x in pair]
            store_global(address + 32 * block, values, only_if=token < work.queries)


def _tile_address(variant: Variant, seat: Seat, block: int) -> Int32:
    """For ldmatrix and stmatrix: 16 columns of the warp's rows of its consumer's tile."""
    row, piece = 16 * seat.warp + (seat.lane & 15), 2 * (block % 4) + (seat.lane >> 4)
    return shared.own_tile(variant, seat) + block // 4 * TILE_BYTES + piece_offset(row, piece)


def _sigmoid(x: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + exp2(x * -LOG2_E))


def _stage_output(
    variant: Variant, seat: Seat, rows: list[Row], output: cute.Tensor, is_gated: bool
) -> None:
    """Into the group's tile, in the place of the gates if there are any."""
    dtype = ELEMENT_TYPES[variant.dtype]
    for block in range(variant.dim // 16):
        address, entries = _tile_address(variant, seat, block), elements(output, 8 * block, 8)
        values = [multiply_here(x, rows[half_of(i)].factor) for i, x in enumerate(entries)]
        if is_gated:
            gates = unpack(load_matrices(address), dtype)
            values = [x * _sigmoid(gate) for x, gate in zip(values, gates, strict=True)]
        words = enumerate(pack(values, dtype))
        store_matrices(address, [select(rows[i % 2].is_blind, Int32(0), x) for i, x in words])


def _store_staged(variant: Variant, call: Call, seat: Seat, work: Work) -> None:
    dtype, place = ELEMENT_TYPES[variant.dtype], _place(variant, seat, work)
    copy = _row_copy(CopyUniversalOp(), dtype)
    tile = matrix_at(shared.own_tile(variant, seat), dtype, variant.columns)
    staged = copy.get_slice(place[0]).partition_S(tile)
    runs = cute.make_rmem_tensor(staged.shape, dtype)
    cute.autovec_copy(staged, runs)
    _packing(variant).store_O(_output_rows(variant, call, work, dtype), runs, copy, *place)


@cute.jit
def store_results(
    variant: Constexpr, call: Call, seat: Seat, work: Work, rows: list[Row], output: cute.Tensor
) -> None:
    """Each branch normalises for itself: a second copy of the output would not fit in registers."""
    _store_lse(variant, call, seat, work, rows)
    if call.sizes.splits > 1:
        _store_partial(variant, call, seat, work, rows, output)
    else:
        if call.at.gate != 0:
            cute.arch.cp_async_wait_group(0)
            sync_group(seat)
            _stage_output(variant, seat, rows, output, True)
        else:
            _stage_output(variant, seat, rows, output, False)
        sync_group(seat)
        _store_staged(variant, call, seat, work)
