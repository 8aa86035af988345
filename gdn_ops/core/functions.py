"""The public function of the layer's core."""

from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.core.arguments import Core
from gdn_ops.core.ops import core_op


def gated_delta_core(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    num_key_heads: int,
    *,
    conv_bias: Tensor | None = None,
    initial_conv_state: Tensor | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    norm_eps: float = 1e-6,
    gate_activation: str = "silu",
    output_final_state: bool = False,
    backend: Backend = "auto",
    batch_invariant: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Everything between a layer's projections, over whole sequences. Differentiable.

    It changes none of its arguments, which may be slices of one projection's output::

        q, k, v = silu(causal_conv(qkv))
        g = -exp(A_log) * softplus(a + dt_bias)
        o = gated_delta_rule(l2norm(q), l2norm(k), v, g, beta_scale * sigmoid(b))
        y = gated_rms_norm(o, z, norm_weight)

    Args:
        qkv: `[B, T, C]`, with C = 2 * H * K + HV * V: every q, then every k, then every v.
            K and V are multiples of 16 up to 256.
        z: `[B, T, HV * V]`, the norm's gate.
        a, b: `[B, T, HV]`, the raw inputs of the decay and of beta. For a decay per key channel,
            a is `[B, T, HV, K]`.
        conv_weight: `[C, W]`, W from 2 to 4.
        A_log, dt_bias: `[HV]`, but dt_bias is `[HV * K]` for a decay per key channel.
        norm_weight: `[V]`.
        num_key_heads: H, a divisor of HV. K follows from C.
        conv_bias: `[C]`.
        initial_conv_state: `[N, C, W - 1]` or `[N, C, W]`: each sequence's latest rows of qkv,
            oldest first; zero if None.
        initial_state: `[N, HV, K, V]` with any strides; zero if None.
        cu_seqlens: `[N + 1]`, int32 or int64: the boundaries of N sequences packed into B = 1. Rows
            outside them give zeros, if those of z are finite. Without it N = B.
        scale: of q; `K ** -0.5` if None.
        beta_scale: 2 gives OLMo's negative eigenvalues.
        norm_eps, gate_activation: of the gated norm; "silu" or "sigmoid".
        output_final_state: whether to return both states after each sequence.
        backend: "auto", "triton", "reference", or "cute" for the delta rule's Hopper kernels and
            Triton for the rest.
        batch_invariant: give a sequence the same bits alone and in any batch.
        lower_bound: negative, for a decay per key channel. g is then
            `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.

    Returns:
        y, with the shape of z and the dtype of qkv; the final conv state or None; and the final
        fp32 state `[N, HV, K, V]` or None. The conv state is shaped and typed as
        initial_conv_state, or else is `[N, C, W - 1]` in the dtype of qkv.
    """
    inputs = (qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, num_key_heads)
    optional = (conv_bias, initial_conv_state, initial_state, cu_seqlens)
    options = (scale, beta_scale, norm_eps, gate_activation, output_final_state)
    call = Core._make((*inputs, *optional, *options, backend, batch_invariant, lower_bound))
    y, conv_state, state = core_op(call)
    return (y, conv_state, state) if output_final_state else (y, None, None)
