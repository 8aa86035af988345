"""Gated DeltaNet kernels as PyTorch custom ops. Importing registers every `torch.ops.gdn.*` op."""

from gdn_ops import nn
from gdn_ops._runtime.fingerprint import key_compile_caches_on_source as _key_compile_caches
from gdn_ops.chunk import chunk_gated_delta_rule
from gdn_ops.conv import causal_conv1d, causal_conv1d_update
from gdn_ops.decode import gated_delta_rule_update, recurrent_gated_delta_rule
from gdn_ops.norm import gated_rms_norm, l2norm, layer_norm, rms_norm
from gdn_ops.wy import chunk_gate_cumsum, recompute_w_u, wy_inverse

__version__ = "0.1.0"

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gate_cumsum",
    "chunk_gated_delta_rule",
    "gated_delta_rule_update",
    "gated_rms_norm",
    "l2norm",
    "layer_norm",
    "nn",
    "recompute_w_u",
    "recurrent_gated_delta_rule",
    "rms_norm",
    "wy_inverse",
]

_key_compile_caches()
