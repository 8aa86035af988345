"""The gated delta rule. Private: use the functions of `gdn_ops`."""

from gdn_ops.delta_rule import products  # noqa: F401 (registers rules of the ops)
from gdn_ops.delta_rule.functions import chunk_gated_delta_rule, recurrent_gated_delta_rule
from gdn_ops.delta_rule.pool_functions import (
    gated_delta_rule_prefill,
    gated_delta_rule_update,
    gated_delta_rule_verify,
)

__all__ = [
    "chunk_gated_delta_rule",
    "gated_delta_rule_prefill",
    "gated_delta_rule_update",
    "gated_delta_rule_verify",
    "recurrent_gated_delta_rule",
]
