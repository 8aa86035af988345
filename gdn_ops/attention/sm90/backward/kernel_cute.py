"""The kernel, and the host function that launches it."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords, thread_coords
from gdn_ops.attention.sm90.backward import keys_cute as keys
from gdn_ops.attention.sm90.backward import producer_cute as producer
from gdn_ops.attention.sm90.backward import scheduler_cute as scheduler
from gdn_ops.attention.sm90.backward import smem_cute as smem
from gdn_ops.attention.sm90.backward.producer_cute import TensorMaps
from gdn_ops.attention.sm90.backward.queries_cute import sum_dq
from gdn_ops.attention.sm90.backward.scheduler_cute import Block
from gdn_ops.attention.sm90.backward.variant import (
    CONSUMERS,
    Addresses,
    Call,
    Sizes,
    Strides,
    Variant,
)

CONSUMER_REGISTERS, PRODUCER_REGISTERS = 240, 24


@cute.jit
def _consume(variant: Constexpr, call: Call, thread: ThreadCoords, block: Block) -> None:
    if cutlass.const_expr(variant.adds_dq):
        keys.sum_dk_and_dv(variant, call, thread, block)
    elif ~scheduler.holds_keys(variant, call):
        if scheduler.key_stream(variant, block).iterations > 0:
            sum_dq(variant, call, thread, block)
    elif cutlass.const_expr(not variant.is_wide):
        keys.sum_dk_and_dv(variant, call, thread, block)
    elif thread.warp_group == 0:
        keys.sum_dv(variant, call, thread, block)
    else:
        keys.sum_dk(variant, call, thread, block)


@cute.jit
def _produce(
    variant: Constexpr, call: Call, maps: TensorMaps, thread: ThreadCoords, block: Block
) -> None:
    if scheduler.holds_keys(variant, call):
        producer.produce_for_keys(variant, call, maps, thread, block)
    elif scheduler.key_stream(variant, block).iterations > 0:
        producer.produce_for_queries(variant, maps, thread, block)


@cute.kernel
def _attention_backward_kernel(variant: Constexpr, call: Call, maps: TensorMaps) -> None:
    thread, tidx, warp = thread_coords()
    if tidx == 0:
        smem.init_barriers(variant, thread, scheduler.holds_keys(variant, call))
    if warp == 1:
        for i in cutlass.range_constexpr(len(maps)):
            cpasync.prefetch_descriptor(maps[i].atom)
    block = scheduler.locate_block(variant, call)
    cute.arch.sync_threads()
    if thread.warp_group < CONSUMERS:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        if block.record.keys > 0:
            _consume(variant, call, thread, block)
    else:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if (block.record.keys > 0) & (thread.warp == 0):
            _produce(variant, call, maps, thread, block)


@cute.jit
def _launch(
    variant: Constexpr, at: Addresses, sizes: Sizes, strides: Strides, scale: Float32, stream: Any
) -> None:
    call = Call(at, sizes, strides, scale)
    query_blocks = sizes.query_slots * sizes.kv_heads * variant.slot_blocks
    _attention_backward_kernel(variant, call, producer.tensor_maps(variant, call)).launch(
        grid=(scheduler.key_blocks(sizes) + query_blocks, 1, 1),
        block=((CONSUMERS + 1) * WARP_GROUP, 1, 1),
        smem=smem.SMEM_BYTES,
        stream=stream,
        min_blocks_per_mp=1,
    )


def compile_backward(variant: Variant, options: str) -> Any:
    """Return a function of the fields of `Call` and a stream, all as plain numbers."""
    at = Addresses(*[Int64(0)] * len(Addresses._fields))
    sizes = Sizes(*[Int32(0)] * len(Sizes._fields))
    strides = Strides(*[(Int64(0),) * 3] * len(Strides._fields))
    arguments = (at, sizes, strides, Float32(0.0), make_fake_stream())
    return cute.compile(_launch, variant, *arguments, options=options)
