"""The scan kernel, and the host function that launches it with the planning and chain kernels."""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import thread_coords
from gdn_ops._device.cute.tiles import tensor_map
from gdn_ops.delta_rule.chunked.sm90.forward.chain_cute import chain_kernel, launch_chain
from gdn_ops.delta_rule.chunked.sm90.forward.consumer_cute import run_consumer
from gdn_ops.delta_rule.chunked.sm90.forward.plan_cute import PLAN_THREADS, plan_kernel
from gdn_ops.delta_rule.chunked.sm90.forward.producer_cute import run_producer
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import value_heads
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import (
    CONSUMERS,
    SMEM_BYTES,
    THREADS,
    TensorMaps,
    init_barriers,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    FEWEST_SEGMENTS,
    Addresses,
    Call,
    Sizes,
    Strides,
    Variant,
    Widths,
)

# The block starts with 128 a thread. Producers and consumers use all they get.
CONSUMER_REGISTERS = 184
PRODUCER_REGISTERS = 256 - CONSUMER_REGISTERS


@cute.kernel
def _scan_kernel(variant: Constexpr, call: Call, maps: TensorMaps, table: Int64) -> None:
    thread, tidx, warp = thread_coords()
    thread = thread._replace(smem=ptx.uniform(thread.smem))  # or ptxas reads it anew for each use
    if tidx == 0:
        init_barriers(thread.smem)
    if warp == 1:
        for i in cutlass.range_constexpr(len(maps)):
            cpasync.prefetch_descriptor(maps[i].atom)
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    if thread.warp_group < CONSUMERS:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        run_consumer(variant, call, table, thread)
    else:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        run_producer(variant, call, maps, table, thread)


def _tensor_maps(variant: Variant, call: Call) -> TensorMaps:
    def of(address: Int64, heads: Int32, dim: int, strides: Any, store: bool = False) -> Any:
        return tensor_map(variant.dtype, address, (call.sizes.tokens, heads, dim), strides, store)

    at, strides, heads, V = call.at, call.strides, value_heads(variant, call), variant.V
    return TensorMaps(
        of(at.q, call.sizes.key_heads, variant.K, strides.q),
        of(at.k, call.sizes.key_heads, variant.K, strides.k),
        of(at.v, heads, V, strides.v),
        of(at.output, heads, V, (heads * V, V), store=True),
    )


def launch_plan(variant: Variant, call: Call, stream: Any) -> None:
    sizes = call.sizes
    asserting = 0 if variant.pool is None else sizes.sequences + sizes.checkpoints
    most = cutlass.max(sizes.blocks - 1, Int32(1))
    planners = 1 + select(call.at.cu_seqlens != 0, most, cutlass.min(asserting, most))
    plan_kernel(variant, call).launch(
        grid=(planners, 1, 1), block=(PLAN_THREADS, 1, 1), stream=stream, use_pdl=True
    )


@cute.jit
def launch_passes(
    call: Call, scan: Constexpr, threads: Constexpr, smem: Constexpr, stream: Any
) -> None:
    """`scan` gives a scan kernel its last argument, a table of tasks."""
    sizes = call.sizes
    # A loop, because a second mention of the kernel would compile it twice.
    for is_second in cutlass.range(select(sizes.segments > 0, Int32(2), 1), unroll=1):
        if is_second == 1:
            chains = cutlass.min(sizes.segments // FEWEST_SEGMENTS, sizes.sequences)
            launch_chain(chain_kernel(call), sizes.value_heads, chains, stream)
        scan(select(is_second == 1, call.at.later_tasks, call.at.tasks)).launch(
            grid=(sizes.blocks, 1, 1),
            block=(threads, 1, 1),
            smem=smem,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=True,
        )


@cute.jit
def _launch(
    variant: Constexpr,
    at: Addresses,
    sizes: Sizes,
    widths: Widths,
    strides: Strides,
    scale: Float32,
    beta_scale: Float32,
    stream: Any,
) -> None:
    call = Call(at, sizes, widths, strides, scale, beta_scale)
    scan = functools.partial(_scan_kernel, variant, call, _tensor_maps(variant, call))
    launch_plan(variant, call, stream)
    launch_passes(call, scan, THREADS, SMEM_BYTES, stream)


def blank_call() -> Call:
    """The types of a call's numbers, to compile for."""
    wide = Int64(0)
    return Call(
        Addresses(*[wide] * len(Addresses._fields)),
        Sizes(*[Int32(0)] * len(Sizes._fields)),
        Widths(*[Int32(0)] * len(Widths._fields)),
        Strides((wide, wide), (wide, wide), (wide, wide), Int32(0), Int32(0), (wide,) * 4),
        Float32(0.0),
        Float32(0.0),
    )


def compile_forward(variant: Variant, options: str) -> Any:
    """Return a function of the fields of `Call` and a stream, all as plain numbers."""
    return cute.compile(_launch, variant, *blank_call(), make_fake_stream(), options=options)
