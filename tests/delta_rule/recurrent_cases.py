import functools

import torch

from gdn_ops.delta_rule.arguments import DIFFERENTIABLE
from tests.delta_rule.recurrent_support import make_recurrent, make_update
from tests.every_op.case import Case


def _update(device, backend="triton", **options):
    """`auto` would make the traced graph depend on whether CuTe DSL is installed."""
    arguments = make_update(device, **options)
    return arguments | {"backend": "auto" if device == "cpu" else backend}


def _opaque_update(device):
    arguments = make_update(device)
    buffer = arguments.pop("pool")
    return arguments | {
        "buffer": buffer,
        "cu_seqlens": None,
        "pool_offset": buffer.stride(0),
        "pool_shape": [len(buffer) - 1, *buffer.shape[1:]],
        "pool_strides": list(buffer.stride()),
        "scale": None,
        "l2norm_qk": True,
        "beta_scale": 1.0,
        "softplus_beta": 1.0,
        "softplus_threshold": 20.0,
        "backend": "reference",
    }


def _recurrent_reference(device):
    return make_recurrent(device) | {"scale": None, "cu_seqlens": None, "beta_scale": 1.0}


CASES = [
    Case(
        "recurrent_gated_delta_rule",
        "packed",
        functools.partial(make_recurrent, rows=(1, 7), edges=(0, 2, 2, 6)),
        differentiable=DIFFERENTIABLE,
    ),
    Case(
        "_recurrent_gated_delta_rule_reference",
        "dense",
        _recurrent_reference,
        devices=("cpu",),
        launches=0,
    ),
    Case("gated_delta_rule_update", "batched", _update),
    Case(
        "gated_delta_rule_update",
        "packed-bf16-pool",
        functools.partial(
            _update, rows=(1, 7), edges=(0, 2, 2, 6), layout="K", pool_dtype=torch.bfloat16
        ),
    ),
    Case("_gated_delta_rule_update_opaque", "view", _opaque_update, devices=("cpu",), launches=0),
]
