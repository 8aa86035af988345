"""A warp-specialised GEMM whose layouts, descriptors and pipeline all come from CuTe DSL's helpers.

Since nothing in it spells out a hardware format, a right product confirms the emulator's formats.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Constexpr, Float32, Int32, pipeline
from cutlass.cute.nvgpu import cpasync, warpgroup
from cutlass.cute.runtime import make_fake_stream, nullptr
from cutlass.memory import SmemAllocator
from cutlass.tensor_utils import LayoutEnum
from cutlass.utils import hopper_helpers

from gdn_ops._runtime.cute_cache import cached_kernel

STAGES = 2
WARPGROUP = 128
DTYPE = cutlass.BFloat16


class Gemm(NamedTuple):
    tile: tuple[int, int, int]
    k_major: tuple[bool, bool]  # of A and B

    @property
    def orders(self):
        return [LayoutEnum.ROW_MAJOR if k else LayoutEnum.COL_MAJOR for k in self.k_major]


def _partition_copy(atom, shared, tiles):
    return cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(shared, 0, 2), cute.group_modes(tiles, 0, 2)
    )


@cute.kernel
def _kernel(gemm: Constexpr, atoms, tensors, layouts, mma):
    (M, N, K), (m, n, _), thread = gemm.tile, cute.arch.block_idx(), cute.arch.thread_idx()[0]
    allocator = SmemAllocator()
    barriers = allocator.allocate_array(cutlass.Int64, 2 * STAGES)
    sA, sB, sC = [allocator.allocate_tensor(DTYPE, x.outer, 1024, x.inner) for x in layouts]
    pipe = pipeline.PipelineTmaAsync.create(
        barrier_storage=barriers,
        num_stages=STAGES,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, WARPGROUP // 32),
        tx_count=(M + N) * K * DTYPE.width // 8,
    )
    gA = cute.local_tile(tensors[0], (M, K), (m, None))
    gB = cute.local_tile(tensors[1], (N, K), (n, None))
    to_a, from_a = _partition_copy(atoms[0], sA, gA)
    to_b, from_b = _partition_copy(atoms[1], sB, gB)
    from_c, to_c = _partition_copy(atoms[2], sC, cute.local_tile(tensors[2], (M, N), (m, None)))
    warp, steps = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.size(gA, mode=[2])

    if warp >= WARPGROUP // 32:
        cute.arch.setmaxregister_decrease(40)
        if warp == WARPGROUP // 32:
            filled = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, STAGES)
            for k in cutlass.range(steps, unroll=1):
                pipe.producer_acquire(filled)
                full = pipe.producer_get_barrier(filled)
                cute.copy(atoms[0], from_a[None, k], to_a[None, filled.index], tma_bar_ptr=full)
                cute.copy(atoms[1], from_b[None, k], to_b[None, filled.index], tma_bar_ptr=full)
                filled.advance()
    else:
        cute.arch.setmaxregister_increase(216)
        own = mma.get_slice(0)
        a, b = mma.make_fragment_A(own.partition_A(sA)), mma.make_fragment_B(own.partition_B(sB))
        total = cute.make_rmem_tensor(mma.partition_shape_C((M, N)), Float32)
        total.fill(0.0)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        used = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, STAGES)
        for _ in cutlass.range(steps, unroll=1):
            pipe.consumer_wait(used)
            warpgroup.fence()
            stage = (None, None, None, used.index)
            cute.gemm(mma, total, a[stage], b[stage], total)
            warpgroup.commit_group()
            warpgroup.wait_group(0)
            pipe.consumer_release(used)
            used.advance()

        atom = cute.make_copy_atom(cute.nvgpu.warp.StMatrix8x8x16bOp(num_matrices=2), DTYPE)
        store = cute.make_tiled_copy_C(atom, mma)
        rounded = cute.make_fragment_like(total, DTYPE)
        rounded.store(total.load().to(DTYPE))
        places = store.get_slice(thread).partition_D(sC[None, None, 0])
        cute.copy(store, store.retile(rounded), places)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)
        if warp == 0:
            cute.copy(atoms[2], from_c[None, 0], to_c[None, n])
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)


def _matrix(address, rows, columns, row_major):
    strides = (columns, 1) if row_major else (1, rows)
    return cute.make_tensor(address, cute.make_layout((rows, columns), stride=strides))


@cute.jit
def _launch(gemm: Constexpr, a, b, c, m: Int32, n: Int32, k: Int32, stream):
    (M, N, K), orders = gemm.tile, gemm.orders
    majors = [order.sm90_mma_major_mode() for order in orders]
    mma = hopper_helpers.make_trivial_tiled_mma(DTYPE, DTYPE, *majors, Float32, (1, 1, 1), (M, N))
    layouts = (
        hopper_helpers.make_smem_layout_a(orders[0], gemm.tile, DTYPE, STAGES),
        hopper_helpers.make_smem_layout_b(orders[1], gemm.tile, DTYPE, STAGES),
        hopper_helpers.make_smem_layout_epi(DTYPE, LayoutEnum.ROW_MAJOR, (M, N), 1),
    )
    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    copies = [
        cpasync.make_tiled_tma_atom(op, matrix, cute.slice_(layout, (None, None, 0)), box)
        for op, matrix, layout, box in [
            (load, _matrix(a, m, k, gemm.k_major[0]), layouts[0], (M, K)),
            (load, _matrix(b, n, k, gemm.k_major[1]), layouts[1], (N, K)),
            (store, _matrix(c, m, n, True), layouts[2], (M, N)),
        ]
    ]
    atoms, tensors = [atom for atom, _ in copies], [tensor for _, tensor in copies]
    _kernel(gemm, atoms, tensors, layouts, mma).launch(
        grid=(cute.ceil_div(m, M), cute.ceil_div(n, N), 1),
        block=(2 * WARPGROUP, 1, 1),
        stream=stream,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,
    )


def _compile(gemm, options):
    address = nullptr(DTYPE, cutlass.AddressSpace.gmem, assumed_align=16)
    sizes = [Int32(0)] * 3
    return cute.compile(_launch, gemm, *[address] * 3, *sizes, make_fake_stream(), options=options)


def multiply(a, b, tile):
    """a @ b.T, for dense bf16 matrices in either order."""
    c = torch.full((len(a), len(b)), torch.nan, dtype=a.dtype)
    kernel = cached_kernel(_compile, Gemm(tile, (a.is_contiguous(), b.is_contiguous())), 90)
    kernel(a.data_ptr(), b.data_ptr(), c.data_ptr(), *c.shape, a.shape[1], 0)
    return c
