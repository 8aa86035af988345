"""The arguments of the delta rule's pooled prefill, and their checks."""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops._runtime.checks import check_finite, check_rank
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.pool_arguments import Update, check_update


class Tensors(NamedTuple):
    """In the order of the op's schema."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    pool: Tensor
    indices: Tensor
    cu_seqlens: Tensor | None
    sources: Tensor | None
    fresh: Tensor | None
    start_positions: Tensor | None
    checkpoints: Tensor | None

    @property
    def routing(self) -> Routing:
        return Routing._make(getattr(self, name) for name in Routing._fields)

    @property
    def update(self) -> Update:
        return Update._make(getattr(self, name) for name in Update._fields)


class Options(NamedTuple):
    scale: float | None
    l2norm_qk: bool
    beta_scale: float
    batch_invariant: bool = False


def check_prefill(x: Tensors, options: Options) -> None:
    check_rank("q", x.q, "B, T, H, K")
    x.routing.check("q", x.q)
    check_update(x.update)
    if options.scale is not None:
        check_finite("scale", options.scale)
    check_finite("beta_scale", options.beta_scale)


def as_delta_rule(x: Tensors, options: Options) -> DeltaRule:
    """The chunked rule's form of the arguments, which the routing then gives states and edges."""
    steps = x.update.steps()
    return DeltaRule(
        x.q,
        x.k,
        x.v,
        steps.g,
        steps.beta,
        scale=options.scale,
        initial_state=None,
        cu_seqlens=None,
        A_log=x.A_log,
        dt_bias=x.dt_bias,
        output_final_state=True,
        l2norm_qk=options.l2norm_qk,
        sigmoid_beta=True,
        beta_scale=options.beta_scale,
    )
