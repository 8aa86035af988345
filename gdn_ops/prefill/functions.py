"""The public functions of the pooled prefill."""

from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import (
    check_choice,
    check_no_grad,
    check_optional_tensors,
    check_tensors,
)
from gdn_ops.conv.arguments import ACTIVATIONS
from gdn_ops.conv.functions import Activation
from gdn_ops.prefill.arguments import Options, Tensors
from gdn_ops.prefill.hopper import repeat_undispatched
from gdn_ops.prefill.ops import conv_prefill_op, delta_rule_prefill_op


def gated_delta_rule_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    indices: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    sources: Tensor | None = None,
    fresh: Tensor | None = None,
    start_positions: Tensor | None = None,
    checkpoints: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = True,
    beta_scale: float = 1.0,
    backend: Backend = "auto",
    batch_invariant: bool = False,
) -> Tensor:
    """The rule of `gated_delta_rule_update` for sequences of any lengths, from and into a pool.

    Sequence n starts from `pool[sources[n]]` and leaves its state in `pool[indices[n]]`. Sequences
    may share a source, but a slot that one of them writes no other may read or write. Outside
    `[0, P)`, a source means a zero state, and any other slot that nothing is stored.

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`, of the dtype of q. HV is a multiple of H.
        a, b: `[B, T, HV]` or `[B * T, HV]`, the raw inputs of the decay and of beta.
        A_log, dt_bias: `[HV]`.
        pool: `[P, HV, K, V]`, with any strides; it is fastest with K or V contiguous.
        indices: `[N]`, int32 or int64 like the other integers.
        cu_seqlens: `[N + 1]`, the edges of N sequences packed into B = 1. Rows outside them give
            zeros. Without it N = B.
        sources: `[N]`; `indices` by default.
        fresh: `[N]`, bool. Where true, the sequence starts from zero whatever its source holds.
        start_positions: `[N]`, how many tokens each sequence had before this call.
        checkpoints: `[M, 3]`, rows of (sequence, position, slot) in any order: store that
            sequence's state after its first `position` tokens in `slot`. A row is skipped unless
            its token is one of this call's. It needs `start_positions`.
        scale: `K ** -0.5` by default.
        l2norm_qk: first divide q and k by `sqrt(sum(x^2) + 1e-6)`.
        beta_scale: multiplies `sigmoid(b)`.
        backend: "auto", "triton", "cute" or "reference", as for `chunk_gated_delta_rule`.
        batch_invariant: give a sequence the same bits alone and in any batch. It slows the
            Hopper kernels on a few long sequences; other backends always do so.

    Returns:
        o, with the shape and dtype of v.
    """
    routes = (indices, cu_seqlens, sources, fresh, start_positions, checkpoints)
    x = Tensors(q, k, v, a, b, A_log, dt_bias, pool, *routes)
    output = repeat_undispatched(x, Options(scale, l2norm_qk, beta_scale, batch_invariant), backend)
    if output is not None:
        return output
    floats = {"q": q, "k": k, "v": v, "a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias}
    check_tensors(**floats, pool=pool)
    Routing(*routes).check_types()
    check_choice("backend", backend, BACKENDS)
    check_no_grad("gated_delta_rule_prefill", "chunk_gated_delta_rule", **floats, pool=pool)
    return delta_rule_prefill_op(*x, scale, l2norm_qk, beta_scale, backend, batch_invariant)


def causal_conv1d_prefill(
    x: Tensor,
    pool: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    sources: Tensor | None = None,
    fresh: Tensor | None = None,
    start_positions: Tensor | None = None,
    checkpoints: Tensor | None = None,
    activation: Activation = "silu",
    backend: Backend = "auto",
) -> Tensor:
    """`causal_conv1d` for sequences of any lengths, from and into a pool.

    Args:
        x: `[B, T, C]`.
        pool: `[P, C, W - 1]` or `[P, C, W]`, of any strides.
        weight: `[C, W]`, W from 2 to 4.
        bias: `[C]`.
        indices, cu_seqlens, sources, fresh, start_positions, checkpoints: as for
            `gated_delta_rule_prefill`.
        activation: "silu" or "none".
        backend: "auto", "triton" or "reference".

    Returns:
        y, shaped and typed like x.
    """
    routing = Routing(indices, cu_seqlens, sources, fresh, start_positions, checkpoints)
    check_tensors(x=x, pool=pool, weight=weight)
    check_optional_tensors(bias=bias)
    routing.check_types()
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("backend", backend, BACKENDS)
    floats = {"x": x, "pool": pool, "weight": weight, "bias": bias}
    check_no_grad("causal_conv1d_prefill", "causal_conv1d", **floats)
    return conv_prefill_op(x, pool, indices, weight, bias, *routing[1:], activation, backend)
