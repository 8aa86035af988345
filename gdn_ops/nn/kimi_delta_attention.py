"""The layer of Kimi Linear, GLM-5.3-Flash and Ling-3.0, with a decay for each key channel (KDA)."""

from typing import Self

import torch
from torch import Tensor, nn

from gdn_ops._runtime.backend import Backend
from gdn_ops.core.arguments import Heads
from gdn_ops.nn.conversion import convert_channel_mixer
from gdn_ops.nn.pooled_mixer import PooledMixer


class KimiDeltaAttention(PooledMixer):
    """A `GatedDeltaNet` in which each row of a head's state has a decay of its own.

    `in_proj_a` and `dt_bias` have HV * K channels, and with a = `in_proj_a(x) + dt_bias`::

        g = -exp(A_log) * softplus(a)                 # Kimi Linear
        g = lower_bound * sigmoid(exp(A_log) * a)     # with a lower_bound: GLM, Ling, Kimi K3

    It serves with `new_pool`, `prefill` and `decode`, but has no ring and so no drafts.

    Args:
        gate_rank: `in_proj_a` and `in_proj_z` are each two linears with this many features between
            them, or one if None.
        lower_bound: negative; the released models that have one use -5.

    The other arguments are those of `GatedDeltaNet`.
    """

    _public_name = "KimiDeltaAttention"
    _has_channel_gates = True

    def __init__(
        self,
        hidden_size: int,
        num_key_heads: int,
        num_value_heads: int,
        key_head_dim: int = 128,
        value_head_dim: int = 128,
        *,
        gate_rank: int | None = 128,
        lower_bound: float | None = None,
        conv_width: int = 4,
        norm_eps: float = 1e-5,
        gate_activation: str = "sigmoid",
        beta_scale: float = 1.0,
        backend: Backend = "auto",
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            hidden_size,
            Heads(num_key_heads, num_value_heads, key_head_dim, value_head_dim),
            gate_rank=gate_rank,
            lower_bound=lower_bound,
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
        """The layer that equals a KDA `self_attn` of a transformers model, patched or not.

        It shares that module's memory, except that `in_proj_qkv` is a copy of three projections. If
        the two differ on random tokens, it raises ValueError.
        """
        return convert_channel_mixer(cls, layer, backend=backend, batch_invariant=batch_invariant)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, lower_bound={self.lower_bound}"

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        qkv, z, a, b = super()._project(x)
        return qkv, z, torch.unflatten(a, -1, (self.num_value_heads, self.key_head_dim)), b

    def _like_tokens(self) -> Tensor:
        return self.norm.weight  # GLM and Ling keep the conv in fp32
