"""The kernel, and the host function that launches it."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute.threads import thread_coords
from gdn_ops._device.cute.tiles import TensorMap, tensor_map
from gdn_ops.attention.sm90 import shared_cute as shared
from gdn_ops.attention.sm90.attend_cute import attend
from gdn_ops.attention.sm90.load_cute import TensorMaps, clear_stray_values, load_keys_and_values
from gdn_ops.attention.sm90.variant import Addresses, Call, Sizes, Strides, Variant
from gdn_ops.attention.sm90.work_cute import locate_work

# A block of three groups starts with 168 a thread. One of two has enough as it is.
ATTENDER_REGISTERS, LOADER_REGISTERS = 232, 40


@cute.kernel
def _attention_kernel(variant: Constexpr, call: Call, maps: TensorMaps) -> None:
    seat, thread, warp = thread_coords()
    if thread == 0:
        shared.initialise_barriers(variant, seat)
    if warp == 1:
        cpasync.prefetch_descriptor(maps.k.atom)
        cpasync.prefetch_descriptor(maps.v.atom)
    work = locate_work(variant, call)
    has_rows = work.tile * variant.rows < work.queries * variant.group
    cute.arch.sync_threads()
    if seat.group < variant.attenders:
        if cutlass.const_expr(variant.attenders > 1):
            cute.arch.setmaxregister_increase(ATTENDER_REGISTERS)
        if has_rows:
            attend(variant, call, seat, work)
    else:
        if cutlass.const_expr(variant.attenders > 1):
            cute.arch.setmaxregister_decrease(LOADER_REGISTERS)
        if has_rows & (seat.warp == 0):
            load_keys_and_values(variant, call, maps, seat, work)
        if has_rows & (seat.warp == 1):
            clear_stray_values(variant, seat, work)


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
        block=(shared.threads(variant), 1, 1),
        smem=shared.shared_bytes(variant),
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
