"""Swizzled 64 x 64 tiles of 16-bit numbers in smem, for Hopper's TMA and wgmma.

A tile is named by its address. A matrix of 128 columns is two tiles, one after the other. Where a
function takes `rows`, the tiles have that many, a multiple of 8.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import cpasync, warpgroup

from gdn_ops._device.cute.ptx import ELEMENT_TYPES, PTX_NAMES, asm, vector

SIDE = 64
ROW_BYTES = 2 * SIDE
TILE_BYTES = SIDE * ROW_BYTES
_SWIZZLE_128 = 1  # as a matrix descriptor names it


def swizzled_offset(row: Int32, piece: Int32) -> Int32:
    """Where a tile keeps the 16 bytes that begin at column `8 * piece`."""
    return row * ROW_BYTES + ((piece ^ (row & 7)) << 4)


def _layout(dtype: Any, columns: int, rows: int = SIDE) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype)
    return cute.tile_to_shape(atom, (rows, columns), (0, 1))


def smem_tensor(address: Int32, dtype: Any, columns: int = SIDE, rows: int = SIDE) -> cute.Tensor:
    layout = _layout(dtype, columns, rows)
    pointer = cute.make_ptr(dtype, Int32(address), cutlass.AddressSpace.smem, assumed_align=1024)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype), layout.outer)


class TensorMap(NamedTuple):
    """A `[tokens, heads, dim]` tensor as TMA sees it. Loads from outside it give zeros."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor


def tensor_map(
    dtype: torch.dtype,
    address: Int64,
    shape: tuple[Any, ...],
    strides: tuple[Any, ...],
    store: bool = False,
    rows: int = SIDE,
    add: bool = False,
) -> TensorMap:
    """The tensor's rows must start on 16-byte boundaries. It may have two dimensions of heads."""
    tokens, *heads, dim = shape
    by_token, *by_head = (cute.assume(Int64(stride), divby=8) for stride in strides)
    kind = ELEMENT_TYPES[dtype]
    pointer = cute.make_ptr(kind, address, cutlass.AddressSpace.gmem, assumed_align=16)
    layout = cute.make_layout((tokens, dim, *heads), stride=(by_token, 1, *by_head))
    op = cpasync.CopyBulkTensorTileS2GOp() if store else cpasync.CopyBulkTensorTileG2SOp()
    op = cpasync.CopyReduceBulkTensorTileS2GOp() if add else op
    atom, coordinates = cpasync.make_tiled_tma_atom(
        op, cute.make_tensor(pointer, layout), _layout(kind, SIDE, rows), (rows, SIDE)
    )
    return TensorMap(atom, coordinates)


def _partition(
    tensor: TensorMap, coord: tuple[Any, ...], address: Int32, rows: int = SIDE
) -> tuple[cute.Tensor, cute.Tensor]:
    token, *head, column = coord
    rest = cute.domain_offset((token, column), tensor.coordinates[None, None, *head])
    box = cute.local_tile(rest, (rows, SIDE), (0, 0))
    tile = smem_tensor(address, tensor.atom.value_type, rows=rows)
    grouped = (cute.group_modes(x, 0, 2) for x in (tile, box))
    return cpasync.tma_partition(tensor.atom, 0, cute.make_layout(1), *grouped)


def tma_load(
    tensor: TensorMap,
    coord: tuple[Any, ...],
    address: Int32,
    barrier: cute.Pointer,
    rows: int = SIDE,
) -> None:
    """One whole warp calls this and the three below. `coord` is (token, head, column)."""
    tile, box = _partition(tensor, coord, address, rows)
    cute.copy(tensor.atom, box, tile, tma_bar_ptr=barrier)


@cute.jit
def tma_prefetch(tensor: TensorMap, coord: tuple[Any, ...]) -> None:
    with cute.arch.elect_one():  # the DSL elects a lane only for loads and reductions
        cute.prefetch(tensor.atom, _partition(tensor, coord, Int32(0))[1])


@cute.jit
def tma_store(
    tensor: TensorMap, coord: tuple[Any, Any, Any], address: Int32, rows: cutlass.Constexpr = SIDE
) -> None:
    with cute.arch.elect_one():
        cute.copy(tensor.atom, *_partition(tensor, coord, address, rows))
    cute.arch.cp_async_bulk_commit_group()


def tma_reduce_add(tensor: TensorMap, coord: tuple[Any, Any, Any], address: Int32) -> None:
    """The sums are rounded to the tensor's type."""
    cute.copy(tensor.atom, *_partition(tensor, coord, address))
    cute.arch.cp_async_bulk_commit_group()


def make_accumulator(columns: int = SIDE) -> cute.Tensor:
    return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)


def _pointers(registers: cute.Tensor, first: int, count: int) -> list[Any]:
    """Indexing the tensor gives the same code, but a kernel then compiles a third longer."""
    stride = cute.coalesce(registers.layout).stride
    if not isinstance(stride, int):
        raise ValueError(f"registers must be evenly spaced, got the layout {registers.layout}")
    base, kind = registers.iterator.llvm_ptr, registers.element_type.mlir_type
    offsets, flags = (stride * (first + i) for i in range(count)), llvm.GEPNoWrapFlags.none
    return [llvm.getelementptr(base.type, base, [], [offset], kind, flags) for offset in offsets]


def elements(registers: cute.Tensor, first: int = 0, count: int | None = None) -> list[Any]:
    kind, count = registers.element_type, cute.size(registers) - first if count is None else count
    return [kind(llvm.load(kind.mlir_type, at)) for at in _pointers(registers, first, count)]


def assign(registers: cute.Tensor, values: Sequence[Any], first: int = 0) -> None:
    kind = registers.element_type
    for value, at in zip(values, _pointers(registers, first, len(values)), strict=True):
        llvm.store((value if type(value) is kind else kind(value)).ir_value(), at)


def _descriptor_base(tile: Int32) -> Int32:
    """The mask changes nothing, but without it ptxas runs out of registers in some kernels."""
    return Int32((tile >> 4) & 0x3FC0)


def _descriptor(name: str, operand: int, offset: int, tile_bytes: int) -> str:
    """PTX for that of the matrix at this offset from an operand, which is a `_descriptor_base`."""
    low, high = (offset >> 4) + (tile_bytes << 12), _SWIZZLE_128 << 30 | 8 * ROW_BYTES >> 4
    return f"add.s32 x, ${operand}, {low}; mov.b64 {name}, {{x, {high}}}; "


def _k_step_offset(step: int, along_rows: bool, tile_bytes: int) -> int:
    """Of the 16 elements along K that one instruction sums over."""
    return 16 * ROW_BYTES * step if along_rows else step // 4 * tile_bytes + step % 4 * 32


def wgmma(
    acc: cute.Tensor,
    a: Sequence[Int32] | Int32,
    b: Int32,
    dtype: Any,
    *,
    columns: int = SIDE,
    transposed: bool = True,
    accumulate: bool = False,
    first_k_step: int = 0,
    rows: int = SIDE,
    k_steps: int | None = None,
    a_transposed: bool = False,
) -> None:
    """Issue `acc = a @ b.T`, or `a @ b`. `b` has these `rows` and `columns`.

    `a` is the address of a matrix of 64 rows, or of one tile to transpose, or a thread's words.
    Those may be a part of the whole, from `first_k_step` on; a step is 16 elements along K. With
    `k_steps`, only so many count. The caller fences before, and commits and waits after.

    This is one piece of inline PTX, because `cute.gemm` takes 60 ms to compile for each step.
    """
    width, depth = (rows, columns) if transposed else (columns, rows)
    in_registers, count, name = isinstance(a, Sequence), width // 2, PTX_NAMES[dtype]
    a_operands = a if isinstance(a, Sequence) else [_descriptor_base(a)]
    text = "{.reg .b32 x; .reg .b64 a, b; .reg .pred p; "
    for step in range(k_steps or (len(a_operands) // 4 if in_registers else depth // 16)):
        offset = _k_step_offset(first_k_step + step, not transposed, rows * ROW_BYTES)
        text += _descriptor("b", count, offset, rows * ROW_BYTES)
        if in_registers:
            a_text, majors = vector(count + 1 + 4 * step, 4), f"{int(not transposed)}"
        else:
            offset = _k_step_offset(step, a_transposed, TILE_BYTES)
            text += _descriptor("a", count + 1, offset, TILE_BYTES)
            a_text, majors = "a", f"{int(a_transposed)}, {int(not transposed)}"
        text += f"setp.ne.b32 p, {int(accumulate or step > 0)}, 0; "
        text += f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{name}.{name} "
        text += f"{vector(0, count)}, {a_text}, b, p, 1, 1, {majors}; "
    operands = (_descriptor_base(b), *a_operands)
    assign(acc, asm(text + "}", [Float32] * count, *operands, updates=elements(acc)))
