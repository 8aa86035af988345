"""vLLM's `_forward_core`, with the settings that its constructor chooses on Hopper."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.engines import inputs
from benchmarks.engines.inputs import CHANNELS, DRAFTS, HV, WIDTH, Batch, D, H, LayerCall

PAGE_UNIT = 16 * 2048  # bytes: pages are padded to whole blocks of the attention layers' cache
PREFIX = "linear_attn"


def build(batch: Batch, uses_plugin: bool) -> LayerCall:
    from vllm import forward_context
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    from gdn_ops.adapters.engines.vllm_layers import QwenLayer

    drawn, metadata, pools = inputs.draw_layer(batch), _metadata(batch), _pools(batch)
    norm = SimpleNamespace(weight=drawn.qkvz.new_ones(D), bias=None, eps=1e-6)
    norm.activation, norm.norm_before_gate = "silu", True
    layer = inputs.unconstructed(
        QwenLayer if uses_plugin else QwenGatedDeltaNetAttention,
        prefix=PREFIX,
        kv_cache=pools,
        conv1d=SimpleNamespace(weight=drawn.conv_weight[:, None], bias=None),
        conv_kernel_size=WIDTH,
        activation="silu",
        A_log=drawn.A_log,
        dt_bias=drawn.dt_bias,
        beta_scale=1.0,
        tp_size=1,
        num_k_heads=H,
        num_v_heads=HV,
        head_k_dim=D,
        head_v_dim=D,
        key_dim=H * D,
        value_dim=HV * D,
        num_spec=DRAFTS - 1 if batch.verified else 0,
        gdn_prefill_backend="flashinfer",
        enable_packed_recurrent_decode=True,
        use_replayssm=False,
        gdn_decode_kernel="cuda",
        norm=norm,
        layer_norm_epsilon=norm.eps,
        uses_gdn_ops=uses_plugin,
    )
    context = SimpleNamespace(attn_metadata={PREFIX: metadata})
    views, out = drawn.views(), drawn.qkvz.new_empty(len(drawn.qkvz), HV, D)
    z = drawn.qkvz[:, CHANNELS:].unflatten(1, (HV, D))

    def run() -> Tensor:
        forward_context._forward_context = context
        inputs.as_a_later_layer(metadata)
        if batch.with_norm and not uses_plugin:
            layer._forward_core_fused_norm(*views, z, out)
        else:
            layer._forward_core(*views, out)
            if batch.with_norm:
                layer._rms_norm_gated_cuda(out, z, out)
        return out

    return LayerCall(run, {"window": pools[0][1:], "state": pools[1][1:]})


def _pools(batch: Batch) -> tuple[Tensor, Tensor]:
    """Both states of a slot lie in one page. Each draft has a slot, and a row in the window."""
    slots = 1 + len(batch.lengths) * (DRAFTS if batch.verified else 1)
    rows = WIDTH - 1 + (DRAFTS - 1 if batch.verified else 0)
    first, second = rows * CHANNELS * 2, HV * D * D * batch.pool_dtype.itemsize
    size = first + second + -(first + second) % PAGE_UNIT
    pages = torch.empty(slots, size, dtype=torch.uint8, device=inputs.DEVICE)
    windows = pages[:, :first].view(torch.bfloat16).view(slots, rows, CHANNELS)
    states = pages[:, first : first + second].view(batch.pool_dtype).view(slots, HV, D, D)
    return windows.normal_(), states.normal_()


def _metadata(batch: Batch) -> Any:
    """The fields that vLLM's builder fills for such a batch, without a prefix-cache checkpoint."""
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    count, cu_seqlens = len(batch.lengths), batch.cu_seqlens(inputs.DEVICE)
    everyone = cu_seqlens.new_ones(count, dtype=torch.bool)
    metadata = GDNAttentionMetadata(
        num_prefills=int(batch.prompt > 0),
        num_prefill_tokens=batch.prompt,
        num_decodes=batch.decodes,
        num_decode_tokens=batch.decodes,
        num_spec_decodes=batch.verified,
        num_spec_decode_tokens=batch.verified * DRAFTS,
        num_actual_tokens=sum(batch.lengths),
    )
    if batch.verified:
        metadata.spec_sequence_masks, metadata.spec_query_start_loc = everyone, cu_seqlens
        metadata.spec_state_indices_tensor = inputs.draw_slots(count * DRAFTS).view(count, DRAFTS)
        metadata.num_accepted_tokens = torch.randint_like(cu_seqlens[1:], 1, DRAFTS + 1)
        metadata.uniform_spec_sequence_length = DRAFTS
        return metadata
    slots = inputs.draw_slots(count)
    metadata.non_spec_state_indices_tensor, metadata.non_spec_query_start_loc = slots, cu_seqlens
    if batch.prompt:
        metadata.has_initial_state, metadata.prefill_has_initial_state = everyone, everyone[-1:]
        metadata.prefill_state_indices = slots[-1:]
        metadata.prefill_query_start_loc = cu_seqlens[-2:] - batch.decodes
        tables = compute_causal_conv1d_metadata(batch.cu_seqlens("cpu"), device=slots.device)
        metadata.nums_dict, metadata.batch_ptr, metadata.token_chunk_offset_ptr = tables
    return metadata
