"""The kernels of the Hopper backward for per-channel gates, in order."""

from typing import Any

import torch
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import kernel_layout, token_rows, with_head_stride
from gdn_ops.delta_rule.chunked.plan import make_plan
from gdn_ops.delta_rule.chunked.scan_triton import Scanned
from gdn_ops.delta_rule.chunked.sm90.channels.backward.variant import (
    ScanAddresses,
    ScanSizes,
    ScansVariant,
    Slots,
)
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.launch import launch_gradients
from gdn_ops.delta_rule.chunked.sm90.channels.launch import new_arguments
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    CHUNK,
    DIM,
    RECORD_BYTES,
    Addresses,
    Sizes,
    Strides,
    Widths,
)


def launch_hopper_channel_backward(
    call: DeltaRule, d_output: Tensor, d_final: Tensor | None, gpu: Gpu, launch: Launch
) -> list[Tensor]:
    """As `passes.launch_backward`, for at least one sequence and one token."""
    gradients = call.new_gradients(launch)
    plan, sequences = make_plan(call, gpu), Sequences.of(call.v, call.cu_seqlens)
    call, d_output = kernel_layout(call), with_head_stride(token_rows(d_output))
    d_v, d_initial = gradients[2], None if call.initial_state is None else gradients[5]
    scanned, inverses = launch_scans(
        call, sequences, (d_output, d_final), (d_v, d_initial), gpu, launch
    )
    launch_gradients(
        call, sequences, plan, d_output, d_final, scanned, inverses, gradients, gpu, launch
    )
    return gradients


def _load_kernel(call: DeltaRule) -> Kernel:
    from gdn_ops.delta_rule.chunked.sm90.channels.backward.kernel_cute import compile_scans

    A_log, dt_bias = (None if x is None else x.dtype for x in (call.A_log, call.dt_bias))
    dtypes = (call.q.dtype, call.g.dtype, call.beta.dtype, A_log, dt_bias)
    is_bounded = call.lower_bound is not None
    variant = ScansVariant(*dtypes, call.l2norm_qk, call.sigmoid_beta, is_bounded=is_bounded)
    return cached_kernel(compile_scans, variant, 90)


def _new_tables(like: Tensor, sizes: Sizes, launch: Launch) -> dict[str, Any]:
    """Without segments, the planning kernel writes only the count of the other two tables."""
    tasks = sizes.sequences + 2 * (sizes.blocks // sizes.value_heads) + 1
    tables = launch.empty(like, ((2 + tasks) * RECORD_BYTES,), torch.uint8)
    return {x: (tables, n * RECORD_BYTES) for n, x in enumerate(("later_tasks", "chains", "tasks"))}


def launch_scans(
    call: DeltaRule,
    sequences: Sequences,
    cotangents: tuple[Tensor, Tensor | None],
    gradients: tuple[Tensor, Tensor | None],
    gpu: Gpu,
    launch: Launch,
) -> tuple[Scanned, Tensor]:
    """What the scans leave, and the inverses. `gradients` are those of v and the initial state."""
    (q, k, v, g, beta), (d_output, d_final), (d_v, d_initial) = (
        call.per_token,
        cotangents,
        gradients,
    )
    v, (tokens, heads, _), max_chunks = with_head_stride(v), v.shape, sequences.max_chunks(CHUNK)
    shape = (sequences.number, sequences.length, tokens, k.shape[1], heads, gpu.sm_count)
    sizes = Sizes(*shape, segments=0, slots=0, checkpoints=0, most_stepped=-1)
    firsts = [x if x is None else x.float() for x in (call.initial_state, d_final)]
    slots = [Slots(sequences.state_slots(CHUNK, x), int(sequences.skips_zeros(x))) for x in firsts]
    state_strides = [(0, 0, 0, 0) if x is None else x.stride() for x in firsts]

    states = [launch.empty(v, (heads, x.number, DIM, DIM)) for x in slots]
    scanned = Scanned(launch.empty(v, v.shape), d_v, *states)
    inverses = launch.empty(v, (heads, max_chunks, CHUNK, CHUNK), torch.float32)
    wide_d_initial = d_initial
    if d_initial is not None and d_initial.dtype != torch.float32:
        wide_d_initial = launch.empty(inverses, d_initial.shape)
    records, *channels = new_arguments(call, sizes, launch)
    named = call._asdict() | _new_tables(v, sizes, launch)
    named |= {"v": v, "cu_seqlens": sequences.cu_seqlens, "initial_state": firsts[0], "output": d_v}
    own = (d_output, firsts[1], wide_d_initial, scanned.corrections, *states)
    launch.cute(
        _load_kernel(call),
        (*map(named.get, Addresses._fields), *ScanAddresses(records, inverses, *own)),
        sizes,
        Widths._make(0 if x is None else x.itemsize for x in map(named.get, Widths._fields)),
        Strides(
            *(x.stride()[:2] for x in (q, k, v)), g.stride(0), beta.stride(0), state_strides[0]
        ),
        float(call.query_scale),
        float(call.beta_scale),
        *channels,
        ScanSizes(max_chunks, *slots, d_output.stride()[:2], state_strides[1]),
    )
    launch.release(records)
    if wide_d_initial is not d_initial:
        launch.aten(Tensor.copy_, d_initial, wide_d_initial)
    return scanned, inverses
