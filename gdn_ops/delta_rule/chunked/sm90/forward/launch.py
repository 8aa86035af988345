"""Decides whether the Hopper kernels can take a call, and launches them.

Checking a call and working out its launch take the host longer than a short prompt takes the GPU.
Both depend on metadata alone, so a model's later layers repeat the launch of its first.
"""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import is_observed, is_traced, on_device_of
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import kernel_layout, with_head_stride
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    CHECKPOINT_BYTES,
    CHUNK,
    DIM,
    FEWEST_SEGMENTS,
    FLAG_BYTES,
    RECORD_BYTES,
    SHORTEST_IN_SEGMENTS,
    STATE_BYTES,
    STEP_BYTES,
    Sizes,
    Strides,
    Variant,
    Widths,
)

if TYPE_CHECKING:
    from gdn_ops._pools.routing import Routing

MOST_REMEMBERED = 256


class Pooled(NamedTuple):
    """What a pooled call has in place of states."""

    pool: Tensor
    layout: str
    routing: "Routing"  # dense, and with sources
    most_stepped: int


class Scratch(NamedTuple):
    """In bytes, for the last of `Addresses`."""

    maps: int
    tasks: int
    later_tasks: int
    chains: int
    flags: int
    sorted_checkpoints: int
    steps: int


class Launch(NamedTuple):
    kernel: Kernel
    numbers: tuple[Any, ...]  # the kernel's arguments between the addresses and the stream
    state_shape: tuple[int, ...]
    offsets: Scratch
    scratch_bytes: int

    def start(
        self, v: Tensor, inputs: list[int], final_state: int, stream: int
    ) -> tuple[Tensor, Tensor]:
        """On the current device. Return the output and the scratch."""
        output = torch.empty_like(v, memory_format=torch.contiguous_format)
        scratch = v.new_empty(self.scratch_bytes, dtype=torch.uint8)
        first = scratch.data_ptr()
        tables = [first + offset for offset in self.offsets]
        self.kernel([*inputs, output.data_ptr(), final_state, *tables], *self.numbers, stream)
        return output, scratch

    def run(self, v: Tensor, inputs: list[int]) -> tuple[Tensor, Tensor]:
        """Return the output and the final state."""
        final_state, device = v.new_empty(self.state_shape, dtype=torch.float32), v.get_device()
        arguments = (v, inputs, final_state.data_ptr(), torch._C._cuda_getCurrentRawStream(device))
        if device == torch._C._cuda_getDevice():
            return self.start(*arguments)[0], final_state
        with on_device_of(v):
            return self.start(*arguments)[0], final_state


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


def input_addresses(call: DeltaRule, pooled: Pooled | None = None) -> list[int]:
    """The first of `Addresses`."""
    states: tuple[Tensor | None, ...] = (call.initial_state, None, None, None, None, None)
    if pooled is not None:
        indices, _, *others = pooled.routing
        states = (pooled.pool, indices, *others)
    tensors = (*call[:5], call.A_log, call.dt_bias, call.cu_seqlens, *states)
    return [0 if x is None else x.data_ptr() for x in tensors]


def _metadata(call: DeltaRule, batch_invariant: bool, gpu: Gpu) -> tuple[object, ...]:
    facts = [(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in call]
    misalignment = (call.q.data_ptr() | call.k.data_ptr() | call.v.data_ptr()) % 16
    return *facts, misalignment, batch_invariant, gpu


def readable_layout(call: DeltaRule) -> DeltaRule:
    """A gate's stride in bytes is a 32-bit number."""
    call = kernel_layout(call)
    q, k, v = (with_head_stride(x) for x in call[:3])
    g, beta = (x if x.stride(0) < 2**29 else x.new_empty(x.shape).copy_(x) for x in call[3:5])
    state = None if call.initial_state is None else call.initial_state.float()
    edges = None if call.cu_seqlens is None else call.cu_seqlens.contiguous()
    return call._replace(q=q, k=k, v=v, g=g, beta=beta, initial_state=state, cu_seqlens=edges)


def _load_kernel(call: DeltaRule, pooled: Pooled | None) -> Kernel:
    from gdn_ops.delta_rule.chunked.sm90.forward.kernel_cute import compile_forward

    A_log, dt_bias = (None if x is None else x.dtype for x in (call.A_log, call.dt_bias))
    dtypes = (call.q.dtype, call.g.dtype, call.beta.dtype, A_log, dt_bias)
    pool = () if pooled is None else (pooled.pool.dtype, pooled.layout)
    variant = Variant(*dtypes, bool(call.l2norm_qk), bool(call.sigmoid_beta), *pool)
    return cached_kernel(compile_forward, variant, 90)


def _sizes(call: DeltaRule, batch_invariant: bool, gpu: Gpu, pooled: Pooled | None) -> Sizes:
    (sequences, heads, _, _), (batch, length, key_heads, _) = call.state_shape, call.k.shape
    blocks_per_head = gpu.sm_count // heads
    may_segment = (
        not batch_invariant
        and blocks_per_head >= FEWEST_SEGMENTS
        and length > (SHORTEST_IN_SEGMENTS - 1) * CHUNK
    )
    shape = (sequences, length, batch * length, key_heads, heads, gpu.sm_count)
    sizes = Sizes(*shape, blocks_per_head if may_segment else 0, 0, 0, -1)
    if pooled is None:
        return sizes
    checkpoints = pooled.routing.checkpoints
    return sizes._replace(
        slots=min(len(pooled.pool), 2**31 - 1),
        checkpoints=0 if checkpoints is None else len(checkpoints),
        most_stepped=pooled.most_stepped,
    )


def _scratch_sizes(sizes: Sizes, is_pooled: bool) -> Scratch:
    tasks = (sizes.sequences + 2 * (sizes.blocks // sizes.value_heads) + 1) * RECORD_BYTES
    return Scratch(
        maps=2 * sizes.segments * sizes.value_heads * STATE_BYTES,
        tasks=tasks,
        later_tasks=tasks,
        chains=(sizes.segments + 1) * RECORD_BYTES,
        flags=sizes.blocks * FLAG_BYTES if is_pooled else 0,
        sorted_checkpoints=2 * sizes.checkpoints * CHECKPOINT_BYTES,
        steps=sizes.sequences * STEP_BYTES if is_pooled else 0,
    )


def plan_launch(
    call: DeltaRule,
    readable: DeltaRule,
    batch_invariant: bool,
    gpu: Gpu,
    pooled: Pooled | None = None,
) -> Launch:
    import tvm_ffi

    sizes = _sizes(call, batch_invariant, gpu, pooled)
    *offsets, scratch_bytes = itertools.accumulate(
        _scratch_sizes(sizes, pooled is not None), initial=0
    )
    q, k, v, g, beta, _, state, edges = readable[:8]
    integers = {"cu_seqlens": edges} if pooled is None else pooled.routing.named()
    widths = Widths._make(
        0 if (x := integers.get(name)) is None else x.element_size() for name in Widths._fields
    )
    state = state if pooled is None else pooled.pool
    state_strides = (0, 0, 0, 0) if state is None else state.stride()
    strides = Strides(
        q.stride()[:2], k.stride()[:2], v.stride()[:2], g.stride(0), beta.stride(0), state_strides
    )
    scales = (float(call.query_scale), float(call.beta_scale))
    return Launch(
        kernel=_load_kernel(call, pooled),
        numbers=(*map(tvm_ffi.convert, (sizes, widths, strides)), *scales),
        state_shape=call.state_shape if call.output_final_state else (0,),
        offsets=Scratch._make(offsets),
        scratch_bytes=scratch_bytes,
    )


def repeat_hopper_forward(
    call: DeltaRule, batch_invariant: bool, gpu: Gpu
) -> tuple[Tensor, Tensor] | None:
    """Run a call that may be unchecked, if one with the same metadata has run before."""
    launch = _launches.get(_metadata(call, batch_invariant, gpu))
    return None if launch is None else launch.run(call.v, input_addresses(call))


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

    readable = readable_layout(call)
    launch, addresses = plan_launch(call, readable, batch_invariant, gpu), input_addresses(readable)
    if addresses == input_addresses(call):  # nothing was copied
        if len(_launches) >= MOST_REMEMBERED:
            _launches.clear()
        _launches[_metadata(call, batch_invariant, gpu)] = launch
    return launch.run(call.v, addresses)
