"""The ops of the token-by-token delta rule, and their choice of backend."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._library.triton import set_wrap_triton_enabled
from torch.library import custom_op, triton_op

from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.delta_rule.arguments import SCHEMA, DeltaRule
from gdn_ops.delta_rule.autograd import register_delta_rule_autograd
from gdn_ops.delta_rule.pool_arguments import Settings, Update, check_update, update_options
from gdn_ops.delta_rule.recurrent import repeat
from gdn_ops.delta_rule.recurrent.launch_cute import prepare_update_cute
from gdn_ops.delta_rule.recurrent.recurrence_triton import launch_recurrence
from gdn_ops.delta_rule.recurrent.reference import recurrent_reference, update_reference
from gdn_ops.delta_rule.recurrent.steps import VECTOR_BYTES, Options, Steps, state_layout


def cute_obstacle(pool: Tensor) -> str | None:
    """Why the CuTe DSL kernel cannot update this pool, judged from its metadata alone."""
    if pool.device.type not in ("cuda", "meta"):
        return f"it needs CUDA tensors, got tensors on {pool.device}"
    if state_layout(PoolView(pool, 0, tuple(pool.shape), pool.stride())) == "strided":
        return (
            "it needs a pool whose K x V matrices are dense, in either order, and a multiple of "
            f"{VECTOR_BYTES} bytes apart"
        )
    return None


def choose_update_backend(backend: str, pool: Tensor) -> str:
    obstacle = cute_obstacle(pool)
    if obstacle is None and not is_traced(pool) and pool.data_ptr() % VECTOR_BYTES:
        obstacle = f"it needs a pool that starts on a {VECTOR_BYTES}-byte boundary"
    return choose_backend(backend, pool.device, obstacle, prefer_cute=True)


def _run_update(update: Update, settings: Settings, backend: str) -> Tensor:
    traced, shape = is_traced(update.pool), update.v.shape
    if not traced and (o := repeat.repeat(update, settings, backend)) is not None:
        return o
    check_update(update)
    if debug.is_checking(update.indices):
        debug.check_slots(update.indices, update.pool.shape[0], update.cu_seqlens, shape[1])
    options = update_options(update, settings)
    chosen = choose_update_backend(backend, update.pool)
    pool = PoolView.of(update.pool)
    if traced and chosen != "triton":
        return _opaque_update(*update._replace(pool=pool.base), *pool[1:], *settings, backend)
    if chosen == "reference":
        return update_reference(update.steps(), options, update.pool, update.indices).view(shape)
    if update.indices.shape[0] == 0 or update.v.numel() == 0:
        return update.v.new_zeros(shape)

    readable = update.for_kernels()
    if chosen == "cute":
        relaunch = prepare_update_cute(readable, options, gpu_of(update.pool.device))
        o = repeat.run(relaunch, readable)
    else:
        with on_device_of(update.pool):
            o, relaunch = launch_recurrence(readable.steps(), options, pool, readable.indices)
    if update.pool.is_cuda and not traced and all(map(operator.is_, update, readable)):
        repeat.remember(update, settings, backend, relaunch)
    return o.view(shape)


@triton_op("gdn::gated_delta_rule_update", mutates_args=("pool",))
def update_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    indices: Tensor,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = True,
    beta_scale: float = 1.0,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    backend: str = "auto",
) -> Tensor:
    update = Update(q, k, v, a, b, A_log, dt_bias, pool, indices, cu_seqlens)
    settings = (scale, l2norm_qk, beta_scale, softplus_beta, softplus_threshold)
    return _run_update(update, settings, backend)


@custom_op("gdn::_gated_delta_rule_update_opaque", mutates_args=("buffer",))
def _opaque_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    buffer: Tensor,
    indices: Tensor,
    cu_seqlens: Tensor | None,
    pool_offset: int,
    pool_shape: list[int],
    pool_strides: list[int],
    scale: float | None,
    l2norm_qk: bool,
    beta_scale: float,
    softplus_beta: float,
    softplus_threshold: float,
    backend: str,
) -> Tensor:
    """The backends that no tracer can look into. The pool is a view of `buffer`."""
    pool = PoolView(buffer, pool_offset, tuple(pool_shape), tuple(pool_strides)).tensor()
    update = Update(q, k, v, a, b, A_log, dt_bias, pool, indices, cu_seqlens)
    settings = (scale, l2norm_qk, beta_scale, softplus_beta, softplus_threshold)
    # As in the body of a triton_op, since `auto` turns to Triton if the pool proves misaligned.
    with set_wrap_triton_enabled(False):
        return _run_update(update, settings, backend)


_opaque_update.register_fake(lambda q, k, v, *rest: v.new_empty(v.shape))


@triton_op("gdn::recurrent_gated_delta_rule", mutates_args=())
def recurrent_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    output_final_state: bool = False,
    l2norm_qk: bool = False,
    sigmoid_beta: bool = False,
    beta_scale: float = 1.0,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    inputs = (q, k, v, g, beta, scale, initial_state, cu_seqlens, A_log, dt_bias)
    call = DeltaRule(*inputs, output_final_state, l2norm_qk, sigmoid_beta, beta_scale)
    call.check()
    if choose_backend(backend, q.device) == "reference":
        return _recurrent_reference_op(*call)
    steps, options = _as_steps(call)
    final_state = v.new_empty(call.state_shape if output_final_state else 0, dtype=torch.float32)
    if steps.sequences == 0:
        return v.new_zeros(v.shape), final_state
    states = None
    if initial_state is not None:  # only read, so a view needs no detour through its base
        states = PoolView(initial_state, 0, tuple(initial_state.shape), initial_state.stride())
    wanted = final_state if output_final_state else None
    with on_device_of(q):
        o, _ = launch_recurrence(steps.for_kernels(), options, states, final_states=wanted)
    return o, final_state


def _as_steps(call: DeltaRule) -> tuple[Steps, Options]:
    return (
        Steps(call.q, call.k, call.v, call.g, call.beta, call.A_log, call.dt_bias, call.cu_seqlens),
        Options(call.query_scale, call.l2norm_qk, call.sigmoid_beta, call.beta_scale),
    )


# Opaque, because the reference loops over tokens and reads cu_seqlens.
@custom_op(
    "gdn::_recurrent_gated_delta_rule_reference",
    mutates_args=(),
    schema=f"({SCHEMA}) -> (Tensor, Tensor)",
)
def _recurrent_reference_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = DeltaRule(*arguments)
    o, final_state = recurrent_reference(*_as_steps(call), call.initial_state)
    return o, final_state if call.output_final_state else final_state.new_empty(0)


_recurrent_reference_op.register_fake(lambda *arguments: DeltaRule(*arguments).new_outputs())
register_delta_rule_autograd(recurrent_op)
