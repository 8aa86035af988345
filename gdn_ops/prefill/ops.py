"""`gdn::gated_delta_rule_prefill` and `gdn::causal_conv1d_prefill`."""

from typing import Any

from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.checks import check_finite, check_rank
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import on_device_of
from gdn_ops._runtime.pool import PoolView
from gdn_ops._runtime.sequences import Sequences
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.layout import kernel_layout
from gdn_ops.chunk.plan import make_plan
from gdn_ops.chunk.prepare_triton import launch_prepare
from gdn_ops.conv.arguments import check_pool_and_filter
from gdn_ops.decode.arguments import Update, check_update
from gdn_ops.prefill.conv_triton import launch_pooled_conv
from gdn_ops.prefill.reference import conv_prefill_reference, delta_rule_prefill_reference
from gdn_ops.prefill.routing import SCHEMA as ROUTING_SCHEMA
from gdn_ops.prefill.routing import Routing
from gdn_ops.prefill.scan_triton import launch_pooled_scan
from gdn_ops.prefill.steps_triton import launch_pooled_steps
from gdn_ops.prefill.table_triton import launch_table

_POOL_SCHEMA = "Tensor(a!) base, SymInt offset, SymInt[] shape, SymInt[] strides"


@triton_op("gdn::gated_delta_rule_prefill", mutates_args=("pool",))
def delta_rule_prefill_op(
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
    sources: Tensor | None = None,
    fresh: Tensor | None = None,
    start_positions: Tensor | None = None,
    checkpoints: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = True,
    beta_scale: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    routing = Routing(indices, cu_seqlens, sources, fresh, start_positions, checkpoints)
    update = Update(q, k, v, a, b, A_log, dt_bias, pool, indices, cu_seqlens)
    check_rank("q", q, "B, T, H, K")
    routing.check("q", q)
    check_update(update)
    if scale is not None:
        check_finite("scale", scale)
    check_finite("beta_scale", beta_scale)
    if debug.is_checking(indices):
        routing.check_values(q, pool.shape[0])
    rule = (*update.steps()[:7], scale, l2norm_qk, beta_scale)
    if choose_backend(backend, q.device) == "reference":
        return _delta_rule_reference(*PoolView.of(pool), *routing, *rule)
    if indices.shape[0] == 0:
        return v.new_zeros(v.shape)
    with on_device_of(q):
        return _launch_delta_rule(_as_call(*rule), PoolView.of(pool), routing, gpu_of(q.device))


def _as_call(*rule: Any) -> DeltaRule:
    """The chunked rule's form of the arguments, which the routing then gives states and edges."""
    *tokens, A_log, dt_bias, scale, l2norm_qk, beta_scale = rule
    inputs = (*tokens, scale, None, None, A_log, dt_bias)
    return DeltaRule._make((*inputs, True, l2norm_qk, True, beta_scale))


def _launch_delta_rule(call: DeltaRule, pool: PoolView, routing: Routing, gpu: Gpu) -> Tensor:
    output, plan = call.v.new_empty(call.v.shape), make_plan(call, gpu)
    table = launch_table(routing, call.v, pool.shape[0])
    call = kernel_layout(call)
    segments = Sequences(table.edges, table.targets.shape[0], call.v.shape[0])
    prepared = launch_prepare(call, segments, plan, output, skipped=table.stepped)
    launch_pooled_scan(call, table, plan, prepared, pool, output, gpu)
    launch_pooled_steps(call, table, plan, pool, output)
    return output


@triton_op("gdn::causal_conv1d_prefill", mutates_args=("pool",))
def conv_prefill_op(
    x: Tensor,
    pool: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    sources: Tensor | None = None,
    fresh: Tensor | None = None,
    start_positions: Tensor | None = None,
    checkpoints: Tensor | None = None,
    activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    routing = Routing(indices, cu_seqlens, sources, fresh, start_positions, checkpoints)
    check_rank("x", x, "B, T, C")
    check_pool_and_filter(x, pool, weight, bias, activation)
    routing.check("x", x)
    if debug.is_checking(indices):
        routing.check_values(x, pool.shape[0])
    view, silu = PoolView.of(pool), activation == "silu"
    if choose_backend(backend, x.device) == "reference":
        return _conv_reference(*view, *routing, x, weight, bias, silu)
    if indices.shape[0] == 0 or x.shape[2] == 0:
        return x.new_zeros(x.shape)
    with on_device_of(x):
        table = launch_table(routing, x, pool.shape[0])
        return launch_pooled_conv(x, view, table, weight, bias, silu)


# The references read the routing, so they are traced as opaque ops.
@custom_op(
    "gdn::_gated_delta_rule_prefill_reference",
    mutates_args=("base",),
    schema=f"({_POOL_SCHEMA}, {ROUTING_SCHEMA}, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, "
    "Tensor A_log, Tensor dt_bias, float? scale, bool l2norm_qk, float beta_scale) -> Tensor",
)
def _delta_rule_reference(*arguments: Any) -> Tensor:
    pool, routing, rule = _unpack(arguments)
    return delta_rule_prefill_reference(_as_call(*rule), pool.tensor(), routing)


@_delta_rule_reference.register_fake
def _delta_rule_fake(*arguments: Any) -> Tensor:
    v = _as_call(*_unpack(arguments)[2]).v
    return v.new_empty(v.shape)


@custom_op(
    "gdn::_causal_conv1d_prefill_reference",
    mutates_args=("base",),
    schema=f"({_POOL_SCHEMA}, {ROUTING_SCHEMA}, Tensor x, Tensor weight, Tensor? bias, bool silu) "
    "-> Tensor",
)
def _conv_reference(*arguments: Any) -> Tensor:
    pool, routing, (x, weight, bias, silu) = _unpack(arguments)
    return conv_prefill_reference(x, pool.tensor(), routing, weight, bias, silu)


@_conv_reference.register_fake
def _conv_fake(*arguments: Any) -> Tensor:
    x = _unpack(arguments)[2][0]
    return x.new_empty(x.shape)


def _unpack(arguments: tuple[Any, ...]) -> tuple[PoolView, Routing, tuple[Any, ...]]:
    return PoolView(*arguments[:4]), Routing(*arguments[4:10]), arguments[10:]
