"""Decides whether the Hopper kernels can take a call, and launches them."""

import torch
from torch import Tensor

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.hopper.variant import (
    CHUNK,
    DIM,
    FEWEST_SEGMENTS,
    RECORD_BYTES,
    SHORTEST_SEGMENT,
    STATE_BYTES,
    Addresses,
    Call,
    Sizes,
    Strides,
    Variant,
)
from gdn_ops.chunk.layout import kernel_layout


def hopper_obstacle(call: DeltaRule, gpu: Gpu) -> str | None:
    if gpu.arch != 90:
        return f"it needs a Hopper GPU (sm_90), got sm_{gpu.arch}"
    if call.q.dtype == torch.float32:
        return "it needs q, k and v in bf16 or fp16, got torch.float32"
    if (dims := (int(call.k.shape[-1]), int(call.v.shape[-1]))) != (DIM, DIM):
        return f"it needs K = V = {DIM}, got K = {dims[0]} and V = {dims[1]}"
    return None


def variant_of(call: DeltaRule) -> Variant:
    tensors = (call.q, call.g, call.beta)
    A_log, dt_bias = (None if x is None else x.dtype for x in (call.A_log, call.dt_bias))
    q, g, beta = (x.dtype for x in tensors)
    return Variant(q, g, beta, A_log, dt_bias, call.l2norm_qk, call.sigmoid_beta)


def load_kernel(variant: Variant) -> Kernel:
    from gdn_ops.chunk.hopper.kernel_cute import compile_forward

    return cached_kernel(compile_forward, variant, 90)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _with_distinct_heads(x: Tensor) -> Tensor:
    """TMA takes no zero stride."""
    return x if x.stride(1) else x.new_empty(x.shape).copy_(x)


def _with_near_rows(gate: Tensor) -> Tensor:
    """The kernel takes a gate's stride in bytes as a 32-bit number."""
    return gate if gate.stride(0) < 2**29 else gate.new_empty(gate.shape).copy_(gate)


def _current_stream(tensor: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def launch_hopper_forward(
    call: DeltaRule, batch_invariant: bool, gpu: Gpu
) -> tuple[Tensor, Tensor]:
    output, final_state = call.new_outputs()
    (sequences, heads, _, _), length = call.state_shape, call.v.shape[1]
    if sequences == 0 or output.numel() == 0:  # TMA takes no empty tensor
        if call.output_final_state and call.initial_state is not None:
            return output.zero_(), final_state.copy_(call.initial_state)
        return output.zero_(), final_state.zero_()

    call = kernel_layout(call)
    q, k, v = (_with_distinct_heads(x) for x in call[:3])
    g, beta = _with_near_rows(call.g), _with_near_rows(call.beta)
    state = None if call.initial_state is None else call.initial_state.float()
    edges = None if call.cu_seqlens is None else call.cu_seqlens.contiguous()

    blocks_per_head = gpu.sm_count // heads
    may_segment = (
        not batch_invariant
        and blocks_per_head >= FEWEST_SEGMENTS
        and length > (FEWEST_SEGMENTS * SHORTEST_SEGMENT - 1) * CHUNK
    )
    segments = blocks_per_head if may_segment else 0
    maps_bytes = 2 * segments * heads * STATE_BYTES
    tasks_bytes = (sequences + blocks_per_head + 1) * RECORD_BYTES
    table_bytes = (2 * segments + 1) * RECORD_BYTES  # for the map tasks, and for the chains
    scratch = v.new_empty(maps_bytes + tasks_bytes + 2 * table_bytes, dtype=torch.uint8)
    maps = scratch.data_ptr()
    tasks = maps + maps_bytes
    map_tasks = tasks + tasks_bytes

    inputs = (q, k, v, g, beta, call.A_log, call.dt_bias, edges, state)
    outputs = (output, final_state if call.output_final_state else None)
    tables = (tasks, map_tasks, map_tasks + table_bytes, maps)
    at = Addresses._make((*map(_address, inputs + outputs), *tables))
    edge_bytes = 0 if edges is None else edges.element_size()
    sizes = Sizes(sequences, length, len(v), k.shape[1], heads, edge_bytes, gpu.sm_count, segments)
    strides = Strides(
        q.stride()[:2],
        k.stride()[:2],
        v.stride()[:2],
        g.stride(0),
        beta.stride(0),
        (0, 0, 0, 0) if state is None else state.stride(),
    )
    arguments = Call(at, sizes, strides, float(call.query_scale), float(call.beta_scale))
    load_kernel(variant_of(call))(arguments, _current_stream(v))
    return output, final_state
