"""Moves the rows of a tile in which one KV head's query heads lie side by side.

The interface is that of `PackGQA` in FlashAttention (Tri Dao et al.,
https://github.com/Dao-AILab/flash-attention), so that kernels written for it can use this class.
"""

import dataclasses
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gdn_ops._device.cute.ptx import WARP
from gdn_ops._device.cute.tiles import assign
from gdn_ops._runtime.launch import cdiv

VECTOR_BYTES = 16


@dataclasses.dataclass(frozen=True)
class PackGQA:
    """For CuTe DSL kernels: folds the G query heads of a KV head into the rows of a tile.

    Packed row `p = block * m_block_size + row` is token `p // G` and head `p % G` of the group,
    and is valid if `p < seqlen * G`. A causal mask must use `p // G`. Such rows have no single
    stride, so threads that share a row each work out some of the addresses, and swap them.

    Whole warps must call the methods. A tiled copy must lay its threads out row by row, and give
    each a vector of one row. Rows must be dense and start on 16-byte boundaries.

    Attributes:
        m_block_size: the rows of a tile.
        head_dim_padded: its columns.
        check_hdim_oob: whether to leave out the columns beyond the tensor's head size, which
            must then be a multiple of a thread's vector.
        qhead_per_kvhead: G.
    """

    m_block_size: Constexpr[int]
    head_dim_padded: Constexpr[int]
    check_hdim_oob: Constexpr[bool]
    qhead_per_kvhead: Constexpr[int]

    def __post_init__(self) -> None:
        for name in ("m_block_size", "head_dim_padded", "qhead_per_kvhead"):
            if not isinstance(value := getattr(self, name), int):
                raise TypeError(f"{name} must be a compile-time int, got {type(value).__name__}")
            if value < 1:
                raise ValueError(f"{name} must be positive, got {value}")

    def compute_ptr(
        self,
        tensor: cute.Tensor,
        cRows: cute.Tensor,
        tidx: Int32,
        block: Int32,
        threads_per_row: int,
        num_threads: int,
    ) -> cute.Tensor:
        """This thread's share of the Int64 addresses of its rows, unchecked.

        `tensor` has the one mode `(G, seqlen)`, and `cRows` holds the coordinates of the thread's
        rows. Entry i is for row `i * num_threads + cRows[tidx % threads_per_row][0]`.
        """
        own_row = cRows[tidx % threads_per_row][0]
        rows = [own_row + i * num_threads for i in range(cdiv(cute.size(cRows), threads_per_row))]
        addresses = cute.make_rmem_tensor(len(rows), Int64)
        assign(addresses, [self._address(tensor, block, row) for row in rows])
        return addresses

    def load_Q(
        self,
        mQ: cute.Tensor,
        sQ: cute.Tensor,
        gmem_tiled_copy: cute.TiledCopy,
        tidx: Int32,
        block: Int32,
        seqlen: Int32,
    ) -> None:
        """Copy the valid rows of `mQ`, `((G, seqlen), D)`, to the smem tile `sQ`.

        Other rows keep what they held. The caller commits and waits for asynchronous copies.
        """
        own = gmem_tiled_copy.get_slice(tidx).partition_D(sQ)
        self._copy_rows(mQ, own, gmem_tiled_copy, tidx, block, seqlen, loads=True)

    def store_O(
        self,
        mO: cute.Tensor,
        tOrO: cute.Tensor,
        gmem_tiled_copy: cute.TiledCopy,
        tidx: Int32,
        block: Int32,
        seqlen: Int32,
    ) -> None:
        """Write the valid rows to `mO`, `((G, seqlen), D)`.

        `tOrO` holds them in registers, in the dtype of `mO` and the copy's partition.
        """
        self._copy_rows(mO, tOrO, gmem_tiled_copy, tidx, block, seqlen, loads=False)

    def store_LSE(
        self,
        mLSE: cute.Tensor,
        tLSErLSE: cute.Tensor,
        tiled_mma: cute.TiledMma,
        tidx: Int32,
        block: Int32,
        seqlen: Int32,
    ) -> None:
        """Write a value for each valid row to `mLSE`, whose one mode is `(G, seqlen)`.

        `tLSErLSE` has one for each of the thread's rows of the accumulator. The thread that holds
        column 0 of a row writes it.
        """
        coords = tiled_mma.get_slice(tidx).partition_C(self._coordinates())
        rows = [
            coords[2 * half, tile, 0]  # in a fragment, every second element starts a row
            for tile in range(cute.size(coords, mode=[1]))
            for half in range(2)
        ]
        threads_per_row = tiled_mma.tv_layout_C.shape[0][0]
        if cute.size(tLSErLSE) != len(rows) or len(rows) > threads_per_row:
            raise ValueError(
                f"tLSErLSE must have an entry for each of the thread's {len(rows)} rows, and at "
                f"most {threads_per_row}, got {cute.size(tLSErLSE)}"
            )
        for i, coord in enumerate(rows):
            # So few addresses cost less to compute than to swap.
            address = self._address(mLSE, block, coord[0])
            is_written = (coord[1] == 0) & self._is_valid(coord[0], block, seqlen)
            _store_if(is_written, _vector_at(address, mLSE.element_type, 1), tLSErLSE[i])

    def _address(self, tensor: cute.Tensor, block: Int32, row: Int32) -> Int64:
        """Each packed row is one head further, and each G-th also skips the gap between tokens.

        That takes one unsigned division by a constant, and no remainder.
        """
        itemsize = tensor.element_type.width // 8
        head_bytes, token_bytes = (Int64(x) * itemsize for x in cute.flatten(tensor.stride))
        gap = token_bytes - self.qhead_per_kvhead * head_bytes
        packed_row = Uint32(block * self.m_block_size + row)
        gaps = packed_row // self.qhead_per_kvhead
        return tensor.iterator.toint() + Int64(packed_row) * head_bytes + Int64(gaps) * gap

    def _coordinates(self) -> cute.Tensor:
        return cute.make_identity_tensor((self.m_block_size, self.head_dim_padded))

    def _is_valid(self, row: Int32, block: Int32, seqlen: Int32) -> Any:
        rows_left = Int32(seqlen * self.qhead_per_kvhead - block * self.m_block_size)
        return row < cutlass.min(rows_left, Int32(self.m_block_size))

    def _copy_rows(
        self,
        tensor: cute.Tensor,
        own: cute.Tensor,
        copy: cute.TiledCopy,
        tidx: Int32,
        block: Int32,
        seqlen: Int32,
        loads: bool,
    ) -> None:
        coords = copy.get_slice(tidx).partition_S(self._coordinates())
        threads_per_row = _threads_per_row(copy)
        addresses = self.compute_ptr(
            tensor[None, 0], coords[0, None, 0], tidx, block, threads_per_row, copy.size
        )
        first_lane, dtype = tidx & (WARP - threads_per_row), tensor.element_type
        for i in range(cute.size(coords, mode=[1])):
            lane = first_lane + i % threads_per_row
            address = cute.arch.shuffle_sync(addresses[i // threads_per_row], lane)
            is_valid = self._is_valid(coords[0, i, 0][0], block, seqlen)
            for j in range(cute.size(coords, mode=[2])):
                column, here = coords[0, i, j][1], own[None, i, j]
                there = _vector_at(address + column * (dtype.width // 8), dtype, here.shape)
                is_copied = is_valid
                if self.check_hdim_oob:
                    is_copied &= column < tensor.shape[1]
                _copy_if(is_copied, copy, *((there, here) if loads else (here, there)))


def _threads_per_row(copy: cute.TiledCopy) -> int:
    threads = cute.size(copy.tiler_mn[1]) // cute.size(copy.layout_tv_tiled, mode=[1])
    if threads < 1 or WARP % threads:
        raise ValueError(f"gmem_tiled_copy must have a divisor of 32 threads a row, got {threads}")
    return threads


def _vector_at(address: Int64, dtype: Any, shape: Any) -> cute.Tensor:
    alignment = min(VECTOR_BYTES, cute.size(shape) * dtype.width // 8)
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=alignment)
    return cute.make_tensor(pointer, cute.make_layout(shape))


@cute.jit
def _copy_if(
    condition: Any, copy: cute.TiledCopy, source: cute.Tensor, target: cute.Tensor
) -> None:
    if condition:
        cute.copy(copy, source, target)


@cute.jit
def _store_if(condition: Any, target: cute.Tensor, value: Any) -> None:
    if condition:
        target[0] = value
