"""Subclasses of vLLM's GDN layers, which it builds in their place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.mamba.gdn import olmo_gdn_linear_attn, qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from gdn_ops.adapters.engines.core import ACTIVATIONS, Core
from gdn_ops.adapters.engines.support import (
    MOST_DRAFTS,
    log_declined,
    log_served,
    unsupported_reason,
)
from gdn_ops.adapters.engines.vllm_step import run_step

# Any offset works, but one on the grid of our chunks adds no chunk.
CHECKPOINT_ALIGNMENT = 64


def serve(
    layer: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, out: Tensor, read: Any = None
) -> None:
    """`read` takes the place of `read_parts`, for a layer with its own kind of metadata."""
    by_layer = get_forward_context().attn_metadata
    metadata = by_layer.get(layer.prefix) if isinstance(by_layer, dict) else None
    if metadata is not None:
        core = layer._core(layer.kv_cache)
        run_step(core, layer.prefix, metadata, mixed_qkv, a, b, out, read)
    elif not layer._is_warm:
        # The profiling run, before there is a cache. It also counts our scratch memory.
        states = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        pools = [mixed_qkv.new_zeros(2, *shape, dtype=dtype) for shape, dtype in states]
        layer._core(pools).warm_up(mixed_qkv, a, b)
        layer._is_warm = True


def unsupported_setting(layer: Any, config: Any) -> str | None:
    if layer.num_spec >= MOST_DRAFTS:
        return f"num_speculative_tokens must be below {MOST_DRAFTS}, got {layer.num_spec}"
    if layer.cache_config.use_replayssm:
        return "use_replayssm is not supported"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is not supported"
    # The dummy batches of these two can name a real slot twice, which our ops refuse.
    if layer.speculative_config and layer.speculative_config.enable_adaptive_verification:
        return "adaptive verification is not supported"
    if config.parallel_config.decode_context_parallel_size > 1:
        return "decode context parallelism is not supported"
    return None


class QwenLayer(qwen_gdn_linear_attn.QwenGatedDeltaNetAttention):
    """It overrides only what runs inside vLLM's opaque op."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        reason = self._reason_to_decline()
        self.uses_gdn_ops, self._is_warm = reason is None, False
        if reason is None:
            self.enable_fused_gdn_spec_decode = False  # that kernel would bypass `_forward_core`
            log_served("vllm")
        else:
            log_declined("vllm", reason)

    def get_cache_checkpoint_alignment(self) -> int | None:
        if self.uses_gdn_ops and self.cache_config.enable_prefix_caching:
            return CHECKPOINT_ALIGNMENT
        return super().get_cache_checkpoint_alignment()

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self.uses_gdn_ops:
            return super()._forward_core(mixed_qkv, b, a, core_attn_out)
        serve(self, mixed_qkv, a, b, core_attn_out)

    def _core(self, pools: Sequence[Tensor]) -> Core:
        (conv_pool, pool), conv = pools, self.conv1d
        return Core(
            conv.weight[:, 0],
            conv.bias,
            self.activation,
            self.A_log,
            self.dt_bias,
            self.beta_scale,
            conv_pool if is_conv_state_dim_first() else conv_pool.mT,
            pool.mT,
        )

    def _reason_to_decline(self) -> str | None:
        if (reason := unsupported_setting(self, self.vllm_config)) is not None:
            return reason
        if self._forward_method != self.forward_cuda:  # the others bypass `_forward_core`
            return "its kernels need an NVIDIA GPU"
        if self.activation not in ACTIVATIONS:
            return f"the conv's activation must be SiLU, got {self.activation!r}"
        return unsupported_reason(
            torch.device(current_platform.device_type),
            (self.head_k_dim, self.head_v_dim),
            self.conv_kernel_size,
            self.get_state_dtype(),
        )


class OlmoLayer(QwenLayer, olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention):
    """vLLM's OLMo layer is its Qwen layer with other projections."""


def register() -> None:
    replace("QwenGatedDeltaNetAttention", QwenLayer)
    replace("OlmoHybridGatedDeltaNetAttention", OlmoLayer)


def replace(name: str, layer: type) -> None:
    """vLLM may call a plugin more than once, and allows one replacement for each class."""
    if name not in op_registry_oot:
        PluggableLayer.register_oot(layer, name=name)
    elif op_registry_oot[name] is not layer:
        log_declined("vllm", "another plugin has replaced it", name)
