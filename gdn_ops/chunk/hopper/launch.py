"""Decides whether the Hopper kernels can take a call, and launches them.

Checking a call and working out its launch take the host longer than a short prompt takes the GPU.
Both depend on metadata alone, so a model's later layers repeat the launch of its first.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import is_observed, is_traced, on_device_of
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.hopper.variant import (
    CHUNK,
    DIM,
    FEWEST_SEGMENTS,
    RECORD_BYTES,
    SHORTEST_IN_SEGMENTS,
    STATE_BYTES,
    Routes,
    Sizes,
    Strides,
    Variant,
)
from gdn_ops.chunk.layout import kernel_layout, with_head_stride

MOST_REMEMBERED = 256
NO_ROUTES = Routes(None, None, None)


class Launch(NamedTuple):
    kernel: Kernel
    numbers: tuple[Any, ...]  # the kernel's arguments between the addresses and the stream
    output_shape: tuple[int, ...]
    state_shape: tuple[int, ...]
    table_offsets: tuple[int, ...]  # in the scratch, of the last four `Addresses`
    scratch_bytes: int

    def run(self, v: Tensor, inputs: list[int]) -> tuple[Tensor, Tensor]:
        output = v.new_empty(self.output_shape)
        final_state = v.new_empty(self.state_shape, dtype=torch.float32)
        scratch = v.new_empty(self.scratch_bytes, dtype=torch.uint8)
        tables = [scratch.data_ptr() + offset for offset in self.table_offsets]
        addresses = [*inputs, output.data_ptr(), final_state.data_ptr(), *tables]
        device = v.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device)
        if device == torch._C._cuda_getDevice():
            self.kernel(addresses, *self.numbers, stream)
        else:
            with on_device_of(v):
                self.kernel(addresses, *self.numbers, stream)
        return output, final_state


_launches: dict[tuple[object, ...], Launch] = {}


def obstacle_for(dtype: torch.dtype, K: int, V: int, gpu: Gpu) -> str | None:
    if gpu.arch != 90:
        return f"it needs a Hopper GPU (sm_90), got sm_{gpu.arch}"
    if dtype == torch.float32:
        return "it needs q, k and v in bf16 or fp16, got torch.float32"
    if (K, V) != (DIM, DIM):
        return f"it needs K = V = {DIM}, got K = {K} and V = {V}"
    return None


def hopper_obstacle(call: DeltaRule, gpu: Gpu) -> str | None:
    return obstacle_for(call.q.dtype, int(call.k.shape[-1]), int(call.v.shape[-1]), gpu)


def _addresses(call: DeltaRule, routes: Routes = NO_ROUTES) -> list[int]:
    """The first of `Addresses`."""
    tensors = (*call[:5], call.A_log, call.dt_bias, call.cu_seqlens, call.initial_state, *routes)
    return [0 if x is None else x.data_ptr() for x in tensors]


def _metadata(call: DeltaRule, batch_invariant: bool, gpu: Gpu) -> tuple[object, ...]:
    facts = [(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in call]
    misalignment = (call.q.data_ptr() | call.k.data_ptr() | call.v.data_ptr()) % 16
    return *facts, misalignment, batch_invariant, gpu


def _readable(call: DeltaRule) -> DeltaRule:
    """A gate's stride in bytes is a 32-bit number."""
    call = kernel_layout(call)
    q, k, v = (with_head_stride(x) for x in call[:3])
    g, beta = (x if x.stride(0) < 2**29 else x.new_empty(x.shape).copy_(x) for x in call[3:5])
    state = None if call.initial_state is None else call.initial_state.float()
    edges = None if call.cu_seqlens is None else call.cu_seqlens.contiguous()
    return call._replace(q=q, k=k, v=v, g=g, beta=beta, initial_state=state, cu_seqlens=edges)


def _load_kernel(call: DeltaRule, pool: Tensor | None) -> Kernel:
    from gdn_ops.chunk.hopper.kernel_cute import compile_forward

    A_log, dt_bias = (None if x is None else x.dtype for x in (call.A_log, call.dt_bias))
    dtypes = (call.q.dtype, call.g.dtype, call.beta.dtype, A_log, dt_bias)
    options = (call.l2norm_qk, call.sigmoid_beta, None if pool is None else pool.dtype)
    return cached_kernel(compile_forward, Variant(*dtypes, *options), 90)


def _plan_launch(
    call: DeltaRule,
    readable: DeltaRule,
    batch_invariant: bool,
    gpu: Gpu,
    pool: Tensor | None = None,
) -> Launch:
    import tvm_ffi

    (sequences, heads, _, _), length = call.state_shape, call.v.shape[1]
    blocks_per_head = gpu.sm_count // heads
    may_segment = (
        not batch_invariant
        and blocks_per_head >= FEWEST_SEGMENTS
        and length > (SHORTEST_IN_SEGMENTS - 1) * CHUNK
    )
    segments = blocks_per_head if may_segment else 0
    tasks = 2 * segments * heads * STATE_BYTES  # after the maps
    segment_tasks = tasks + (sequences + 2 * blocks_per_head + 1) * RECORD_BYTES
    chains = segment_tasks + (segments + 1) * RECORD_BYTES

    q, k, v, g, beta, _, state, edges = readable[:8]
    edge_bytes = 0 if edges is None else edges.element_size()
    sizes = Sizes(sequences, length, len(v), k.shape[1], heads, edge_bytes, gpu.sm_count, segments)
    state = state if pool is None else pool
    state_strides = (0, 0, 0, 0) if state is None else state.stride()
    strides = Strides(
        q.stride()[:2], k.stride()[:2], v.stride()[:2], g.stride(0), beta.stride(0), state_strides
    )
    scales = (float(call.query_scale), float(call.beta_scale))
    return Launch(
        kernel=_load_kernel(call, pool),
        numbers=(tvm_ffi.convert(sizes), tvm_ffi.convert(strides), *scales),
        output_shape=tuple(call.v.shape),
        state_shape=call.state_shape if call.output_final_state else (0,),
        table_offsets=(tasks, segment_tasks, chains, 0),
        scratch_bytes=chains + (segments + 1) * RECORD_BYTES,
    )


def repeat_hopper_forward(
    call: DeltaRule, batch_invariant: bool, gpu: Gpu
) -> tuple[Tensor, Tensor] | None:
    """Run a call that may be unchecked, if one with the same metadata has run before."""
    launch = _launches.get(_metadata(call, batch_invariant, gpu))
    return None if launch is None else launch.run(call.v, _addresses(call))


def repeat_undispatched(
    call: DeltaRule, backend: str, batch_invariant: bool
) -> tuple[Tensor, Tensor] | None:
    """The same in place of a call of the op, if nothing could tell the two apart."""
    if is_observed(call.q) or backend not in ("auto", "cute") or not call.q.is_cuda:
        return None
    if {type(flag) for flag in (*call[-4:-1], batch_invariant)} != {bool}:
        return None  # the op decides what else it takes
    records = torch.is_grad_enabled()
    for x in call:
        if isinstance(x, Tensor) and (is_traced(x) or (records and x.requires_grad)):
            return None
    return repeat_hopper_forward(call, batch_invariant, gpu_of(call.q.device))


def launch_hopper_forward(
    call: DeltaRule, batch_invariant: bool, gpu: Gpu
) -> tuple[Tensor, Tensor]:
    if call.state_shape[0] == 0 or call.v.numel() == 0:  # TMA takes no empty tensor
        output, final_state = call.new_outputs()
        if call.output_final_state and call.initial_state is not None:
            return output.zero_(), final_state.copy_(call.initial_state)
        return output.zero_(), final_state.zero_()

    readable = _readable(call)
    launch, addresses = _plan_launch(call, readable, batch_invariant, gpu), _addresses(readable)
    if addresses == _addresses(call):  # nothing was copied
        if len(_launches) >= MOST_REMEMBERED:
            _launches.clear()
        _launches[_metadata(call, batch_invariant, gpu)] = launch
    return launch.run(call.v, addresses)


def launch_hopper_routes(call: DeltaRule, pool: Tensor, routes: Routes, gpu: Gpu) -> Tensor:
    """Return the output, without the rows of skipped sequences. `call` is packed and stateless."""
    readable = _readable(call)
    addresses = _addresses(readable._replace(initial_state=pool), routes)
    return _plan_launch(call, readable, True, gpu, pool).run(call.v, addresses)[0]
