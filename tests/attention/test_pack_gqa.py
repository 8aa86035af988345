"""PackGQA in a kernel that shares nothing else with ours: other tiles, copies and products."""

import dataclasses

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Constexpr, Float16, Float32, Int32, Int64
from cutlass.cute.nvgpu import CopyUniversalOp, cpasync, warp
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import gpu_of
from gdn_ops.attention import PackGQA
from tests.harness.targets import CUTE, EMULATED, on

THREADS, SPARE_TOKENS = 64, 2
BLOCKS, BASE = 2, 1 << 40  # of the kernel that only lists addresses


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    dim: int
    group: int
    threads_per_row: int


def row_copy(op, tiling):
    threads = (THREADS // tiling.threads_per_row, tiling.threads_per_row)
    atom = cute.make_copy_atom(op, Float16, num_bits_per_copy=128)
    layout = cute.make_ordered_layout(threads, order=(1, 0))
    return cute.make_tiled_copy_tv(atom, layout, cute.make_layout((1, 8)))


def global_tensor(address, dtype, shape, stride):
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=stride))


@cute.kernel
def round_trip(tiling: Constexpr, q: Int64, o: Int64, lse: Int64, table: Int64, seqlen: Int32):
    """Copies q to o, writes each packed row's number as its LSE, and notes its addresses."""
    tidx, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    G, D, tile = tiling.group, tiling.dim, (tiling.rows, tiling.columns)
    pack = PackGQA(tiling.rows, tiling.columns, D < tiling.columns, G)
    mQ = global_tensor(q, Float16, ((G, seqlen), D), ((2 * D, 4 * G * D), 1))
    mO = global_tensor(o, Float16, ((G, seqlen), D), ((D, G * D), 1))
    mLSE = global_tensor(lse, Float32, ((G, seqlen),), ((seqlen + SPARE_TOKENS, 1),))
    shared = cute.arch.get_dyn_smem(Float16, alignment=16)
    sQ = cute.make_tensor(shared, cute.make_ordered_layout(tile, order=(1, 0)))

    pack.load_Q(mQ, sQ, row_copy(cpasync.CopyG2SOp(), tiling), tidx, block, seqlen)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    copy = row_copy(CopyUniversalOp(), tiling)
    staged = copy.get_slice(tidx).partition_S(sQ)
    registers = cute.make_rmem_tensor(staged.shape, Float16)
    cute.autovec_copy(staged, registers)
    pack.store_O(mO, registers, copy, tidx, block, seqlen)

    mma = cute.make_tiled_mma(warp.MmaF16BF16Op(Float16, Float32, (16, 8, 16)), (2, 1, 1))
    numbers = cute.make_rmem_tensor(tiling.rows // 16, Float32)
    for i in cutlass.range_constexpr(tiling.rows // 16):
        row = 32 * (i // 2) + 16 * (tidx // 32) + 8 * (i % 2) + tidx % 32 // 4
        numbers[i] = Float32(block * tiling.rows + row)
    pack.store_LSE(mLSE, numbers, mma, tidx, block, seqlen)

    rows = copy.get_slice(tidx).partition_S(cute.make_identity_tensor(tile))[0, None, 0]
    addresses = pack.compute_ptr(mQ[None, 0], rows, tidx, block, tiling.threads_per_row, THREADS)
    if block == 1:
        global_tensor(table, Int64, THREADS, 1)[tidx] = addresses[0]


@cute.jit
def launch(tiling: Constexpr, q: Int64, o: Int64, lse: Int64, table: Int64, seqlen: Int32, stream):
    round_trip(tiling, q, o, lse, table, seqlen).launch(
        grid=(cute.ceil_div(seqlen * tiling.group, tiling.rows), 1, 1),
        block=(THREADS, 1, 1),
        smem=2 * tiling.rows * tiling.columns,
        stream=stream,
    )


def build(tiling, options):
    arguments = (*[Int64(0)] * 4, Int32(0), make_fake_stream())
    return cute.compile(launch, tiling, *arguments, options=options)


@on(EMULATED, CUTE)
@pytest.mark.parametrize(
    "tiling", [Tiling(64, 64, 40, 6, 4), Tiling(32, 128, 128, 5, 16)], ids=["padded", "whole"]
)
def test_rows_go_where_the_contract_says(target, tiling):
    G, D, seqlen, device = tiling.group, tiling.dim, 23, torch.device(target.device)
    q = torch.randn(seqlen, 2 * G, 2 * D, device=device).half()
    o = torch.zeros(seqlen + SPARE_TOKENS, G, D, device=device).half()
    lse = torch.full((G, seqlen + SPARE_TOKENS), -1.0, device=device)
    table = torch.zeros(THREADS, dtype=torch.int64, device=device)
    kernel = cached_kernel(build, tiling, gpu_of(device).arch)
    kernel(*(x.data_ptr() for x in (q, o, lse, table)), seqlen, 0)

    assert torch.equal(o[:seqlen], q[:, :G, :D]) and not o[seqlen:].any()
    assert lse.T.flatten().tolist() == [*range(seqlen * G), *[-1] * (SPARE_TOKENS * G)]
    for tidx, address in enumerate(table.tolist()):
        own_row, step = divmod(tidx, tiling.threads_per_row)
        p = tiling.rows + own_row + step * THREADS // tiling.threads_per_row
        if p < 2 * tiling.rows:
            assert address == q[p // G, p % G].data_ptr()


@cute.kernel
def list_addresses(tiling: Constexpr, table: Int64, by_head: Int32, by_token: Int32):
    """Of a tensor of 5 tokens that is never read. A thread's list starts with its length."""
    tidx, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    pack = PackGQA(tiling.rows, tiling.columns, False, tiling.group)
    tensor = global_tensor(Int64(BASE), Float16, ((tiling.group, 5),), ((by_head, by_token),))
    tile = cute.make_identity_tensor((tiling.rows, tiling.columns))
    rows = row_copy(CopyUniversalOp(), tiling).get_slice(tidx).partition_S(tile)[0, None, 0]
    addresses = pack.compute_ptr(tensor, rows, tidx, block, tiling.threads_per_row, THREADS)
    lists = global_tensor(table, Int64, (BLOCKS, THREADS, 4), (4 * THREADS, 4, 1))
    lists[block, tidx, 0] = Int64(cute.size(addresses))
    for i in cutlass.range_constexpr(cute.size(addresses)):
        lists[block, tidx, 1 + i] = addresses[i]


@cute.jit
def launch_listing(tiling: Constexpr, table: Int64, by_head: Int32, by_token: Int32, stream):
    list_addresses(tiling, table, by_head, by_token).launch(
        grid=(BLOCKS, 1, 1), block=(THREADS, 1, 1), stream=stream
    )


def build_listing(tiling, options):
    arguments = (Int64(0), Int32(0), Int32(0), make_fake_stream())
    return cute.compile(launch_listing, tiling, *arguments, options=options)


@on(EMULATED, CUTE)
@pytest.mark.parametrize(
    "strides",
    [(16, 1024), (4096, 16), (0, 16), (2**30, 2**31 - 8)],
    ids=["by token", "by head", "broadcast", "beyond 32 bits"],
)
@pytest.mark.parametrize(
    "tiling, entries",
    [(Tiling(160, 16, 16, 6, 2), 3), (Tiling(128, 32, 32, 1, 4), 2)],
    ids=["rounded up", "one head"],
)
def test_every_address_is_as_the_contract_says_even_past_the_end(target, tiling, entries, strides):
    table = torch.zeros(BLOCKS, THREADS, 4, dtype=torch.int64, device=target.device)
    kernel = cached_kernel(build_listing, tiling, gpu_of(table.device).arch)
    kernel(table.data_ptr(), *strides, 0)

    block, tidx, i = torch.meshgrid(*map(torch.arange, (BLOCKS, THREADS, entries)), indexing="ij")
    lanes = tiling.threads_per_row
    p = block * tiling.rows + i * THREADS + tidx // lanes + tidx % lanes * (THREADS // lanes)
    offsets = p % tiling.group * strides[0] + p // tiling.group * strides[1]
    assert (table[..., 0] == entries).all()
    assert torch.equal(table[..., 1 : 1 + entries].cpu(), BASE + 2 * offsets)


def test_its_sizes_are_kept_and_checked():
    pack = PackGQA(m_block_size=128, head_dim_padded=96, check_hdim_oob=True, qhead_per_kvhead=6)
    assert dataclasses.astuple(pack) == (128, 96, True, 6)
    with pytest.raises(ValueError, match="qhead_per_kvhead must be positive, got 0"):
        PackGQA(128, 96, True, 0)
    with pytest.raises(TypeError, match="m_block_size must be a compile-time int, got float"):
        PackGQA(128.0, 96, True, 6)
