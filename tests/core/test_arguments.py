import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gdn_ops import gated_delta_core
from gdn_ops._runtime.backend import cute_is_installed
from gdn_ops.core.arguments import Core
from tests.core.support import make_core
from tests.nn.support import NARROW, make_layer, requests

zeros = torch.zeros
VALID = make_core("cpu", (1, 9), (0, 4, 9))  # H = 1, HV = 2, K = 16, V = 32, C = 96
TENSORS = [name for name, x in VALID.items() if torch.is_tensor(x)]
FAULTS = [
    *((name, [0], TypeError) for name in TENSORS),
    *((name, VALID[name].short(), TypeError) for name in TENSORS),
    *((name, VALID[name][None], ValueError) for name in TENSORS),
    *((name, VALID[name].to("meta"), ValueError) for name in TENSORS[1:]),
    ("qkv", zeros(1, 9, 97), ValueError),
    ("qkv", zeros(1, 9, 112), ValueError),
    ("qkv", zeros(1, 9, 64), ValueError),
    ("z", zeros(1, 8, 64), ValueError),
    ("a", zeros(1, 9, 1), ValueError),
    ("a", zeros(1, 9, 2, 32), ValueError),
    ("lower_bound", -5.0, ValueError),
    ("conv_weight", zeros(96, 5), ValueError),
    ("A_log", zeros(0), ValueError),
    ("norm_weight", zeros(24), ValueError),
    ("num_key_heads", 1.0, TypeError),
    ("num_key_heads", 0, ValueError),
    ("num_key_heads", 3, ValueError),
    ("initial_conv_state", zeros(2, 96, 2), ValueError),
    ("initial_conv_state", zeros(1, 96, 3), ValueError),
    ("initial_state", zeros(2, 2, 32, 16), ValueError),
    ("scale", math.inf, ValueError),
    ("scale", "1", TypeError),
    ("beta_scale", math.nan, ValueError),
    ("norm_eps", -1.0, ValueError),
    ("norm_eps", None, TypeError),
    ("gate_activation", "gelu", ValueError),
    ("output_final_state", "no", TypeError),
    ("backend", "cuda", ValueError),
    ("backend", "triton", ValueError),
    ("batch_invariant", None, TypeError),
]


class Stages(TorchDispatchMode):
    """Records the arguments of each of our ops by name."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gdn":
            defaults = {a.name: a.default_value for a in op._schema.arguments}
            self.calls[op._opname] = defaults | dict(zip(defaults, args, strict=False))
        return op(*args, **kwargs or {})

    def given(self, argument):
        return [call[argument] for call in self.calls.values() if argument in call]


@pytest.mark.parametrize("name, value, error", FAULTS, ids=[fault[0] for fault in FAULTS])
def test_bad_arguments_are_named(name, value, error):
    with pytest.raises(error, match=rf"^{name} .*got"):
        gated_delta_core(**VALID | {name: value})


def test_the_schema_and_its_implementation_have_the_same_defaults():
    arguments = torch.ops.gdn.gated_delta_core.default._schema.arguments
    assert tuple(a.name for a in arguments) == Core._fields
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    assert defaults == Core._field_defaults == gated_delta_core.__kwdefaults__


@pytest.mark.parametrize("device, reason", [("cpu", "needs CUDA"), ("meta", "K = V = 128")])
def test_cute_that_cannot_run_raises_before_any_stage(device, reason):
    arguments = make_core(device, dtype=torch.bfloat16)
    with Stages() as stages, pytest.raises(ValueError, match=f"^backend 'cute' .*{reason}"):
        gated_delta_core(**arguments, backend="cute")
    assert not stages.calls


@pytest.mark.skipif(not cute_is_installed(), reason="needs CuTe DSL")
def test_cute_is_for_the_delta_rule_alone_and_projections_are_not_copied():
    arguments = make_core("meta", dims=(128, 128), dtype=torch.bfloat16)
    with Stages() as stages:
        gated_delta_core(**arguments, backend="cute")
    assert stages.given("backend") == ["triton", "cute", "triton"]
    given = (stages.given(name)[0] for name in ("x", "gate", "g", "beta"))
    assert all(x._base is arguments["qkv"]._base for x in given)


@pytest.mark.parametrize("method", ["forward", "prefill"])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_layer_hands_on_batch_invariant_and_takes_cute_for_triton(method, batch_invariant):
    options = {"backend": "cute", "batch_invariant": batch_invariant}
    layer = make_layer("meta", torch.bfloat16, NARROW, **options)
    with Stages() as stages:
        getattr(layer, method)(*requests(layer, method, 9, 3, 4))
    assert set(stages.given("backend")) == {"triton"}
    assert stages.given("batch_invariant") == [batch_invariant]
