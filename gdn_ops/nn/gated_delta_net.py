"""The Gated DeltaNet layer of Qwen3-Next, Qwen3.5 and OLMo hybrid."""

from typing import Self

import torch
from torch import nn

from gdn_ops._runtime.backend import Backend
from gdn_ops.core.arguments import Heads
from gdn_ops.nn.conversion import convert_mixer
from gdn_ops.nn.ring_mixer import RingMixer


class GatedDeltaNet(RingMixer):
    """A token mixer with the parameter names of Qwen3.5's `linear_attn`, whose weights it loads::

        q, k, v = silu(causal_conv(in_proj_qkv(x)))
        g = -exp(A_log) * softplus(in_proj_a(x) + dt_bias)
        beta = beta_scale * sigmoid(in_proj_b(x))
        o = gated_delta_rule(l2norm(q), l2norm(k), v, g, beta)
        y = out_proj(norm(o, gate=in_proj_z(x)))

    `forward` is stateless and differentiable. `prefill` and `decode` continue sequences whose
    states lie in a `StatePool`. With a `RingPool` there are also `verify`, `accept` and `flush`.
    While `conv1d` or `norm` is hooked or wrapped, each method calls it, and so is not fused.

    Args:
        hidden_size: E, the width of the input and the output.
        num_key_heads, num_value_heads: H and HV, a multiple of H.
        key_head_dim, value_head_dim: K and V, multiples of 16 up to 256.
        conv_width: W, from 2 to 4.
        norm_eps, gate_activation: of the gated norm; "silu" or "sigmoid".
        beta_scale: the bound of beta, at most 2. OLMo uses 2, for negative eigenvalues.
        backend: handed to every op, except that "cute" binds only `decode` on a `StatePool`.
        batch_invariant: give a sequence the same bits alone and in any batch, from the input
            projections' outputs to the input of `out_proj`. See `gdn_ops.gated_delta_core`.
    """

    _public_name = "GatedDeltaNet"

    def __init__(
        self,
        hidden_size: int,
        num_key_heads: int,
        num_value_heads: int,
        key_head_dim: int = 128,
        value_head_dim: int = 128,
        *,
        conv_width: int = 4,
        norm_eps: float = 1e-6,
        gate_activation: str = "silu",
        beta_scale: float = 1.0,
        backend: Backend = "auto",
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            hidden_size,
            Heads(num_key_heads, num_value_heads, key_head_dim, value_head_dim),
            conv_width=conv_width,
            norm_eps=norm_eps,
            gate_activation=gate_activation,
            beta_scale=beta_scale,
            backend=backend,
            batch_invariant=batch_invariant,
            device=device,
            dtype=dtype,
        )

    @classmethod
    def from_transformers(
        cls, layer: nn.Module, *, backend: Backend = "auto", batch_invariant: bool = False
    ) -> Self:
        """The layer that equals a transformers model's `linear_attn`, patched or not.

        It shares that module's parameters and projections. Only those input projections of
        Qwen3-Next and OLMo that need rearranging are copies. If the two differ on random tokens,
        it raises ValueError.
        """
        return convert_mixer(cls, layer, backend=backend, batch_invariant=batch_invariant)
