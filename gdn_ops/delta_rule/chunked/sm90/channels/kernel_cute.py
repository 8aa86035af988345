"""The host function that launches the planning, prepare and scan kernels."""

import functools
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute.threads import WARP_GROUP
from gdn_ops._device.cute.tiles import tensor_map
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute, scan_cute
from gdn_ops.delta_rule.chunked.sm90.channels.prepare_cute import prepare_kernel
from gdn_ops.delta_rule.chunked.sm90.channels.variant import Channels, ChannelVariant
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

PREPARING_BLOCKS = 3  # on an SM. Four fit, but then spill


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
    stream: Any,
) -> None:
    at = Addresses(*addresses[:-1])
    call = Call(at, sizes, widths, strides, scale, beta_scale)
    channels = Channels(addresses[-1], places, g_head_stride, lower_bound)
    values = tensor_map(variant.dtype, at.v, (sizes.tokens, sizes.value_heads, DIM), strides.v)
    launch_plan(variant, call, stream)
    prepare_kernel(variant, call, channels).launch(
        grid=(channels.places * sizes.value_heads, 1, 1),
        block=(WARP_GROUP, 1, 1),
        smem=rows_cute.SMEM_BYTES,
        stream=stream,
        min_blocks_per_mp=PREPARING_BLOCKS,
        preferred_smem_carveout=100,  # per cent; left out, the DSL would ask a GPU at compile time
        use_pdl=True,
    )
    scan = functools.partial(scan_cute.scan_kernel, variant, call, channels, values)
    launch_passes(call, scan, scan_cute.THREADS, scan_cute.SMEM_BYTES, stream)


def compile_channels(variant: ChannelVariant, options: str) -> Any:
    """As `compile_forward`, for a function that takes the fields of `Channels` too."""
    at, *numbers = blank_call()
    arguments = ((*at, Int64(0)), *numbers, Int32(0), Int64(0), Float32(0.0), make_fake_stream())
    return cute.compile(_launch, variant, *arguments, options=options)
