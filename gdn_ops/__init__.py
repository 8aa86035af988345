"""Gated DeltaNet kernels as PyTorch custom ops. Importing registers every `torch.ops.gdn.*` op."""

from gdn_ops import adapters, nn  # noqa: F401
from gdn_ops._runtime.backend import cute_in_packages
from gdn_ops._runtime.debug import debug_indices
from gdn_ops._runtime.fingerprint import key_compile_caches_on_source as _key_compile_caches
from gdn_ops.attention import gqa_attention
from gdn_ops.conv import (
    causal_conv1d,
    causal_conv1d_prefill,
    causal_conv1d_update,
    causal_conv1d_verify,
)
from gdn_ops.core import gated_delta_core
from gdn_ops.core.step import (
    accept_drafts,
    decode_step,
    deferred_decode_step,
    flush_ring,
    new_ring,
    verify_drafts,
)
from gdn_ops.delta_rule import (
    chunk_gated_delta_rule,
    gated_delta_rule_prefill,
    gated_delta_rule_update,
    gated_delta_rule_verify,
    recurrent_gated_delta_rule,
)
from gdn_ops.delta_rule.wy import chunk_gate_cumsum, recompute_w_u, wy_inverse
from gdn_ops.nn.warmup import warmup
from gdn_ops.norm import gated_rms_norm, l2norm, layer_norm, rms_norm

__version__ = "0.1.0"

__all__ = [
    "accept_drafts",
    "causal_conv1d",
    "causal_conv1d_prefill",
    "causal_conv1d_update",
    "causal_conv1d_verify",
    "chunk_gate_cumsum",
    "chunk_gated_delta_rule",
    "cute_in_packages",
    "debug_indices",
    "decode_step",
    "deferred_decode_step",
    "flush_ring",
    "gated_delta_core",
    "gated_delta_rule_prefill",
    "gated_delta_rule_update",
    "gated_delta_rule_verify",
    "gated_rms_norm",
    "gqa_attention",
    "l2norm",
    "layer_norm",
    "new_ring",
    "nn",
    "recompute_w_u",
    "recurrent_gated_delta_rule",
    "rms_norm",
    "verify_drafts",
    "warmup",
    "wy_inverse",
]

_key_compile_caches()
