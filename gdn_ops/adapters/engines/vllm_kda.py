"""Subclasses of vLLM's KDA layers, which have a decay for each key channel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from gdn_ops.adapters.engines.core import Core
from gdn_ops.adapters.engines.step import Step, null_as_padding
from gdn_ops.adapters.engines.support import log_declined, log_served, unsupported_reason
from gdn_ops.adapters.engines.vllm_layers import replace, serve, unsupported_setting
from gdn_ops.adapters.engines.vllm_step import Part, read_drafts, read_parts, read_prefills


class KimiLayer:
    """It goes in front of vLLM's class, and overrides only what lies between the projections."""

    def __init__(self: Any, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)  # type: ignore[call-arg]
        device = torch.device(current_platform.device_type)
        reason = unsupported_setting(self, vllm_config) or unsupported_reason(
            device, [self.head_dim], self.conv_size, self.get_state_dtype()
        )
        self.uses_gdn_ops, self._is_warm = reason is None, False
        if reason is None:
            log_served("vllm")
        else:
            log_declined("vllm", reason, "the KDA layers")

    def _forward(self: Any, **tensors: Tensor) -> None:
        if not self.uses_gdn_ops:
            return super()._forward(**tensors)  # type: ignore[misc]
        self._serve(**tensors)

    @eager_break_during_capture
    def _serve(
        self: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        serve(self, mixed_qkv, g1[0], beta[0], core_attn_out[0], self._read)
        if self._applies_the_norm():
            core_attn_out.copy_(self.o_norm(core_attn_out, g2))  # no copy if that is in place

    def _core(self: Any, pools: Sequence[Tensor]) -> Core:
        (conv_pool, pool), conv = pools, self.conv1d
        return Core(
            conv.weight[:, 0],
            conv.bias,
            "silu",
            self.A_log.view(-1),
            self.dt_bias,
            1.0,
            conv_pool if is_conv_state_dim_first() else conv_pool.mT,
            pool.mT,
            self._lower_bound(),
        )

    def _read(self, metadata: Any) -> list[Part]:
        return read_parts(metadata)

    def _lower_bound(self: Any) -> float | None:
        return self.gate_lower_bound

    def _applies_the_norm(self) -> bool:
        return True


class KimiK3Layer(KimiLayer):
    def _read(self, metadata: Any) -> list[Part]:
        """Its own builder leaves plain decodes beside drafts as they are, and finds the spans."""
        count = metadata.num_prefill_tokens + metadata.num_decode_tokens
        if metadata.num_spec_decodes == 0 or count == 0:
            return read_parts(metadata)
        drafted, others = metadata.spec_token_indx, metadata.non_spec_token_indx
        if (start := metadata.spec_token_start) is not None:
            drafted = slice(start, start + metadata.num_spec_decode_tokens)
            others = slice(metadata.non_spec_token_start, metadata.non_spec_token_start + count)
        if metadata.num_prefills:
            step = read_prefills(metadata)
        else:
            step = Step(null_as_padding(metadata.non_spec_state_indices_tensor))
        return [Part(read_drafts(metadata), drafted), Part(step, others)]


class GlmLayer(KimiLayer):
    def _serve(self, qkv_proj_states: Tensor, **others: Tensor) -> None:
        super()._serve(qkv_proj_states, **others)

    def _lower_bound(self: Any) -> float | None:
        return self.kda_lower_bound

    def _applies_the_norm(self: Any) -> bool:
        return self._norm_in_forward


GDN = "vllm.model_executor.layers.mamba.gdn"
# By the module and the name of vLLM's class.
MIXINS: dict[str, type] = {
    f"{GDN}.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention": KimiLayer,
    "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention": KimiK3Layer,
    "vllm.models.glm5next.common.kda.Glm5NextLinearAttention": GlmLayer,
}


def register() -> None:
    """Replace each class once vLLM defines it.

    Importing them here would load those models and their GPU libraries in every process of every
    engine, whatever it serves.
    """
    if torch.version.hip is not None:  # vLLM replaces by name, and ROCm's K3 has NVIDIA's
        return log_declined("vllm", "its kernels need an NVIDIA GPU", "the KDA layers")
    GatedDeltaNetAttention.__init_subclass__ = classmethod(_replace_if_known)
    for stock in GatedDeltaNetAttention.__subclasses__():
        _replace_if_known(stock)


def _replace_if_known(stock: type) -> None:
    if (mixin := MIXINS.get(f"{stock.__module__}.{stock.__name__}")) is not None:
        replace(stock.__name__, _subclass(mixin, stock))


@functools.cache
def _subclass(mixin: type, stock: type) -> type:
    return type(mixin.__name__, (mixin, stock), {"__module__": __name__})
