"""The gated delta rule token by token."""

import torch
from torch import Tensor

import gdn_ops.delta_rule.pool_ops  # noqa: F401
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import check_no_grad, check_optional_tensors, check_tensors
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.pool_arguments import Update
from gdn_ops.delta_rule.recurrent.repeat import repeat_guarded, repeat_undispatched


def gated_delta_rule_update(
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
    scale: float | None = None,
    l2norm_qk: bool = True,
    beta_scale: float = 1.0,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    backend: Backend = "auto",
) -> Tensor:
    """Decode: advance the states `pool[indices]` in place and return the output.

    For each token and value head, in fp32, with S the K x V state:

        S = exp(-exp(A_log) * softplus(a + dt_bias)) * S
        S = S + k (beta_scale * sigmoid(b) * (v - S^T k))^T
        o = scale * S^T q

    Args:
        q, k: `[B, T, H, K]`. The N sequences come as `[N, T, ...]`, as `[1, N, ...]` with one
            token each, or as `[1, T, ...]` divided by `cu_seqlens`.
        v: `[B, T, HV, V]`, of the dtype of q. HV is a multiple of H.
        a, b: `[B, T, HV]` or `[B * T, HV]`, the raw inputs of the decay and of beta.
        A_log, dt_bias: `[HV]`.
        pool: `[P, HV, K, V]`, with any strides; it is fastest with K or V contiguous.
        indices: `[N]`, each sequence's slot; no slot may be named twice. An index outside
            `[0, P)` marks padding: its output is zero and the pool is left alone.
        cu_seqlens: `[N + 1]`, the sequences' boundaries. Rows outside them are zero.
        scale: `K ** -0.5` by default.
        l2norm_qk: first divide q and k by `sqrt(sum(x^2) + 1e-6)`.
        softplus_beta, softplus_threshold: as in `torch.nn.functional.softplus`.

    Returns:
        o, with the shape and dtype of v.
    """
    settings = (scale, l2norm_qk, beta_scale, softplus_beta, softplus_threshold)
    required = (q, k, v, a, b, A_log, dt_bias, pool, indices)
    if (o := repeat_guarded(required, cu_seqlens, settings, backend)) is not None:
        return o
    floats = {"q": q, "k": k, "v": v, "a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias}
    check_tensors(**floats, pool=pool, indices=indices)
    check_optional_tensors(cu_seqlens=cu_seqlens)
    check_no_grad("gated_delta_rule_update", "chunk_gated_delta_rule", **floats, pool=pool)
    update = Update(*required, cu_seqlens)
    if (o := repeat_undispatched(update, settings, backend)) is not None:
        return o
    return torch.ops.gdn.gated_delta_rule_update.default(*update, *settings, backend)


def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    output_final_state: bool = False,
    l2norm_qk: bool = False,
    sigmoid_beta: bool = False,
    beta_scale: float = 1.0,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule`, computed token by token in fp32: for sequences of a few tokens.

    Per value head and token, with a K x V state S::

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        o = scale * q @ S

    The arguments and the backward pass are those of `chunk_gated_delta_rule`, but for its
    `batch_invariant`, which always holds here. q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`,
    g and beta are `[B, T, HV]`.

    Returns:
        The output, shaped and typed as v, and the fp32 final state `[N, HV, K, V]` or None.
    """
    inputs = (q, k, v, g, beta, scale, initial_state, cu_seqlens, A_log, dt_bias)
    call = DeltaRule(*inputs, output_final_state, l2norm_qk, sigmoid_beta, beta_scale)
    call.check_types()
    o, final_state = torch.ops.gdn.recurrent_gated_delta_rule.default(*call, backend)
    return o, final_state if output_final_state else None
