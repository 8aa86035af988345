"""The public functions of the delta rule over sequences."""

from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.ops import chunked_op, recurrent_op


def chunk_gated_delta_rule(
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
    batch_invariant: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over whole sequences, for prefill and training. Differentiable.

    Per value head and token, with a K x V state S::

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        o = scale * q @ S

    Args:
        q, k: `[B, T, H, K]`, in bf16, fp16 or fp32. K is a multiple of 16 up to 256.
        v: `[B, T, HV, V]`, of the same dtype; V likewise. Head j uses key head `j // (HV // H)`.
        g: `[B, T, HV]`, the natural logarithm of the decay. Or `[B, T, HV, K]`, with a decay
            for each key channel, which is a row of S (KDA).
        beta: `[B, T, HV]`, from 0 to 2.
        scale: `K ** -0.5` if None.
        initial_state: `[N, HV, K, V]` with any strides; zero if None. It is not changed.
        cu_seqlens: `[N + 1]`, int32 or int64: the boundaries of N sequences packed into B = 1. Rows
            outside them give zeros. Without it N = B.
        A_log, dt_bias: `[HV]`, but dt_bias is `[HV * K]` for per-channel gates. With `A_log`, g
            is raw: the decay's logarithm is `-exp(A_log) * softplus(g + dt_bias)`.
        output_final_state: whether to return the state after each sequence.
        l2norm_qk: first divide each row of q and k by `sqrt(sum(x ** 2) + 1e-6)`.
        sigmoid_beta: beta is a logit.
        beta_scale: multiplies beta, after the sigmoid; 2 gives OLMo's negative eigenvalues.
        backend: "auto", "triton", "reference", or "cute" for the Hopper kernels.
        batch_invariant: give a sequence the same bits alone and in any batch. It slows the
            Hopper kernels on a few long sequences; other backends always do so.
        lower_bound: negative, for raw per-channel gates. The decay's logarithm is then
            `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.

    Returns:
        The output, shaped and typed as v, and the fp32 final state `[N, HV, K, V]` or None.
    """
    inputs = (q, k, v, g, beta, scale, initial_state, cu_seqlens, A_log, dt_bias)
    options = (output_final_state, l2norm_qk, sigmoid_beta, beta_scale, backend)
    output, final_state = chunked_op(DeltaRule(*inputs, *options, batch_invariant, lower_bound))
    return output, final_state if output_final_state else None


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
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule`, computed token by token in fp32: for sequences of a few tokens.

    Per value head and token, with a K x V state S::

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        o = scale * q @ S

    The arguments and the backward pass are those of `chunk_gated_delta_rule`, but for its
    `batch_invariant`, which always holds here. q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`,
    beta is `[B, T, HV]`, and g is that or `[B, T, HV, K]`.

    Returns:
        The output, shaped and typed as v, and the fp32 final state `[N, HV, K, V]` or None.
    """
    inputs = (q, k, v, g, beta, scale, initial_state, cu_seqlens, A_log, dt_bias)
    options = (output_final_state, l2norm_qk, sigmoid_beta, beta_scale, backend)
    call = DeltaRule(*inputs, *options, batch_invariant=True, lower_bound=lower_bound)
    output, final_state = recurrent_op(call)
    return output, final_state if output_final_state else None
