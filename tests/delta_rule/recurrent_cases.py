import functools

import torch

from gdn_ops.delta_rule.arguments import DIFFERENTIABLE
from tests.delta_rule.recurrent_support import make_recurrent, make_update
from tests.delta_rule.verify_support import TREE, as_op_arguments, make_verify
from tests.every_op.case import Case, into, on_hopper, portable


def _update(device, backend="triton", **options):
    """`auto` would make the traced graph depend on whether CuTe DSL is installed."""
    arguments = make_update(device, **options)
    return arguments | {"backend": "auto" if device == "cpu" else backend}


def _verify(device, **options):
    return as_op_arguments(make_verify(device, **options)) | portable(device)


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
    into(Case("gated_delta_rule_update", "batched", _update)),
    Case("gated_delta_rule_verify", "chains", _verify),
    on_hopper("gated_delta_rule_verify", _verify),
    into(Case("gated_delta_rule_verify", "trees", functools.partial(_verify, **TREE))),
]
