"""Moves one box of a 4-D tensor into another by TMA, with a second kernel that prints."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_stream, nullptr
from cutlass.memory import SmemAllocator

from gdn_ops._runtime.cute_cache import cached_kernel


def _partition(atom, tensor, corner, shared):
    origin = (0,) * len(corner)
    box = cute.local_tile(cute.domain_offset(corner, tensor), shared.shape, origin)
    flat = (cute.group_modes(x, 0, len(corner)) for x in (shared, box))
    return cpasync.tma_partition(atom, 0, cute.make_layout(1), *flat)


@cute.kernel
def _move_kernel(box: Constexpr, load, source, store, target, corners):
    allocator = SmemAllocator()
    barrier = allocator.allocate_array(Int64, 1)
    shared = allocator.allocate_tensor(Float32, cute.make_layout(box), 128)
    with cute.arch.elect_one():
        cute.arch.mbarrier_init(barrier, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * cute.size(box))
    cute.arch.sync_warp()
    cute.copy(load, *_partition(load, source, corners[0], shared)[::-1], tma_bar_ptr=barrier)
    cute.arch.mbarrier_wait(barrier, 0)
    cute.copy(store, *_partition(store, target, corners[1], shared))
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.kernel
def _print_kernel(target: cute.Tensor):
    cute.arch.griddepcontrol_wait()
    last = cute.size(target) - 1
    cute.printf("element {} is {}", last, target[last])


@cute.jit
def _launch(box: Constexpr, addresses, shape, strides, corners, stream):
    layout = cute.make_layout(shape, stride=(1, *strides))
    source, target = [cute.make_tensor(address, layout) for address in addresses]
    shared = cute.make_layout(box)
    load = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), source, shared, box)
    store = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), target, shared, box)
    _move_kernel(box, *load, *store, corners).launch(
        grid=(1, 1, 1), block=(32, 1, 1), stream=stream
    )
    _print_kernel(target).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream, use_pdl=True)


def _compile(box, options):
    addresses = (nullptr(Float32, cutlass.AddressSpace.gmem, assumed_align=16),) * 2
    index = (Int32(0),) * len(box)
    arguments = addresses, index, (Int64(0),) * (len(box) - 1), (index, index)
    return cute.compile(_launch, box, *arguments, make_fake_stream(), options=options)


def move_box(source, target, box, start, destination):
    """The tensors are fp32 and laid out alike. All tuples are in PyTorch's order."""
    layout = tuple(source.shape)[::-1], source.stride()[-2::-1]
    addresses, corners = (source.data_ptr(), target.data_ptr()), (start[::-1], destination[::-1])
    cached_kernel(_compile, box[::-1], 90)(addresses, *layout, corners, 0)
