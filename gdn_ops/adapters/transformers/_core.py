"""What lies between a mixer's projections: fused, or as calls of its conv and its norm."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops import (
    causal_conv1d_update,
    chunk_gated_delta_rule,
    decode_step,
    gated_delta_core,
    gated_delta_rule_update,
    gated_rms_norm,
)
from gdn_ops.nn.unfused import convolve_with


class Projections(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor


class Sizes(NamedTuple):
    H: int
    HV: int
    K: int
    V: int

    @property
    def channels(self) -> int:
        """Of the conv."""
        return 2 * self.H * self.K + self.HV * self.V

    def split(self, qkv: Tensor) -> list[Tensor]:
        """q, k and v, each `[..., heads, dim]`."""
        H, HV, K, V = self
        parts = qkv.split([H * K, H * K, HV * V], -1)
        return [part.unflatten(-1, (-1, dim)) for part, dim in zip(parts, (K, K, V), strict=True)]


class FusedCore(NamedTuple):
    mixer: Any

    def run(self, x: Projections, **keywords: Any) -> tuple[Tensor, Any, Any]:
        (weights, options), mixer = self._arguments(), self.mixer
        options["lower_bound"] = mixer._lower_bound
        return gated_delta_core(*x, *weights, mixer._sizes().H, **(options | keywords))

    def step(self, x: Projections, conv_pool: Tensor, pool: Tensor) -> Tensor:
        slots = torch.arange(pool.shape[0], dtype=torch.int32, device=pool.device)
        if x.a.dim() == 4:
            return self._step_in_stages(x, conv_pool, pool, slots)
        weights, options = self._arguments()
        tokens = Projections(*[part.squeeze(1) for part in x])
        return decode_step(*tokens, *weights, conv_pool, pool, slots, **options)[:, None]

    def _step_in_stages(
        self, x: Projections, conv_pool: Tensor, pool: Tensor, slots: Tensor
    ) -> Tensor:
        """`decode_step` takes only one decay for each head."""
        mixer, conv, norm = self.mixer, self.mixer.conv1d, self.mixer._gated_norm
        backend: Any = "triton" if mixer._backend == "cute" else mixer._backend
        weight, (A_log, dt_bias) = conv.weight.squeeze(1), mixer._gate_parameters()
        qkv = causal_conv1d_update(x.qkv, conv_pool, slots, weight, conv.bias, backend=backend)
        (q, k, v), bound = mixer._sizes().split(qkv), mixer._lower_bound
        rule = (q, k, v, x.a, x.b, A_log, dt_bias, pool, slots)
        o = gated_delta_rule_update(
            *rule, beta_scale=mixer._beta_scale, backend=mixer._backend, lower_bound=bound
        )
        options = {"eps": norm.variance_epsilon, "activation": norm.activation, "backend": backend}
        return gated_rms_norm(o, x.z.reshape(o.shape), norm.weight, **options).flatten(-2)

    def _arguments(self) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], dict[str, Any]]:
        mixer, conv, norm = self.mixer, self.mixer.conv1d, self.mixer._gated_norm
        options = {
            "conv_bias": conv.bias,
            "beta_scale": mixer._beta_scale,
            "norm_eps": norm.variance_epsilon,
            "gate_activation": norm.activation,
            "backend": mixer._backend,
        }
        return (conv.weight.squeeze(1), *mixer._gate_parameters(), norm.weight), options


class UnfusedCore(NamedTuple):
    mixer: Any
    gate: dict[str, Any]  # A_log and dt_bias, unless `a` is the decay's logarithm already

    def run(
        self,
        x: Projections,
        initial_conv_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, Any, Any]:
        """As the fused one, but it gives no conv state of packed samples."""
        mixer, sizes = self.mixer, self.mixer._sizes()
        convolved = F.silu(convolve_with(mixer.conv1d, x.qkv, initial_conv_state, cu_seqlens))
        q, k, v = sizes.split(convolved)
        o, state = chunk_gated_delta_rule(
            q,
            k,
            v,
            x.a,
            x.b,
            l2norm_qk=True,
            sigmoid_beta=True,
            beta_scale=mixer._beta_scale,
            cu_seqlens=cu_seqlens,
            backend=mixer._backend,
            **self.gate,
            **keywords,
        )
        y = mixer._call_norm(o, x.z)
        if state is None or cu_seqlens is not None:
            return y, None, state
        lag = mixer.conv_kernel_size - 1
        if initial_conv_state is None:
            return y, F.pad(x.qkv.mT, (lag - x.qkv.shape[1], 0)), state
        return y, torch.cat([initial_conv_state, x.qkv.mT], -1)[..., -lag:], state


Core = FusedCore | UnfusedCore
