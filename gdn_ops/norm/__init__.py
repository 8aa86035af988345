"""Norms over the last dimension: L2, gated RMS, and the fused layer and RMS norms."""

from gdn_ops.norm.functions import gated_rms_norm, l2norm, layer_norm, rms_norm

__all__ = ["gated_rms_norm", "l2norm", "layer_norm", "rms_norm"]
