"""`gdn::gated_delta_rule_prefill` and `gdn::causal_conv1d_prefill`."""

from typing import Any

from torch import Tensor
from torch._library.triton import set_wrap_triton_enabled
from torch.library import custom_op, triton_op

from gdn_ops._pools.routing import SCHEMA as ROUTING_SCHEMA
from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import launch_table
from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.checks import check_rank
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.conv.arguments import check_pool_and_filter
from gdn_ops.conv.prefill_triton import launch_pooled_conv
from gdn_ops.delta_rule.chunked.sm90.forward.launch import hopper_obstacle
from gdn_ops.prefill.arguments import Options, Tensors, as_delta_rule, check_prefill
from gdn_ops.prefill.hopper import launch_hopper_prefill, repeat_hopper_prefill
from gdn_ops.prefill.passes import launch_triton
from gdn_ops.prefill.reference import conv_prefill_reference, delta_rule_prefill_reference

_POOL_SCHEMA = "Tensor(a!) base, SymInt offset, SymInt[] shape, SymInt[] strides"
_RULE_SCHEMA = (
    f"({_POOL_SCHEMA}, {ROUTING_SCHEMA}, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, "
    "Tensor A_log, Tensor dt_bias, float? scale, bool l2norm_qk, float beta_scale, "
    "bool batch_invariant=False) -> Tensor"
)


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
    batch_invariant: bool = False,
) -> Tensor:
    routing = Routing(indices, cu_seqlens, sources, fresh, start_positions, checkpoints)
    rule = (q, k, v, a, b, A_log, dt_bias)
    x, options = (
        Tensors(*rule, pool, *routing),
        Options(scale, l2norm_qk, beta_scale, batch_invariant),
    )
    check_prefill(x, options)
    if debug.is_checking(indices):
        routing.check_values(q, pool.shape[0])
    call, view, gpu = as_delta_rule(x, options), PoolView.of(pool), gpu_of(q.device)
    chosen = choose_backend(backend, q.device, hopper_obstacle(call, gpu), prefer_cute=True)
    if chosen == "cute":
        if is_traced(q):
            return _delta_rule_hopper(*view, *routing, *rule, *options)
        return _run_on_hopper(x, options)
    # The other backends never let a sequence's batch change its bits.
    if chosen == "reference":
        return _delta_rule_reference(*view, *routing, *rule, *options)
    return launch_triton(call, view, routing, gpu)


def _run_on_hopper(x: Tensors, options: Options) -> Tensor:
    output = repeat_hopper_prefill(x, options)
    return launch_hopper_prefill(x, options) if output is None else output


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


# The references read the routing, and no tracer can look into CuTe DSL, so these ops are opaque.
@custom_op("gdn::_gated_delta_rule_prefill_reference", mutates_args=("base",), schema=_RULE_SCHEMA)
def _delta_rule_reference(*arguments: Any) -> Tensor:
    x, options = _unpack_rule(arguments)
    return delta_rule_prefill_reference(as_delta_rule(x, options), x.pool, x.routing)


@custom_op("gdn::_gated_delta_rule_prefill_hopper", mutates_args=("base",), schema=_RULE_SCHEMA)
def _delta_rule_hopper(*arguments: Any) -> Tensor:
    with set_wrap_triton_enabled(False):
        return _run_on_hopper(*_unpack_rule(arguments))


@_delta_rule_hopper.register_fake
@_delta_rule_reference.register_fake
def _delta_rule_fake(*arguments: Any) -> Tensor:
    _q, _k, v, *_ = _unpack(arguments)[2]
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


def _unpack_rule(arguments: tuple[Any, ...]) -> tuple[Tensors, Options]:
    pool, routing, (q, k, v, a, b, A_log, dt_bias, *options) = _unpack(arguments)
    return Tensors(q, k, v, a, b, A_log, dt_bias, pool.tensor(), *routing), Options(*options)
