"""The causal depthwise convolution. Private: use the functions of `gdn_ops`."""

from gdn_ops.conv.functions import (
    causal_conv1d,
    causal_conv1d_prefill,
    causal_conv1d_update,
    causal_conv1d_verify,
)

__all__ = ["causal_conv1d", "causal_conv1d_prefill", "causal_conv1d_update", "causal_conv1d_verify"]
