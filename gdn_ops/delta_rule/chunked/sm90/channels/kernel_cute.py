"""The host function that launches the per-channel forward's kernels."""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute.threads import WARP_GROUP
from gdn_ops._device.cute.tiles import tensor_map
from gdn_ops.delta_rule.chunked.sm90.channels import fused_cute, route_cute, rows_cute, scan_cute
from gdn_ops.delta_rule.chunked.sm90.channels.inputs_cute import row_maps
from gdn_ops.delta_rule.chunked.sm90.channels.prepare_cute import prepare_kernel
from gdn_ops.delta_rule.chunked.sm90.channels.variant import Channels, ChannelVariant, Routes
from gdn_ops.delta_rule.chunked.sm90.forward.kernel_cute import (
    blank_call,
    launch_passes,
    launch_plan,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    DIM,
    Addresses,
    Call,
    Sizes,
    Strides,
    Widths,
)

PREPARING_BLOCKS = 2  # on an SM: what its smem has room for


def launch_prepare(
    variant: ChannelVariant,
    call: Call,
    channels: Channels,
    stream: Any,
    kept: Any = None,
    listed: Int64 | None = None,
) -> None:
    sizes = call.sizes
    blocks = cutlass.min(channels.places * sizes.value_heads, PREPARING_BLOCKS * sizes.blocks)
    prepare_kernel(variant, call, channels, kept, listed).launch(
        grid=(blocks, 1, 1),
        block=(WARP_GROUP, 1, 1),
        smem=rows_cute.SMEM_BYTES,
        stream=stream,
        min_blocks_per_mp=PREPARING_BLOCKS,
        preferred_smem_carveout=100,  # per cent; left out, the DSL would ask a GPU at compile time
        use_pdl=True,
    )


@cute.jit
def _launch(
    variant: Constexpr,
    addresses: tuple,
    sizes: Sizes,
    widths: Widths,
    strides: Strides,
    scale: Float32,
    beta_scale: Float32,
    places: Int32,
    g_head_stride: Int64,
    lower_bound: Float32,
    most_recorded: Int32,
    stream: Any,
) -> None:
    at, (records, listed, fused_tasks) = Addresses(*addresses[:-3]), addresses[-3:]
    call = Call(at, sizes, widths, strides, scale, beta_scale)
    channels = Channels(records, places, g_head_stride, lower_bound)
    routes = Routes(listed, fused_tasks, most_recorded)
    values = tensor_map(variant.dtype, at.v, (sizes.tokens, sizes.value_heads, DIM), strides.v)
    launch_plan(variant, call, stream)
    if listed != 0:
        route_cute.route_kernel(call, routes).launch(
            grid=(1, 1, 1), block=(route_cute.THREADS, 1, 1), stream=stream, use_pdl=True
        )
    if places > 0:
        launch_prepare(variant, call, channels, stream, listed=listed)
        scan = functools.partial(scan_cute.scan_kernel, variant, call, channels, values)
        launch_passes(call, scan, scan_cute.THREADS, scan_cute.SMEM_BYTES, stream)
    if (listed != 0) | (places == 0):
        fused_cute.fused_kernel(
            variant, call, channels, row_maps(variant, call), values, fused_tasks
        ).launch(
            grid=(sizes.blocks, 1, 1),
            block=(fused_cute.THREADS, 1, 1),
            smem=fused_cute.SMEM_BYTES,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=True,
        )


def compile_channels(variant: ChannelVariant, options: str) -> Any:
    """As `compile_forward`, for a function that takes the fields of `Channels` and `Routes` too."""
    at, *numbers = blank_call()
    addresses, more = (*at, *[Int64(0)] * 3), (Int32(0), Int64(0), Float32(0.0), Int32(0))
    return cute.compile(
        _launch, variant, addresses, *numbers, *more, make_fake_stream(), options=options
    )
