import functools

from tests.delta_rule.prefill_support import make_conv, make_delta_rule
from tests.every_op.case import Case, portable

_HOPPER = {"heads": (2, 4), "dims": (128, 128)}


def _on_a_view(arguments):
    base = arguments.pop("pool")
    view = {"offset": base.stride(0), "shape": [len(base) - 1, *base.shape[1:]]}
    return {"base": base, **view, "strides": list(base.stride())} | arguments


def _delta_rule(device):
    return make_delta_rule(device, **_HOPPER) | portable(device)


def _delta_rule_on_a_view(device, **how):
    settings = {"scale": None, "l2norm_qk": True, "beta_scale": 1.0}
    return _on_a_view(make_delta_rule(device, **how)) | settings


def _conv_reference(device):
    return _on_a_view(make_conv(device)) | {"silu": True}


CASES = [
    Case("gated_delta_rule_prefill", "mixed", _delta_rule, launches=4),
    Case("causal_conv1d_prefill", "mixed", make_conv, launches=2),
    Case(
        "_gated_delta_rule_prefill_hopper",
        "view",
        functools.partial(_delta_rule_on_a_view, **_HOPPER),
        ("cuda",),
        launches=0,
    ),
    Case(
        "_gated_delta_rule_prefill_reference", "view", _delta_rule_on_a_view, ("cpu",), launches=0
    ),
    Case("_causal_conv1d_prefill_reference", "view", _conv_reference, ("cpu",), launches=0),
]
