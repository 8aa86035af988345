"""What lies between a mixer's projections: fused, or as calls of its conv and its norm."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops import chunk_gated_delta_rule, decode_step, gated_delta_core
from gdn_ops.nn.unfused import convolve_with


class Projections(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor


class FusedCore(NamedTuple):
    mixer: Any

    def run(self, x: Projections, **keywords: Any) -> tuple[Tensor, Any, Any]:
        weights, options = self._arguments()
        return gated_delta_core(*x, *weights, self.mixer.num_k_heads, **(options | keywords))

    def step(self, x: Projections, conv_pool: Tensor, pool: Tensor) -> Tensor:
        weights, options = self._arguments()
        slots = torch.arange(pool.shape[0], dtype=torch.int32, device=pool.device)
        tokens = Projections(*[part.squeeze(1) for part in x])
        return decode_step(*tokens, *weights, conv_pool, pool, slots, **options)[:, None]

    def _arguments(self) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], dict[str, Any]]:
        mixer, conv, norm = self.mixer, self.mixer.conv1d, self.mixer._gated_norm
        options = {
            "conv_bias": conv.bias,
            "beta_scale": mixer._beta_scale,
            "norm_eps": norm.variance_epsilon,
            "gate_activation": norm.activation,
            "backend": mixer._backend,
        }
        return (conv.weight.squeeze(1), mixer.A_log, mixer.dt_bias, norm.weight), options


class UnfusedCore(NamedTuple):
    mixer: Any

    def run(
        self,
        x: Projections,
        initial_conv_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, Any, Any]:
        """As the fused one, but it gives no conv state of packed samples."""
        mixer, K, V = self.mixer, self.mixer.head_k_dim, self.mixer.head_v_dim
        convolved = F.silu(convolve_with(mixer.conv1d, x.qkv, initial_conv_state, cu_seqlens))
        q, k, v = convolved.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
        o, state = chunk_gated_delta_rule(
            q.unflatten(-1, (-1, K)),
            k.unflatten(-1, (-1, K)),
            v.unflatten(-1, (-1, V)),
            x.a,
            x.b,
            A_log=mixer.A_log,
            dt_bias=mixer.dt_bias,
            l2norm_qk=True,
            sigmoid_beta=True,
            beta_scale=mixer._beta_scale,
            cu_seqlens=cu_seqlens,
            backend=mixer._backend,
            **keywords,
        )
        # The stock mixer too gives its norm one row for each token and head.
        y = mixer._gated_norm(o.reshape(-1, V), x.z.reshape(-1, V)).reshape(x.z.shape)
        if state is None or cu_seqlens is not None:
            return y, None, state
        lag = mixer.conv_kernel_size - 1
        if initial_conv_state is None:
            return y, F.pad(x.qkv.mT, (lag - x.qkv.shape[1], 0)), state
        return y, torch.cat([initial_conv_state, x.qkv.mT], -1)[..., -lag:], state


Core = FusedCore | UnfusedCore
