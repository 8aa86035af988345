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
from gdn_ops.delta_rule.chunked.sm90.channels.backward.first_state_triton import launch_first_state
from gdn_ops.delta_rule.chunked.sm90.channels.backward.variant import (
    INVERSE_SHAPE,
    ScanAddresses,
    ScanSizes,
    ScansVariant,
    Slots,
)
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.launch import launch_gradients, new_tables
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
    # These come first, so that the room of the scans' records is left for the larger scratch.
    tables, cotangents = new_tables(call, sequences, launch), (d_output, d_final)
    scanned, inverses = launch_scans(call, sequences, cotangents, (d_v, d_initial), gpu, launch)
    launch_gradients(
        call, sequences, plan, cotangents, scanned, inverses, tables, gradients, gpu, launch
    )
    if d_initial is not None:
        launch_first_state(call, sequences, cotangents, scanned, d_initial, launch)
    return gradients


def _load_kernel(call: DeltaRule) -> Kernel:
    from gdn_ops.delta_rule.chunked.sm90.channels.backward.kernel_cute import compile_scans

    A_log, dt_bias = (None if x is None else x.dtype for x in (call.A_log, call.dt_bias))
    dtypes = (call.q.dtype, call.g.dtype, call.beta.dtype, A_log, dt_bias)
    is_bounded = call.lower_bound is not None
    variant = ScansVariant(*dtypes, call.l2norm_qk, call.sigmoid_beta, is_bounded=is_bounded)
    return cached_kernel(compile_scans, variant, 90)


def _new_tasks(like: Tensor, sizes: Sizes, launch: Launch) -> dict[str, Any]:
    """Without segments, the planning kernel writes only the count of the other two tables."""
    tasks = sizes.sequences + 2 * (sizes.blocks // sizes.value_heads) + 1
    tables = launch.empty(like, ((2 + tasks) * RECORD_BYTES,), torch.uint8)
    return {x: (tables, n * RECORD_BYTES) for n, x in enumerate(("later_tasks", "chains", "tasks"))}


def _slots(sequences: Sequences, first_states: Tensor | None) -> Slots:
    number = sequences.state_slots(CHUNK, first_states)
    return Slots(number, int(sequences.skips_zeros(first_states)))


def _strides(states: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if states is None else states.stride()


def launch_scans(
    call: DeltaRule,
    sequences: Sequences,
    cotangents: tuple[Tensor, Tensor | None],
    gradients: tuple[Tensor, Tensor | None],
    gpu: Gpu,
    launch: Launch,
) -> tuple[Scanned, Tensor]:
    """What the scans leave, and the inverses. `gradients` are those of v and the initial state."""
    (d_output, d_final), (d_v, d_initial) = cotangents, gradients
    (q, k, v), g, beta = map(with_head_stride, (call.q, call.k, call.v)), call.g, call.beta
    (tokens, heads, _), max_chunks = v.shape, sequences.max_chunks(CHUNK)
    shape = (sequences.number, sequences.length, tokens, k.shape[1], heads, gpu.sm_count)
    sizes = Sizes(*shape, segments=0, slots=0, checkpoints=0, most_stepped=-1)
    state, d_final = (x if x is None else x.float() for x in (call.initial_state, d_final))
    slots, d_slots = (_slots(sequences, x) for x in (state, d_final))

    states = [launch.empty(v, (heads, x.number, DIM, DIM)) for x in (slots, d_slots)]
    scanned = Scanned(launch.empty(v, v.shape), d_v, *states)
    inverses = launch.empty(v, (heads, max_chunks, *INVERSE_SHAPE), torch.float32)
    wide = None
    if d_initial is not None and d_initial.dtype != torch.float32:
        wide = launch.empty(inverses, d_initial.shape)
    records, *channels = new_arguments(call, sizes, launch)
    named = call._asdict() | {"q": q, "k": k, "v": v, "cu_seqlens": sequences.cu_seqlens}
    named |= _new_tasks(v, sizes, launch) | {"initial_state": state, "output": d_v}
    own = (d_output, d_final, d_initial if wide is None else wide, scanned.corrections, *states)
    rows = [x.stride()[:2] for x in (q, k, v)]
    launch.cute(
        _load_kernel(call),
        (*map(named.get, Addresses._fields), *ScanAddresses(records, inverses, *own)),
        sizes,
        Widths._make(0 if x is None else x.itemsize for x in map(named.get, Widths._fields)),
        Strides._make((*rows, g.stride(0), beta.stride(0), _strides(state))),
        float(call.query_scale),
        float(call.beta_scale),
        *channels,
        ScanSizes(max_chunks, slots, d_slots, d_output.stride()[:2], _strides(d_final)),
    )
    launch.release(records)
    if d_initial is not None and wide is not None:
        launch.aten(Tensor.copy_, d_initial, wide)
    return scanned, inverses
