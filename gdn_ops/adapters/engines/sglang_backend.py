"""A subclass of SGLang's GDN attention backend, which it builds in its place."""

from typing import Any

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_flags
from torch import Tensor, nn

from gdn_ops.adapters.engines.core import Core
from gdn_ops.adapters.engines.sglang_step import run_decode, run_extend, split_projections
from gdn_ops.adapters.engines.support import log_declined, log_served, unsupported_reason

REPLACED = "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend"
WARM_UP_TOKENS = 128


class Backend(GDNAttnBackend):
    """It keeps SGLang's pools as SGLang would, so either's kernels can take the next step."""

    def __init__(self, model_runner: Any) -> None:
        super().__init__(model_runner)
        reason = self._reason_to_decline(model_runner)
        self.uses_gdn_ops = reason is None
        if reason is None:
            log_served("sglang")
        else:
            log_declined("sglang", reason)

    @torch.no_grad()
    def forward_decode(
        self,
        layer: Any,
        forward_batch: Any,
        mixed_qkv: Tensor | tuple[Tensor, Tensor],
        a: Tensor,
        b: Tensor,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if not self.uses_gdn_ops:
            return super().forward_decode(layer, forward_batch, mixed_qkv, a, b, **kwargs)
        core, metadata, z = self._core(layer), self.forward_metadata, None
        if isinstance(mixed_qkv, tuple):
            mixed_qkv, z, a, b = split_projections(core, *mixed_qkv)
        o = run_decode(core, layer.layer_id, metadata, mixed_qkv, a, b)
        slots = metadata.mamba_cache_indices
        self._track_mamba_state_decode(
            forward_batch, core.conv_pool, core.pool.mT, slots, layer.layer_id
        )
        return o if z is None else (o, z)

    @torch.no_grad()
    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **kwargs: Any
    ) -> Tensor:
        if not (self.uses_gdn_ops and self._takes_extend(forward_batch.forward_mode)):
            return super().forward_extend(layer, forward_batch, mixed_qkv, a, b, **kwargs)
        core, metadata = self._core(layer), self.forward_metadata
        return run_extend(core, layer.layer_id, metadata, forward_batch, mixed_qkv, a, b)

    def supports_prefill_graph_extend(self) -> bool:
        """Those graphs would hold SGLang's kernels. Without them it breaks its graph to call us."""
        return not self.uses_gdn_ops and super().supports_prefill_graph_extend()

    @torch.no_grad()
    def prewarm_flashinfer_extend(self, model: nn.Module) -> None:
        """SGLang calls this before the first batch, whichever kernels it has chosen."""
        if not self.uses_gdn_ops:
            return super().prewarm_flashinfer_extend(model)
        for layer in model.modules():
            if isinstance(layer, RadixLinearAttention):
                core, dtype = self._core(layer), self._model_runner.dtype
                widths = (len(core.conv_weight), layer.num_v_heads, layer.num_v_heads)
                core.warm_up(*(core.pool.new_zeros(WARM_UP_TOKENS, n, dtype=dtype) for n in widths))

    def _core(self, layer: Any) -> Core:
        cache = self.state_layer_cache(layer.layer_id)
        weights = (layer.conv_weights, layer.bias, layer.activation, layer.A_log, layer.dt_bias)
        return Core(*weights, 1.0, cache.conv[0], cache.temporal.mT)

    def _takes_extend(self, mode: ForwardMode) -> bool:
        if self.mis_metadata is not None:
            log_declined("sglang", "it is not supported", "multi-item scoring")
        elif mode not in (ForwardMode.EXTEND, ForwardMode.MIXED):
            log_declined("sglang", "that mode is not supported", f"{mode.name} batches")
        else:
            return True
        return False

    def _reason_to_decline(self, model_runner: Any) -> str | None:
        cache = self.state_pool.mamba_cache
        if cache.replayssm_d is not None or cache.replayssm_rawv is not None:
            return "ReplaySSM is not supported"
        if get_exec().deterministic.enable_deterministic_inference:
            return "--enable-deterministic-inference is not supported"
        if get_flags().capture.enable_torch_compile:
            return "--enable-torch-compile is not supported"
        if getattr(model_runner.model_config.hf_config, "gdn_round_beta_to_input_dtype", False):
            return "this model rounds beta, which our kernels keep in fp32"
        conv_pool, pool = cache.conv[0], cache.temporal
        return unsupported_reason(
            pool.device, pool.shape[-2:], conv_pool.shape[-1] + 1, (conv_pool.dtype, pool.dtype)
        )


def register() -> None:
    HookRegistry.register(REPLACED, Backend, HookType.REPLACE)
