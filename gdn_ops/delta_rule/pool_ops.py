"""The delta rule's ops over a pool of states: the update, the prefill and the verification.

An op cannot return its argument, so each has a form `<name>_into`, which fills the caller's output
and returns nothing.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gdn_ops._pools.layout import state_layout
from gdn_ops._pools.routing import Routing
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import has_aligned_rows
from gdn_ops._runtime.ops import Op, define_op
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops.delta_rule.chunked.passes import launch_prefill
from gdn_ops.delta_rule.chunked.reference import prefill_reference
from gdn_ops.delta_rule.chunked.sm90.forward.launch import launch_hopper_prefill
from gdn_ops.delta_rule.ops import choose_chunked_backend
from gdn_ops.delta_rule.pool_arguments import (
    Prefill,
    PrefillInto,
    Update,
    UpdateInto,
    Verify,
    VerifyInto,
    check_into,
)
from gdn_ops.delta_rule.recurrent.launch_cute import launch_update, unsupported_reason
from gdn_ops.delta_rule.recurrent.recurrence_triton import launch_recurrence
from gdn_ops.delta_rule.recurrent.reference import update_reference, verify_reference
from gdn_ops.delta_rule.recurrent.verify_triton import launch_verify

# Takes a call, its backend, a launch and where a kernel is to write. Returns what holds the output.
Run = Callable[[Any, str, Launch, Tensor | None], Tensor]


def choose_update_backend(backend: str, pool: Tensor) -> str:
    return choose_backend(backend, pool.device, unsupported_reason(pool), prefer_cute=True)


def _choose_for_verify(call: Verify) -> str:
    pools = (call.token_pool, call.drafts().source_pool)
    reason = unsupported_reason(pools[0]) or unsupported_reason(pools[1])
    if len({(pool.dtype, state_layout(PoolView.whole(pool))) for pool in pools}) > 1:
        reason = reason or "it needs pool and token_pool of one dtype, and contiguous alike"
    return choose_backend(call.backend, call.q.device, reason, prefer_cute=True)


def _update(call: Update, backend: str, launch: Launch, out: Tensor | None) -> Tensor:
    steps, options, v, pool = call.steps(), call.options(), call.v, call.pool
    if backend == "reference":
        return update_reference(steps, options, pool, call.indices).view(v.shape)
    if call.indices.shape[0] == 0 or v.numel() == 0:
        return v.new_zeros(v.shape)
    steps, indices = steps.for_kernels(), call.indices.contiguous()
    output = launch.empty(v, v.shape) if out is None else out
    if backend == "cute":
        launch_update(steps, options, pool, indices, output, launch)
    else:
        launch_recurrence(steps, options, PoolView.of(pool), indices, output, None, launch)
    return output


def _prefill(call: Prefill, backend: str, launch: Launch, out: Tensor | None) -> Tensor:
    rule, routing, gpu, v = call.as_delta_rule(), Routing.of(call), gpu_of(call.q.device), call.v
    if backend == "reference":
        return prefill_reference(rule, call.pool, routing)
    if call.indices.shape[0] == 0:
        return v.new_zeros(v.shape)
    output = launch.empty(v, v.shape) if out is None else out
    if backend == "cute" and v.numel() > 0:  # TMA takes no empty tensor
        launch_hopper_prefill(rule, call.pool, routing, output, gpu, launch)
    else:
        launch_prefill(rule, PoolView.of(call.pool), routing, output, gpu)
    return output


def _verify(call: Verify, backend: str, launch: Launch, out: Tensor | None) -> Tensor:
    update, v = call.as_update(), call.v
    steps, options, drafts = update.steps(), update.options(), call.drafts()
    if backend == "reference":
        return verify_reference(steps, options, drafts)
    if call.sources.shape[0] == 0 or v.numel() == 0:
        return v.new_zeros(v.shape)
    output = launch.empty(v, v.shape) if out is None else out
    steps, sources = steps.for_kernels(), call.sources.contiguous()
    if backend == "cute":
        launch_update(steps, options, drafts.source_pool, sources, output, launch, drafts)
    else:
        launch_verify(steps, options, drafts._replace(sources=sources), output, launch)
    return output


def _run_into(run: Run, call: Any, backend: str, launch: Launch, out: Tensor) -> None:
    view = PoolView.of(out)
    if out.is_contiguous() and has_aligned_rows(out.flatten()) and view.offset == 0:
        output = run(call, backend, launch, view.base)
    else:
        output = run(call, backend, UNRECORDED, None)  # a replay would leave out the copy
    if output is not view.base:
        UNRECORDED.aten(Tensor.copy_, out, output)


def _define_forms(
    name: str, run: Run, Call: Any, Into: Any, choose: Callable[[Any], str], pool: str = "pool"
) -> tuple[Op[Any], Op[Any]]:
    """The op that returns its output, and the one that is given it."""

    def returning(call: Call, backend: str, launch: Launch) -> Tensor:
        return run(call, backend, launch, None)

    def filling(into: Into, backend: str, launch: Launch) -> None:
        _run_into(run, into.call, backend, launch, into.out)

    define = define_op(
        name,
        check=Call.check,
        choose=choose,
        fake=lambda call: call.v.new_empty(call.v.shape),
        mutates=(pool,),
        rehearses=("cute",),
        trains_with="chunk_gated_delta_rule",
    )
    define_into = define_op(
        f"{name}_into",
        check=check_into,
        choose=lambda into: choose(into.call),
        fake=lambda into: None,
        mutates=("out", pool),
        rehearses=("cute",),
        trains_with="chunk_gated_delta_rule",
    )
    return define(returning), define_into(filling)


update_op, update_into_op = _define_forms(
    "gated_delta_rule_update",
    _update,
    Update,
    UpdateInto,
    lambda call: choose_update_backend(call.backend, call.pool),
)
prefill_op, prefill_into_op = _define_forms(
    "gated_delta_rule_prefill",
    _prefill,
    Prefill,
    PrefillInto,
    lambda call: choose_chunked_backend(
        call.backend, call.q, call.k.shape[-1], call.v.shape[-1], call.a.dim() == 4
    ),
)
verify_op, verify_into_op = _define_forms(
    "gated_delta_rule_verify",
    _verify,
    Verify,
    VerifyInto,
    _choose_for_verify,
    pool="token_pool",
)
