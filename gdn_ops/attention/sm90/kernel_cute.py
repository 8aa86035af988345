"""The kernel, and the host function that launches it."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute.threads import thread_coords
from gdn_ops._device.cute.tiles import TensorMap, tensor_map
from gdn_ops.attention.sm90 import smem_cute as smem
from gdn_ops.attention.sm90.consumer_cute import run_consumer
from gdn_ops.attention.sm90.producer_cute import TensorMaps, run_producer, zero_ragged_values
from gdn_ops.attention.sm90.scheduler_cute import work_tile
from gdn_ops.attention.sm90.variant import Addresses, Call, Sizes, Strides, Variant

# A block of three warp groups starts with 168 a thread. One of two has enough as it is.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 232, 40


@cute.kernel
def _attention_kernel(variant: Constexpr, call: Call, maps: TensorMaps) -> None:
    thread, tidx, warp = thread_coords()
    # The merge asserts the indices meanwhile. With splits, it would crowd onto the few idle SMs.
    if call.sizes.splits == 1:
        cute.arch.griddepcontrol_launch_dependents()
    if tidx == 0:
        smem.init_barriers(variant, thread)
    if warp == 1:
        cpasync.prefetch_descriptor(maps.k.atom)
        cpasync.prefetch_descriptor(maps.v.atom)
    work = work_tile(variant, call)
    has_rows = work.tile * variant.rows < work.queries * variant.group
    cute.arch.sync_threads()
    if thread.warp_group < variant.consumers:
        if cutlass.const_expr(variant.consumers > 1):
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        if has_rows:
            run_consumer(variant, call, thread, work)
    else:
        if cutlass.const_expr(variant.consumers > 1):
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if has_rows & (thread.warp == 0):
            run_producer(variant, call, maps, thread, work)
        if has_rows & (thread.warp == 1):
            zero_ragged_values(variant, thread, work)


def _tensor_map(variant: Variant, sizes: Sizes, address: Int64, strides: Any) -> TensorMap:
    shape = (sizes.key_tokens, sizes.kv_heads, sizes.key_rows, variant.dim)
    by_row, by_token, by_head = strides
    rows = variant.page_box or variant.keys
    return tensor_map(variant.dtype, address, shape, (by_token, by_head, by_row), rows=rows)


@cute.jit
def _launch(
    variant: Constexpr, at: Addresses, sizes: Sizes, strides: Strides, scale: Float32, stream: Any
) -> None:
    maps = TensorMaps(
        _tensor_map(variant, sizes, at.k, strides.k), _tensor_map(variant, sizes, at.v, strides.v)
    )
    _attention_kernel(variant, Call(at, sizes, strides, scale), maps).launch(
        grid=(sizes.batch * sizes.kv_heads * sizes.tiles, sizes.splits, 1),
        block=(smem.threads(variant), 1, 1),
        smem=smem.smem_bytes(variant),
        stream=stream,
        min_blocks_per_mp=1,
    )


def compile_forward(variant: Variant, options: str) -> Any:
    """Return a function of the fields of `Call` and a stream, all as plain numbers."""
    wide = Int64(0)
    call = Call(
        Addresses(*[wide] * len(Addresses._fields)),
        Sizes(*[Int32(0)] * len(Sizes._fields)),
        Strides(*[(wide,) * 3] * len(Strides._fields)),
        Float32(0.0),
    )
    return cute.compile(_launch, variant, *call, make_fake_stream(), options=options)
