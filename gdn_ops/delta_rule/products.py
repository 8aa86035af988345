"""The delta rule's matrix products: autocast casts their operands, and torch counts their FLOPs."""

from typing import Any

import torch

from gdn_ops._runtime.autocast import cast
from gdn_ops.delta_rule.ops import backward_op, chunked_op, recurrent_op
from gdn_ops.delta_rule.pool_ops import (
    prefill_into_op,
    prefill_op,
    update_into_op,
    update_op,
    verify_into_op,
    verify_op,
)


def rule_flops(value_count: int, key_dim: int) -> int:
    """The recurrence's three products with the state, whichever algorithm a backend has."""
    return 3 * 2 * value_count * key_dim


def _flops(call: Any) -> int:
    return rule_flops(call.v.numel(), call.k.shape[-1])


def _cast(call: Any, dtype: torch.dtype) -> Any:
    return cast(call, ("q", "k", "v"), dtype)


for op in (chunked_op, recurrent_op, prefill_op, update_op, verify_op):
    op.register_autocast(_cast)
    op.register_flops(_flops)
for into_op in (prefill_into_op, update_into_op, verify_into_op):  # as torch's, not autocast
    into_op.register_flops(lambda into: _flops(into.call))
backward_op.register_flops(lambda call: 2 * _flops(call.forward))
