"""Prefill straight from and into the slots of a pool."""

from gdn_ops.prefill.functions import causal_conv1d_prefill, gated_delta_rule_prefill

__all__ = ["causal_conv1d_prefill", "gated_delta_rule_prefill"]
