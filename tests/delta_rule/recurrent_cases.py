import functools

import torch

from gdn_ops.delta_rule.arguments import DIFFERENTIABLE
from tests.delta_rule.recurrent_support import make_recurrent, make_update
from tests.every_op.case import Case, on_hopper


def _update(device, backend="triton", **options):
    """`auto` would make the traced graph depend on whether CuTe DSL is installed."""
    arguments = make_update(device, **options)
    return arguments | {"backend": "auto" if device == "cpu" else backend}


CASES = [
    Case(
        "recurrent_gated_delta_rule",
        "packed",
        functools.partial(make_recurrent, rows=(1, 7), edges=(0, 2, 2, 6)),
        differentiable=DIFFERENTIABLE,
    ),
    Case("gated_delta_rule_update", "batched", _update),
    Case(
        "gated_delta_rule_update",
        "packed-bf16-pool",
        functools.partial(
            _update, rows=(1, 7), edges=(0, 2, 2, 6), layout="K", pool_dtype=torch.bfloat16
        ),
    ),
    on_hopper("gated_delta_rule_update", _update),
]
