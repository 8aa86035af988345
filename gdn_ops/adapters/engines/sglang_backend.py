"""A subclass of SGLang's GDN attention backend, which it builds in its place."""

from functools import cached_property, partial
from typing import Any

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.utils import select_verify_intermediate_state_indices
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_flags
from torch import Tensor, nn

from gdn_ops.adapters.engines.core import Core
from gdn_ops.adapters.engines.sglang_step import (
    run_decode,
    run_extend,
    run_verify,
    split_projections,
    warm_up_verify,
)
from gdn_ops.adapters.engines.support import (
    MOST_DRAFTS,
    log_declined,
    log_served,
    unsupported_reason,
)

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
        cache = self.state_layer_cache(layer.layer_id)
        core, metadata, z = _core(layer, cache), self.forward_metadata, None
        if isinstance(mixed_qkv, tuple):
            mixed_qkv, z, a, b = split_projections(core, *mixed_qkv)
        o = run_decode(core, layer.layer_id, metadata, mixed_qkv, a, b)
        slots = metadata.mamba_cache_indices
        self._track_mamba_state_decode(
            forward_batch, core.conv_pool, cache.temporal, slots, layer.layer_id
        )
        return o if z is None else (o, z)

    @torch.no_grad()
    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **kwargs: Any
    ) -> Tensor:
        if not (self.uses_gdn_ops and self._takes_extend(forward_batch)):
            return super().forward_extend(layer, forward_batch, mixed_qkv, a, b, **kwargs)
        cache = self.state_layer_cache(layer.layer_id)
        where = (_core(layer, cache), layer.layer_id, self.forward_metadata)
        if forward_batch.forward_mode.is_target_verify():
            count, rows = (
                forward_batch.spec_info.draft_token_num,
                partial(self._rows, forward_batch),
            )
            return run_verify(*where, cache, count, rows, mixed_qkv, a, b)
        return run_extend(*where, forward_batch, mixed_qkv, a, b, kwargs.get("linear_attn_output"))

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
                self._warm_up(layer)

    def _warm_up(self, layer: Any) -> None:
        cache, dtype = self.state_layer_cache(layer.layer_id), self._model_runner.dtype
        core = _core(layer, cache)
        widths = (len(core.conv_weight), layer.num_v_heads, layer.num_v_heads)

        def zeros(tokens: int) -> list[Tensor]:
            return [core.pool.new_zeros(tokens, width, dtype=dtype) for width in widths]

        core.warm_up(*zeros(WARM_UP_TOKENS))
        if self._reason_not_to_verify is None:
            warm_up_verify(core, cache, self.topk > 1, *zeros(cache.intermediate_ssm.shape[1]))

    def _rows(self, batch: Any) -> Tensor:
        """Of the scratch, where SGLang's commit looks for each request's states."""
        metadata = self.forward_metadata
        return select_verify_intermediate_state_indices(
            self.verify_intermediate_state_indices,
            batch.req_pool_indices,
            lambda: metadata.mamba_cache_indices >= 0,
            self.req_to_token_pool.size,
            metadata.verify_scratch_rows,
        )

    def _takes_extend(self, batch: Any) -> bool:
        mode = batch.forward_mode
        if self.mis_metadata is not None:
            log_declined("sglang", "it is not supported", "multi-item scoring")
        elif mode in (ForwardMode.EXTEND, ForwardMode.MIXED):
            return True
        elif mode != ForwardMode.TARGET_VERIFY:
            log_declined("sglang", "that mode is not supported", f"{mode.name} batches")
        elif batch.ragged_verify_layout is not None:
            log_declined("sglang", "it is not supported", "ragged verification")
        elif self._reason_not_to_verify is not None:
            log_declined("sglang", self._reason_not_to_verify, "the verification of drafts")
        else:
            return True
        return False

    @cached_property
    def _reason_not_to_verify(self) -> str | None:
        # [layers, rows, drafts, HV, V, K]
        states = getattr(self.state_pool.mamba_cache, "intermediate_ssm", None)
        if states is None:
            return "its scratch does not hold whole states"
        if states.stride(1) != states.shape[2] * states.stride(2):
            return "the states in its scratch are not evenly spaced"
        if self.topk <= 1 and states.shape[2] > MOST_DRAFTS:
            return f"a chain must have at most {MOST_DRAFTS} tokens, got {states.shape[2]}"
        return None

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


def _core(layer: Any, cache: Any) -> Core:
    weights = (layer.conv_weights, layer.bias, layer.activation, layer.A_log, layer.dt_bias)
    return Core(*weights, 1.0, cache.conv[0], cache.temporal.mT)


def register() -> None:
    HookRegistry.register(REPLACED, Backend, HookType.REPLACE)
