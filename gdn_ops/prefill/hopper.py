"""The pooled prefill on the Hopper forward, with the stepped sequences' kernel beside it.

As for the chunked op, a call with the metadata of an earlier one repeats that one's launches.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import MOST_STEPPED_TOKENS, STEP_FIELDS, launch_table
from gdn_ops._runtime import debug
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import is_observed, on_device_of
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.delta_rule.chunked.layout import kernel_layout
from gdn_ops.delta_rule.chunked.plan import make_plan
from gdn_ops.delta_rule.chunked.sm90.forward.launch import (
    MOST_REMEMBERED,
    Launch,
    Pooled,
    input_addresses,
    plan_launch,
    readable_layout,
)
from gdn_ops.delta_rule.recurrent.pooled_steps_triton import launch_pooled_steps
from gdn_ops.delta_rule.recurrent.repeat import PLAIN_TYPES
from gdn_ops.delta_rule.recurrent.steps import VECTOR_BYTES, Relaunch, state_layout
from gdn_ops.prefill.arguments import Options, Tensors, as_delta_rule

_OPTION_TYPES = {float, int, bool, type(None)}
_RULE_INPUTS = Tensors._fields.index("pool")  # both kernels take them first


class _Remembered(NamedTuple):
    scan: Launch
    steps: Relaunch | None


_launches: dict[tuple[object, ...], _Remembered] = {}


def _metadata(x: Tensors, addresses: list[int], options: Options) -> tuple[object, ...]:
    facts = [t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in x]
    q, k, v, _a, _b, _A_log, _dt_bias, _cu_seqlens, pool, *_ = addresses
    return *facts, (q | k | v) % VECTOR_BYTES, pool % VECTOR_BYTES, options, gpu_of(x.q.device)


def _addresses(x: Tensors) -> list[int]:
    """As `input_addresses` gives them if nothing is copied."""
    sources = x.indices if x.sources is None else x.sources
    rule = (x.q, x.k, x.v, x.a, x.b, x.A_log, x.dt_bias, x.cu_seqlens)
    states = (x.pool, x.indices, sources, x.fresh, x.start_positions, x.checkpoints)
    return [0 if t is None else t.data_ptr() for t in (*rule, *states)]


def repeat_hopper_prefill(x: Tensors, options: Options) -> Tensor | None:
    """Run a call that may be unchecked, if one with the same metadata has run before."""
    addresses = _addresses(x)
    known = _launches.get(_metadata(x, addresses, options))
    if known is None or (device := x.v.get_device()) != torch._C._cuda_getDevice():
        return None
    stream = torch._C._cuda_getCurrentRawStream(device)
    output, scratch = known.scan.start(x.v, addresses, 0, stream)
    if known.steps is not None:
        steps = scratch.data_ptr() + known.scan.offsets.steps
        known.steps(
            [*addresses[:_RULE_INPUTS], steps, x.pool.data_ptr(), output.data_ptr()], stream
        )
    return output


def repeat_undispatched(x: Tensors, options: Options, backend: str) -> Tensor | None:
    """The same in place of a call of the op, if nothing could tell the two apart."""
    if is_observed(x.q) or debug.enabled or backend not in ("auto", "cute"):
        return None
    if not (PLAIN_TYPES.issuperset(map(type, x)) and _OPTION_TYPES.issuperset(map(type, options))):
        return None
    if x.q is None or not x.q.is_cuda:
        return None
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in x):
        return None
    if (output := repeat_hopper_prefill(x, options)) is not None:
        torch.autograd.graph.increment_version(x.pool)
    return output


def _may_step(x: Tensors, options: Options) -> bool:
    """Whether the steps' kernel is worth its launch, which is a tenth of a short prompt's time."""
    if x.v.shape[1] <= MOST_STEPPED_TOKENS:
        return True
    # A lone sequence is taken to fill its tensor. If it does not, the scan is as good for it.
    return x.cu_seqlens is not None and (len(x.indices) > 1 or options.batch_invariant)


def _dense(routing: Routing) -> Routing:
    return Routing._make(t if t is None else t.contiguous() for t in routing.with_sources())


def launch_hopper_prefill(x: Tensors, options: Options) -> Tensor:
    """Not traceable."""
    if len(x.indices) == 0:
        return x.v.new_zeros(x.v.shape)
    call, gpu, pool = as_delta_rule(x, options), gpu_of(x.v.device), PoolView.of(x.pool)
    with on_device_of(x.v):
        if x.v.numel() > 0:
            return _launch(x, options, gpu)
        # TMA takes no empty tensor, and every sequence is stepped.
        output, steps = x.v.new_empty(x.v.shape), launch_table(x.routing, x.v, len(x.pool)).steps
        launch_pooled_steps(kernel_layout(call), steps, make_plan(call, gpu), pool, output, False)
    return output


def _launch(x: Tensors, options: Options, gpu: Gpu) -> Tensor:
    # Any copies come first, so that the stepped sequences' kernel follows the scan at once.
    routing, pool, may_step = _dense(x.routing), PoolView.of(x.pool), _may_step(x, options)
    call = as_delta_rule(x, options)._replace(cu_seqlens=routing.cu_seqlens)
    readable = readable_layout(call)
    layout = state_layout(pool) if x.pool.data_ptr() % VECTOR_BYTES == 0 else "strided"
    pooled = Pooled(x.pool, layout, routing, MOST_STEPPED_TOKENS if may_step else -1)
    scan = plan_launch(call, readable, options.batch_invariant, gpu, pooled)
    addresses = input_addresses(readable, pooled)
    stream = torch._C._cuda_getCurrentRawStream(x.v.get_device())
    output, scratch = scan.start(x.v, addresses, 0, stream)
    relaunch = None
    if may_step:
        steps = scratch[scan.offsets.steps :].view(torch.int32).view(-1, STEP_FIELDS.value)
        relaunch = launch_pooled_steps(readable, steps, make_plan(call, gpu), pool, output, True)
    if x.v.is_cuda and addresses == _addresses(x):
        if len(_launches) >= MOST_REMEMBERED:
            _launches.clear()
        _launches[_metadata(x, addresses, options)] = _Remembered(scan, relaunch)
    return output
