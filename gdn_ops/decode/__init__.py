"""The gated delta rule token by token: decode over a state pool."""

from gdn_ops.decode.functions import gated_delta_rule_update

__all__ = ["gated_delta_rule_update"]
