"""Decides whether the Hopper forward can take a call, and launches it, with or without a pool."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gdn_ops._pools.layout import state_layout
from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import MOST_STEPPED_TOKENS, STEP_FIELDS
from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import VECTOR_BYTES
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Address, Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import kernel_layout, with_head_stride
from gdn_ops.delta_rule.chunked.plan import make_plan
from gdn_ops.delta_rule.chunked.sm90.channels import launch as channels
from gdn_ops.delta_rule.chunked.sm90.channels.variant import ChannelVariant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    CHECKPOINT_BYTES,
    CHUNK,
    DIM,
    FLAG_BYTES,
    OTHER_HEADS,
    RECORD_BYTES,
    SHORTEST_IN_SEGMENTS,
    STATE_BYTES,
    Addresses,
    Sizes,
    Strides,
    Variant,
    Widths,
    slabs_of,
)
from gdn_ops.delta_rule.recurrent.pooled_steps_triton import launch_pooled_steps


class _Pooled(NamedTuple):
    """What a pooled call has in place of states."""

    pool: Tensor
    routing: Routing  # dense, and with sources
    steps: Tensor  # the planning kernel fills it for the stepped sequences' kernel


def unsupported_reason(
    dtype: torch.dtype, K: int, V: int, gpu: Gpu, by_channel: bool
) -> str | None:
    if gpu.arch != 90:
        return f"it needs a Hopper GPU (sm_90), got sm_{gpu.arch}"
    if by_channel and dtype != torch.bfloat16:
        return f"with a gate for each channel it needs q, k and v in bf16, got {dtype}"
    if dtype == torch.float32:
        return "it needs q, k and v in bf16 or fp16, got torch.float32"
    if (K, V) != (DIM, DIM) and (by_channel or (K, V) != OTHER_HEADS):
        others = "" if by_channel else "K = {} and V = {}, or ".format(*OTHER_HEADS)
        return f"it needs {others}K = V = {DIM}, got K = {K} and V = {V}"
    return None


def launch_hopper_forward(call: DeltaRule, gpu: Gpu, launch: Launch) -> tuple[Tensor, Tensor]:
    output, final_state = call.new_outputs(launch)
    if call.state_shape[0] == 0 or call.v.numel() == 0:  # TMA takes no empty tensor
        if call.output_final_state and call.initial_state is not None:
            return output.zero_(), final_state.copy_(call.initial_state)
        return output.zero_(), final_state.zero_()
    wanted = final_state if call.output_final_state else None
    _launch_scan(_readable(call), _sizes(call, gpu), None, output, wanted, launch)
    return output, final_state


def launch_hopper_prefill(
    call: DeltaRule, pool: Tensor, routing: Routing, output: Tensor, gpu: Gpu, launch: Launch
) -> None:
    """There must be a sequence and a token."""
    # Any copies come first, so that the stepped sequences' kernel follows the scan at once.
    routing = Routing._make(x if x is None else x.contiguous() for x in routing.with_sources())
    call = call._replace(cu_seqlens=routing.cu_seqlens)
    readable, may_step = _readable(call), _may_step(call)
    steps = launch.empty(call.v, (len(routing.indices), STEP_FIELDS.value), torch.int32)
    sizes = _sizes(call, gpu)._replace(
        slots=min(len(pool), 2**31 - 1),
        checkpoints=0 if routing.checkpoints is None else len(routing.checkpoints),
        most_stepped=MOST_STEPPED_TOKENS if may_step else -1,
    )
    _launch_scan(readable, sizes, _Pooled(pool, routing, steps), output, None, launch)
    if may_step:
        plan = make_plan(call, gpu)
        launch_pooled_steps(readable, steps, plan, PoolView.of(pool), output, True, launch)


def _may_step(call: DeltaRule) -> bool:
    """Whether the steps' kernel is worth its launch, which is a tenth of a short prompt's time."""
    if call.v.shape[1] <= MOST_STEPPED_TOKENS:
        return True
    # A lone sequence is taken to fill its tensor. If it does not, the scan is as good for it.
    return call.cu_seqlens is not None and (call.state_shape[0] > 1 or call.batch_invariant)


def _readable(call: DeltaRule) -> DeltaRule:
    """A gate's stride in bytes is a 32-bit number."""
    call = kernel_layout(call)
    q, k, v = (with_head_stride(x) for x in (call.q, call.k, call.v))
    gates = (call.g, call.beta)
    g, beta = (x if x.stride(0) < 2**29 else x.new_empty(x.shape).copy_(x) for x in gates)
    state = None if call.initial_state is None else call.initial_state.float()
    packed = None if call.cu_seqlens is None else call.cu_seqlens.contiguous()
    return call._replace(q=q, k=k, v=v, g=g, beta=beta, initial_state=state, cu_seqlens=packed)


def _sizes(call: DeltaRule, gpu: Gpu) -> Sizes:
    (sequences, heads, _, V), (batch, length, key_heads, _) = call.state_shape, call.k.shape
    heads *= slabs_of(V)
    blocks_per_head = gpu.sm_count // heads
    kind = ChannelVariant if call.has_channel_gates else Variant
    may_segment = (
        not call.batch_invariant
        and blocks_per_head >= kind.sms_for_segments
        and length > (SHORTEST_IN_SEGMENTS - 1) * CHUNK
    )
    shape = (sequences, length, batch * length, key_heads, heads, gpu.sm_count)
    segments = blocks_per_head if may_segment else 0
    return Sizes(*shape, segments, slots=0, checkpoints=0, most_stepped=-1)


def _load_kernel(call: DeltaRule, pooled: _Pooled | None) -> Kernel:
    from gdn_ops.delta_rule.chunked.sm90.forward.kernel_cute import compile_forward

    A_log, dt_bias = (None if x is None else x.dtype for x in (call.A_log, call.dt_bias))
    K, V = call.k.shape[-1], call.v.shape[-1]
    dtypes = (call.q.dtype, call.g.dtype, call.beta.dtype, A_log, dt_bias)
    variant = Variant(*dtypes, call.l2norm_qk, call.sigmoid_beta, K=K, V=V)
    if pooled is not None:
        is_aligned = pooled.pool.data_ptr() % VECTOR_BYTES == 0
        layout = state_layout(PoolView.of(pooled.pool)) if is_aligned else "strided"
        variant = dataclasses.replace(variant, pool=pooled.pool.dtype, pool_layout=layout)
    if call.has_channel_gates:
        return channels.load_kernel(variant, call)
    return cached_kernel(compile_forward, variant, 90)


def _new_scratch(like: Tensor, sizes: Sizes, is_pooled: bool, launch: Launch) -> dict[str, Address]:
    """The parts of one allocation, by their names in `Addresses`."""
    tasks = (sizes.sequences + 2 * (sizes.blocks // sizes.value_heads) + 1) * RECORD_BYTES
    parts = {
        "maps": 2 * sizes.segments * sizes.value_heads * STATE_BYTES,
        "tasks": tasks,
        "later_tasks": tasks,
        "chains": (sizes.segments + 1) * RECORD_BYTES,
        "flags": sizes.blocks * FLAG_BYTES if is_pooled else 0,
        "sorted_checkpoints": 2 * sizes.checkpoints * CHECKPOINT_BYTES,
    }
    *offsets, total = itertools.accumulate(parts.values(), initial=0)
    scratch = launch.empty(like, (total,), torch.uint8)
    return {name: (scratch, offset) for name, offset in zip(parts, offsets, strict=True)}


def _launch_scan(
    call: DeltaRule,
    sizes: Sizes,
    pooled: _Pooled | None,
    output: Tensor,
    final_state: Tensor | None,
    launch: Launch,
) -> None:
    named: dict[str, Any] = call._asdict() | {"output": output, "final_state": final_state}
    named |= _new_scratch(output, sizes, pooled is not None, launch)
    if pooled is not None:
        named |= pooled.routing.named() | {"initial_state": pooled.pool, "steps": pooled.steps}
    addresses = [named.get(name) for name in Addresses._fields]
    more: list[Any] = []
    if call.has_channel_gates:
        scratch, more = channels.new_forward_arguments(call, sizes, launch)
        addresses += scratch
    (q, k, v, g, beta), state = call.per_token, named["initial_state"]
    state_strides = (0, 0, 0, 0) if state is None else state.stride()
    launch.cute(
        _load_kernel(call, pooled),
        addresses,
        sizes,
        Widths._make(0 if x is None else x.itemsize for x in map(named.get, Widths._fields)),
        Strides(
            q.stride()[:2],
            k.stride()[:2],
            v.stride()[:2],
            g.stride(0),
            beta.stride(0),
            state_strides,
        ),
        float(call.query_scale),
        float(call.beta_scale),
        *more,
    )
