"""The pooled update as an op, and its choice of backend."""

from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.launch import on_device_of
from gdn_ops._runtime.pool import PoolView
from gdn_ops.decode.arguments import Update, check_update, update_options
from gdn_ops.decode.recurrence_triton import launch_recurrence
from gdn_ops.decode.reference import update_reference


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
    check_update(update)
    options = update_options(q.shape[-1], *settings)
    chosen = choose_backend(backend, q.device)
    if chosen == "triton":
        with on_device_of(q):
            o = launch_recurrence(update.steps(), options, PoolView.of(pool), indices)
        return o.view(v.shape)
    view = PoolView.of(pool)
    return _opaque_update(*update[:7], view.base, indices, cu_seqlens, *view[1:], *settings, chosen)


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
    options = update_options(q.shape[-1], *settings)
    return update_reference(update.steps(), options, pool, indices).view(v.shape)


@_opaque_update.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return v.new_empty(v.shape)
