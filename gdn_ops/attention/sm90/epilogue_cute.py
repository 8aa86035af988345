"""A consumer's epilogue, and its loads of q and the gate, whose rows are packed as the output's."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import CopyUniversalOp, LoadCacheMode, OperandMajorMode, cpasync, warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.gates import LOG2_E
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, pack, select, unpack
from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords, sync_warp_group
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    assign,
    elements,
    smem_tensor,
    swizzled_offset,
)
from gdn_ops.attention.pack_gqa_cute import PackGQA
from gdn_ops.attention.sm90 import smem_cute as smem
from gdn_ops.attention.sm90.scheduler_cute import WorkTile, quotient
from gdn_ops.attention.sm90.softmax_cute import Row, half_of
from gdn_ops.attention.sm90.variant import GROUP_ROWS, Call, Variant

VECTOR = 8  # elements that a thread copies at once


def packed_row(variant: Variant, thread: ThreadCoords, work: WorkTile, half: int) -> Int32:
    """The packed row, in the sequence, of one of a thread's two accumulator rows."""
    top = _block(variant, thread, work) * GROUP_ROWS
    return top + 16 * thread.warp + 8 * half + (thread.lane >> 2)


def _block(variant: Variant, thread: ThreadCoords, work: WorkTile) -> Int32:
    return work.tile * variant.consumers + thread.warp_group


def _packing(variant: Variant) -> PackGQA:
    return PackGQA(GROUP_ROWS, variant.columns, variant.dim < variant.columns, variant.group)


def _pack_arguments(
    variant: Variant, thread: ThreadCoords, work: WorkTile
) -> tuple[Int32, Int32, Int32]:
    """The last three arguments of PackGQA's methods."""
    return thread.warp * WARP + thread.lane, _block(variant, thread, work), work.queries


def _row_copy(op: Any, dtype: Any) -> cute.TiledCopy:
    atom = cute.make_copy_atom(op, dtype, num_bits_per_copy=VECTOR * dtype.width)
    threads = cute.make_ordered_layout((WARP_GROUP * VECTOR // SIDE, SIDE // VECTOR), order=(1, 0))
    return cute.make_tiled_copy_tv(atom, threads, cute.make_layout((1, VECTOR)))


def _packed_rows(
    variant: Variant, work: WorkTile, address: Int64, dtype: Any, strides: Any, batch_index: Int32
) -> cute.Tensor:
    """The block's sequence and KV head as `((G, queries), D)`."""
    by_batch, by_token, by_head = strides
    offset = Int64(batch_index) * by_batch + Int64(work.start) * by_token
    offset += Int64(work.kv_head * variant.group) * by_head
    first = cute.make_ptr(dtype, address + offset * (dtype.width // 8), cutlass.AddressSpace.gmem)
    shape = ((variant.group, work.queries), variant.dim)
    return cute.make_tensor(first, cute.make_layout(shape, stride=((by_head, by_token), 1)))


def request_rows(
    variant: Variant, thread: ThreadCoords, work: WorkTile, address: Int64, strides: Any
) -> None:
    """Start to copy the consumer's rows of q or of the gate to its tile."""
    dtype = ELEMENT_TYPES[variant.dtype]
    _packing(variant).load_Q(
        _packed_rows(variant, work, address, dtype, strides, work.batch_index),
        smem_tensor(smem.own_tile(variant, thread), dtype, variant.columns),
        _row_copy(cpasync.CopyG2SOp(LoadCacheMode.GLOBAL), dtype),
        *_pack_arguments(variant, thread, work),
    )
    cute.arch.cp_async_commit_group()


def _result_index(call: Call, work: WorkTile) -> Int32:
    """Each split has a batch of results of its own."""
    return Int32(cute.arch.block_idx()[1]) * call.sizes.batch + work.batch_index


def _output_rows(variant: Variant, call: Call, work: WorkTile, dtype: Any) -> cute.Tensor:
    by_token = Int64(call.sizes.kv_heads) * (variant.group * variant.dim)
    strides = (by_token * call.sizes.tokens, by_token, variant.dim)
    return _packed_rows(variant, work, call.at.output, dtype, strides, _result_index(call, work))


def _store_lse(
    variant: Variant, call: Call, thread: ThreadCoords, work: WorkTile, rows: list[Row]
) -> None:
    tokens = Int64(call.sizes.tokens)
    strides = (tokens * call.sizes.kv_heads * variant.group, 1, tokens)
    lse = _packed_rows(variant, work, call.at.lse, Float32, strides, _result_index(call, work))
    values = cute.make_rmem_tensor(len(rows), Float32)
    assign(values, [row.lse for row in rows])
    major, shape = OperandMajorMode.K, (GROUP_ROWS, variant.columns, 16)
    mma = warpgroup.MmaF16BF16Op(
        ELEMENT_TYPES[variant.dtype], Float32, shape, warpgroup.OperandSource.RMEM, major, major
    )
    _packing(variant).store_LSE(
        lse[None, 0], values, cute.make_tiled_mma(mma), *_pack_arguments(variant, thread, work)
    )


def _store_partial(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    work: WorkTile,
    rows: list[Row],
    output: cute.Tensor,
) -> None:
    tensor = _output_rows(variant, call, work, Float32)
    for half, (is_empty, factor, _) in enumerate(rows):
        row = packed_row(variant, thread, work, half)
        token = quotient(row, variant.group)
        coord = ((row - token * variant.group, token), 2 * (thread.lane & 3))
        address = (tensor.iterator + cute.crd2idx(coord, tensor.layout)).toint()
        for block in range(variant.dim // 8):
            pair = (ptx.volatile_mul(x, factor) for x in elements(output, 4 * block + 2 * half, 2))
            values = [select(is_empty, Float32(0.0), x) for x in pair]
            ptx.store_global(address + 32 * block, values, only_if=token < work.queries)


def _tile_address(variant: Variant, thread: ThreadCoords, block: int) -> Int32:
    """For ldmatrix and stmatrix: 16 columns of the warp's rows of its consumer's tile."""
    row, piece = 16 * thread.warp + (thread.lane & 15), 2 * (block % 4) + (thread.lane >> 4)
    return smem.own_tile(variant, thread) + block // 4 * TILE_BYTES + swizzled_offset(row, piece)


def _sigmoid(x: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + ptx.exp2(x * -LOG2_E))


def _output_to_smem(
    variant: Variant, thread: ThreadCoords, rows: list[Row], output: cute.Tensor, is_gated: bool
) -> None:
    """Into the consumer's tile, in the place of the gates if there are any."""
    dtype = ELEMENT_TYPES[variant.dtype]
    for block in range(variant.dim // 16):
        address, entries = _tile_address(variant, thread, block), elements(output, 8 * block, 8)
        values = [ptx.volatile_mul(x, rows[half_of(i)].factor) for i, x in enumerate(entries)]
        if is_gated:
            gates = unpack(ptx.ldmatrix(address), dtype)
            values = [x * _sigmoid(gate) for x, gate in zip(values, gates, strict=True)]
        words = enumerate(pack(values, dtype))
        ptx.stmatrix(address, [select(rows[i % 2].is_empty, Int32(0), x) for i, x in words])


def _store_from_smem(variant: Variant, call: Call, thread: ThreadCoords, work: WorkTile) -> None:
    dtype, arguments = ELEMENT_TYPES[variant.dtype], _pack_arguments(variant, thread, work)
    copy = _row_copy(CopyUniversalOp(), dtype)
    tile = smem_tensor(smem.own_tile(variant, thread), dtype, variant.columns)
    source = copy.get_slice(arguments[0]).partition_S(tile)
    vectors = cute.make_rmem_tensor(source.shape, dtype)
    cute.autovec_copy(source, vectors)
    _packing(variant).store_O(_output_rows(variant, call, work, dtype), vectors, copy, *arguments)


@cute.jit
def epilogue(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    work: WorkTile,
    rows: list[Row],
    output: cute.Tensor,
) -> None:
    """Each branch normalises for itself: a second copy of the output would not fit in registers."""
    _store_lse(variant, call, thread, work, rows)
    if call.sizes.splits > 1:
        _store_partial(variant, call, thread, work, rows, output)
    else:
        if call.at.gate != 0:
            cute.arch.cp_async_wait_group(0)
            sync_warp_group(thread)
            _output_to_smem(variant, thread, rows, output, True)
        else:
            _output_to_smem(variant, thread, rows, output, False)
        sync_warp_group(thread)
        _store_from_smem(variant, call, thread, work)
