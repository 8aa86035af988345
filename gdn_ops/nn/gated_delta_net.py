"""The Gated DeltaNet layer of Qwen3-Next, Qwen3.5 and OLMo hybrid."""

import math

import torch
from torch import Tensor, nn

from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import check_choice, check_finite
from gdn_ops.core import gated_delta_core
from gdn_ops.core.arguments import Heads
from gdn_ops.nn import serving
from gdn_ops.nn.arguments import check_sequences, check_sizes
from gdn_ops.nn.norm import GatedRMSNorm
from gdn_ops.nn.state_pool import StatePool, allocate_pool


class GatedDeltaNet(nn.Module):
    """A token mixer with the parameter names of Qwen3.5's `linear_attn`, whose weights it loads::

        q, k, v = silu(causal_conv(in_proj_qkv(x)))
        g = -exp(A_log) * softplus(in_proj_a(x) + dt_bias)
        beta = beta_scale * sigmoid(in_proj_b(x))
        o = gated_delta_rule(l2norm(q), l2norm(k), v, g, beta)
        y = out_proj(norm(o, gate=in_proj_z(x)))

    `forward` is stateless and differentiable. `prefill` and `decode` continue sequences whose
    states lie in a `StatePool`. With a `RingPool` there are also `verify`, `accept` and `flush`.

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

    batch_invariant = False  # for a pickled layer that has none of its own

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
        super().__init__()
        check_sizes(
            hidden_size=hidden_size,
            num_key_heads=num_key_heads,
            num_value_heads=num_value_heads,
            key_head_dim=key_head_dim,
            value_head_dim=value_head_dim,
            conv_width=conv_width,
        )
        check_choice("gate_activation", gate_activation, ("silu", "sigmoid"))
        check_finite("norm_eps", norm_eps, at_least=0)
        if not 0 < beta_scale <= 2:
            raise ValueError(f"beta_scale must be above 0 and at most 2, got {beta_scale}")
        if not isinstance(batch_invariant, bool):
            raise TypeError(f"batch_invariant must be a bool, got {type(batch_invariant).__name__}")
        self.hidden_size, self.conv_width, self.beta_scale = hidden_size, conv_width, beta_scale
        self.num_key_heads, self.num_value_heads = num_key_heads, num_value_heads
        self.key_head_dim, self.value_head_dim = key_head_dim, value_head_dim
        value_width = num_value_heads * value_head_dim
        self.conv_channels = channels = 2 * num_key_heads * key_head_dim + value_width

        def linear(inputs: int, outputs: int) -> nn.Module:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        self.in_proj_qkv = linear(hidden_size, channels)
        self.in_proj_z = linear(hidden_size, value_width)
        self.in_proj_b = linear(hidden_size, num_value_heads)
        self.in_proj_a = linear(hidden_size, num_value_heads)
        # Never called: it gives the weight the name and shape that checkpoints have.
        self.conv1d = nn.Conv1d(
            channels, channels, conv_width, groups=channels, bias=False, device=device, dtype=dtype
        )
        self.A_log = nn.Parameter(torch.empty(num_value_heads, device=device, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(num_value_heads, device=device, dtype=dtype))
        self.norm = GatedRMSNorm(
            value_head_dim, eps=norm_eps, activation=gate_activation, device=device, dtype=dtype
        )
        self.out_proj = linear(value_width, hidden_size)
        self.backend, self.batch_invariant = backend, batch_invariant
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw `A_log` and `dt_bias` as Mamba-2 does: memories of about 1 to 1000 tokens.

        Submodules reset their own parameters.
        """
        draw = torch.empty_like(self.A_log, dtype=torch.float32)
        self.A_log.copy_(draw.uniform_(1, 16).log())
        step = draw.uniform_(math.log(1e-3), math.log(1e-1)).exp()
        self.dt_bias.copy_(step.expm1().log())  # the inverse of softplus

    @property
    def backend(self) -> Backend:
        return self._backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        check_choice("backend", backend, BACKENDS)
        self._backend = backend
        self._portable_backend: Backend = "triton" if backend == "cute" else backend
        self.norm.backend = self._portable_backend

    def extra_repr(self) -> str:
        return (
            f"key_heads={self.num_key_heads}x{self.key_head_dim}, "
            f"value_heads={self.num_value_heads}x{self.value_head_dim}, "
            f"beta_scale={self.beta_scale}, backend={self.backend!r}, "
            f"batch_invariant={self.batch_invariant}"
        )

    def new_pool(
        self,
        size: int,
        *,
        state_dtype: torch.dtype = torch.float32,
        k_contiguous: bool = False,
        ring_size: int | None = None,
    ) -> StatePool:
        """Zero states for `size` sequences, on the layer's device.

        Args:
            state_dtype: of the recurrent state. bf16 halves the traffic of `decode`, but rounds
                away a step's decay when that is weaker than about 0.2%.
            k_contiguous: lay the recurrent state out with K contiguous, instead of V.
            ring_size: from 1 to 16. With one, the pool is a `RingPool` with room for that many
                deferred or draft tokens a slot.
        """
        return allocate_pool(
            size,
            (self.conv_channels, self.conv_width - 1),
            self._state_shape(),
            self.conv1d.weight,
            state_dtype,
            k_contiguous,
            ring_size,
        )

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        """Map whole sequences `[B, T, E]` to `[B, T, E]`, each from a zero state.

        With `cu_seqlens` (`[N + 1]`), B is 1 and holds N packed sequences.
        """
        check_sequences(self, x, cu_seqlens)
        y, _, _ = gated_delta_core(
            *self._project(x),
            self.conv1d.weight.squeeze(1),
            self.A_log,
            self.dt_bias,
            self.norm.weight,
            self.num_key_heads,
            cu_seqlens=cu_seqlens,
            beta_scale=self.beta_scale,
            norm_eps=self.norm.variance_epsilon,
            gate_activation=self.norm.activation,
            backend=self._rule_backend(x),
            batch_invariant=self.batch_invariant,
        )
        return self.out_proj(y)

    prefill = serving.prefill
    decode = serving.decode
    verify = serving.verify
    accept = serving.accept
    flush = serving.flush

    def _rule_backend(self, x: Tensor) -> Backend:
        """A "cute" layer may have sizes that the Hopper kernels do not take."""
        return "auto" if self.backend == "cute" and x.is_cuda else self._portable_backend

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return Heads(self.num_key_heads, *self._state_shape()).split(qkv)

    def _gate_and_project(self, o: Tensor, z: Tensor) -> Tensor:
        gate = z.unflatten(-1, (self.num_value_heads, self.value_head_dim))
        return self.out_proj(self.norm(o, gate).flatten(-2))

    def _state_shape(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.key_head_dim, self.value_head_dim
