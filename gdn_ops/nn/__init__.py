"""Modules built on the ops."""

from gdn_ops.nn.gated_attention import GatedAttention
from gdn_ops.nn.gated_delta_net import GatedDeltaNet
from gdn_ops.nn.kimi_delta_attention import KimiDeltaAttention
from gdn_ops.nn.kv_cache import KVCache
from gdn_ops.nn.norm import GatedRMSNorm, L2Norm, LayerNorm, RMSNorm
from gdn_ops.nn.state_pool import RingPool, StatePool

__all__ = [
    "GatedAttention",
    "GatedDeltaNet",
    "GatedRMSNorm",
    "KVCache",
    "KimiDeltaAttention",
    "L2Norm",
    "LayerNorm",
    "RMSNorm",
    "RingPool",
    "StatePool",
]
