"""The token-by-token delta rule. Private: use the functions of `gdn_ops`."""

from gdn_ops.decode.functions import gated_delta_rule_update, recurrent_gated_delta_rule

__all__ = ["gated_delta_rule_update", "recurrent_gated_delta_rule"]
