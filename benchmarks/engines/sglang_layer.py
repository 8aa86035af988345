"""SGLang's `forward_decode` and `forward_extend`, with the kernels that it chooses on Hopper."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.engines import inputs
from benchmarks.engines.inputs import CHANNELS, DRAFTS, HV, WIDTH, Batch, D, H, LayerCall


def build(batch: Batch, uses_plugin: bool) -> LayerCall:
    from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
    from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata

    from gdn_ops.adapters.engines.sglang_backend import Backend

    drawn, cache, count = inputs.draw_layer(batch), _cache(batch), len(batch.lengths)
    cu_seqlens, slots = batch.cu_seqlens(inputs.DEVICE), inputs.draw_slots(count)
    metadata = ForwardMetadata(query_start_loc=cu_seqlens, mamba_cache_indices=slots)
    if batch.is_tree:  # the root has two children, and the first of them has one
        links = slots.new_tensor([[1, 3, -1, -1], [-1, 2, -1, -1]])[:, None].repeat(1, count, 1)
        metadata.retrieve_next_token, metadata.retrieve_next_sibling = (x.clone() for x in links)
        metadata.retrieve_parent_token = torch.zeros_like(links[0])
    backend = inputs.unconstructed(
        Backend if uses_plugin else GDNAttnBackend,
        device=inputs.DEVICE,
        forward_metadata=metadata,
        mis_metadata=None,
        state_layer_cache=lambda _: cache,
        state_pool=SimpleNamespace(verify_scratch_by_request_unit=False),
        req_to_token_pool=SimpleNamespace(size=count),
        verify_intermediate_state_indices=torch.arange(count, device=slots.device).int(),
        _use_strided_target_verify_qkv=batch.is_tree,  # its Triton kernel takes strides
        _reason_not_to_verify=None,
        uses_gdn_ops=uses_plugin,
    )
    forward_batch = _forward_batch(batch)
    if not uses_plugin:
        backend.kernel_dispatcher = _dispatcher()
        backend._init_prefill_conv_block_table(forward_batch)

    # What Qwen3.5 hands over in each mode.
    qkv, b, a = drawn.views()
    tokens: list[Any]
    if batch.verified:
        forward, tokens = backend.forward_extend, [x.contiguous() for x in (qkv, a, b)]
    elif batch.prompt:
        forward, tokens = backend.forward_extend, [qkv, a, b]
    else:
        forward, tokens = backend.forward_decode, [(drawn.qkvz, drawn.ba), drawn.ba, drawn.ba]
    layer = _layer(drawn)

    def run() -> Tensor:
        inputs.as_a_later_layer(metadata)
        o = forward(layer, forward_batch, *tokens)
        return o[0] if isinstance(o, tuple) else o

    states = {"window": cache.conv[0], "state": cache.temporal}
    if batch.verified:
        states = {"window": cache.intermediate_conv_window[0], "state": cache.intermediate_ssm}
    return LayerCall(run, states)


@functools.cache
def _dispatcher() -> Any:
    """The defaults, but for chains: the plugin verifies those only where FlashInfer would."""
    from sglang.srt.layers.attention.linear.gdn_backend import GDNKernelDispatcher
    from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend as Kernels

    return GDNKernelDispatcher(Kernels.TRITON, Kernels.FLASHINFER, Kernels.FLASHINFER)


def _layer(drawn: inputs.Layer) -> SimpleNamespace:
    layer = SimpleNamespace(layer_id=0, conv_weights=drawn.conv_weight, bias=None)
    vars(layer).update(activation="silu", A_log=drawn.A_log, dt_bias=drawn.dt_bias)
    for x, heads in zip("qkv", (H, H, HV), strict=True):
        vars(layer).update({f"num_{x}_heads": heads, f"head_{x}_dim": D, f"{x}_dim": heads * D})
    return layer


def _forward_batch(batch: Batch) -> SimpleNamespace:
    from sglang.srt.model_executor.forward_mode import ForwardMode

    mode = ForwardMode.TARGET_VERIFY if batch.verified else ForwardMode.DECODE
    if batch.prompt:
        mode = ForwardMode.MIXED if batch.decodes else ForwardMode.EXTEND
    count = len(batch.lengths)
    return SimpleNamespace(
        forward_mode=mode,
        batch_size=count,
        req_pool_indices=torch.arange(1, count + 1, device=inputs.DEVICE),
        extend_prefix_lens=torch.ones(count, dtype=torch.int32, device=inputs.DEVICE),
        extend_seq_lens_cpu=batch.lengths,
        spec_info=SimpleNamespace(draft_token_num=DRAFTS),
        mamba_track_mask=None,
        ragged_verify_layout=None,
        tbo_parent_token_range=None,
    )


def _cache(batch: Batch) -> Any:
    """One layer's dense pools. A chain's drafts share one window of scratch."""
    from sglang.srt.mem_cache.memory_pool import MambaPool

    count, draw = len(batch.lengths), functools.partial(torch.randn, device=inputs.DEVICE)
    pools = {
        "conv": [draw(count + 1, CHANNELS, WIDTH - 1, dtype=torch.bfloat16)],
        "temporal": draw(count + 1, HV, D, D, dtype=batch.pool_dtype),
    }
    if not batch.verified:
        return MambaPool.State(**pools)
    shared = draw(count, CHANNELS, DRAFTS + WIDTH - 2, dtype=torch.bfloat16)
    windows = shared.unfold(2, WIDTH - 1, 1).transpose(1, 2)
    return MambaPool.SpeculativeState(
        **pools,
        intermediate_ssm=draw(count, DRAFTS, HV, D, D, dtype=batch.pool_dtype),
        intermediate_conv_window=[windows.contiguous() if batch.is_tree else windows],
    )
