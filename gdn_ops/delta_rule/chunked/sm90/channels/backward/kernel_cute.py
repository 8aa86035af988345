"""The host function that launches the forward's planning and prepare kernels, and the scans."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute.tiles import TensorMap, tensor_map
from gdn_ops.delta_rule.chunked.sm90.channels.backward.inverses_cute import Inverses
from gdn_ops.delta_rule.chunked.sm90.channels.backward.scan_cute import (
    WARP_ROWS,
    TensorMaps,
    scan_kernel,
)
from gdn_ops.delta_rule.chunked.sm90.channels.backward.smem_cute import SMEM_BYTES
from gdn_ops.delta_rule.chunked.sm90.channels.backward.variant import (
    DIRECTIONS,
    ScanAddresses,
    Scans,
    ScanSizes,
    ScansVariant,
    Slots,
)
from gdn_ops.delta_rule.chunked.sm90.channels.kernel_cute import launch_prepare
from gdn_ops.delta_rule.chunked.sm90.channels.scan_cute import THREADS
from gdn_ops.delta_rule.chunked.sm90.channels.variant import Channels
from gdn_ops.delta_rule.chunked.sm90.forward.kernel_cute import blank_call, launch_plan
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    DIM,
    Addresses,
    Call,
    Sizes,
    Strides,
    Widths,
)


def _tensor_maps(variant: ScansVariant, call: Call, scans: Scans) -> TensorMaps:
    heads, (at, sizes) = call.sizes.value_heads, scans

    def of_rows(address: Int64, strides: Any) -> TensorMap:
        return tensor_map(variant.dtype, address, (call.sizes.tokens, heads, DIM), strides)

    def of_states(address: Int64, slots: Slots) -> TensorMap:
        shape, strides = (DIM, heads * slots.number, DIM), (DIM, DIM * DIM)
        return tensor_map(variant.dtype, address, shape, strides, store=True, rows=WARP_ROWS)

    return TensorMaps(
        of_rows(call.at.v, call.strides.v),
        of_rows(at.d_output, sizes.d_output),
        of_states(at.states, sizes.states),
        of_states(at.d_states, sizes.d_states),
    )


def _for_planning(call: Call, scans: Scans) -> Call:
    """Each direction has its share of the SMs. With final states, a task names its sequence."""
    sizes = call.sizes._replace(blocks=cutlass.max(call.sizes.blocks // DIRECTIONS, Int32(1)))
    return call._replace(at=call.at._replace(final_state=scans.at.states), sizes=sizes)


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
    scan_sizes: ScanSizes,
    stream: Any,
) -> None:
    count = len(Addresses._fields)
    call = Call(Addresses(*addresses[:count]), sizes, widths, strides, scale, beta_scale)
    scans = Scans(ScanAddresses(*addresses[count:]), scan_sizes)
    channels = Channels(scans.at.records, places, g_head_stride, lower_bound)
    maps = _tensor_maps(variant, call, scans)
    launch_plan(variant, _for_planning(call, scans), stream)
    launch_prepare(
        variant, call, channels, stream, Inverses(scans.at.inverses, scan_sizes.max_chunks)
    )
    scan_kernel(variant, call, channels, scans, maps).launch(
        grid=(sizes.blocks, 1, 1),
        block=(THREADS, 1, 1),
        smem=SMEM_BYTES,
        stream=stream,
        min_blocks_per_mp=1,
        use_pdl=True,
    )


def compile_scans(variant: ScansVariant, options: str) -> Any:
    """As `compile_channels`, for a function that takes the fields of `Scans` too."""
    at, sizes, widths, strides, *scales = blank_call()
    wide, slots = Int64(0), Slots(Int32(0), Int32(0))
    arguments = (
        (*at, *[wide] * len(ScanAddresses._fields)),
        *(sizes, widths, strides._replace(beta=wide), *scales, Int32(0), wide, Float32(0.0)),
        ScanSizes(Int32(0), slots, slots, (wide,) * 2, (wide,) * 4),
    )
    return cute.compile(_launch, variant, *arguments, make_fake_stream(), options=options)
