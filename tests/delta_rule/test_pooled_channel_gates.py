"""The pooled and recurrent ops with a gate for each key channel, against the fp64 recurrence."""

from functools import partial

import pytest
import torch

import gdn_ops
from tests.delta_rule.prefill_support import assert_prefill_is_right, make_delta_rule
from tests.delta_rule.recurrent_support import (
    CHANNEL_GATES,
    ROUNDING,
    assert_update_is_right,
    expected_update,
    finished,
    make_update,
    with_channel_gates,
)
from tests.delta_rule.verify_support import TREE, assert_verify_is_right, make_verify
from tests.harness.compare import assert_within
from tests.harness.targets import CUTE, INTERPRETER, REFERENCE, SLOWLY_EMULATED, TRITON, on

everywhere = on(REFERENCE, INTERPRETER, SLOWLY_EMULATED, TRITON, CUTE)
PACKED = {"rows": (1, 13), "edges": (1, 3, 3, 12)}


def assert_updates(target, arguments):
    update = partial(gdn_ops.gated_delta_rule_update, backend=target.backend)
    assert_update_is_right(update, arguments)


@everywhere
@pytest.mark.parametrize(
    ("gate", "options"),
    [
        ("softplus", {"layout": "K", "indices": (2, -1, 3)}),
        ("softplus", {"layout": "K padded", "dims": (128, 128), "pool_dtype": torch.bfloat16}),
        ("bounded", {"layout": "V", "dims": (128, 128), "pool_dtype": torch.bfloat16}),
        ("bounded", {"layout": "V", "dims": (128, 128), "rows": (1, 3)}),
        ("softplus", {"layout": "V", "dims": (128, 128), "pool_dtype": torch.bfloat16}),
        ("finished", {"layout": "K", "dims": (144, 16), "rows": (3, 2), "dtype": torch.float32}),
        ("bounded", {"layout": "V", "dims": (48, 32), **PACKED}),
    ],
    ids=str,
)
def test_update(target, gate, options):
    assert_updates(target, with_channel_gates(make_update(target.device, **options), gate))


@everywhere
def test_gates_are_read_from_a_slice_or_copied(target):
    arguments = with_channel_gates(make_update(target.device, layout="K"), "softplus")
    wide = arguments["a"].repeat(1, 1, 1, 3)
    for a in (wide[..., 32:64], wide[..., ::3]):
        assert_updates(target, arguments | {"a": a, "b": arguments["b"][:, 0], "softplus_beta": 2})


@everywhere
@pytest.mark.parametrize(
    ("gate", "options"), [("softplus", {}), ("bounded", TREE)], ids=["chains", "trees"]
)
def test_verify(target, gate, options):
    arguments = with_channel_gates(make_verify(target.device, **options), gate)
    assert_verify_is_right(arguments, target.backend)


@pytest.mark.parametrize("gate", CHANNEL_GATES[1:])
def test_the_recurrent_op(target, gate):
    arguments = make_update(target.device, (2, 3), (0, 1), slots=2)
    arguments = with_channel_gates(arguments, gate)
    want_o, want_states = expected_update(**arguments)
    o, states = gdn_ops.recurrent_gated_delta_rule(
        *(arguments[name] for name in "qkvab"),
        **{name: arguments.get(name) for name in ("A_log", "dt_bias", "lower_bound")},
        initial_state=arguments["pool"],
        output_final_state=True,
        l2norm_qk=True,
        sigmoid_beta=gate != "finished",
        backend=target.backend,
    )
    assert_within(o.flatten(0, 2), want_o.flatten(0, 2), ROUNDING[o.dtype], per=0)
    assert_within(states, torch.stack([*want_states.values()]), ROUNDING[states.dtype], per=1)


@on(REFERENCE, pytest.param(*INTERPRETER.values, id="interpreter", marks=pytest.mark.slow), TRITON)
@pytest.mark.parametrize(
    ("gate", "options"),
    [
        ("softplus", {"layout": "K", "heads": (2, 4), "dims": (128, 128)}),
        ("bounded", {"layout": "V", "pool_dtype": torch.bfloat16}),
        ("finished", {}),
    ],
    ids=str,
)
def test_prefill(target, gate, options):
    arguments = with_channel_gates(make_delta_rule(target.device, **options), gate)
    assert_prefill_is_right(arguments, target.backend)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize(
    ("gate", "options"),
    [
        ("softplus", {"layout": "K"}),
        ("bounded", {"layout": "V", "pool_dtype": torch.bfloat16}),
        ("softplus", {"layout": "V padded"}),
        ("softplus", {"layout": "K", "pool_dtype": torch.bfloat16}),
        ("finished", {"layout": "V", "pool_dtype": torch.float16}),
        ("softplus", {"layout": "wide rows", "pool_dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_prefill_on_hopper(target, gate, options):
    arguments = make_delta_rule(target.device, heads=(1, 2), dims=(128, 128), **options)
    assert_prefill_is_right(with_channel_gates(arguments, gate), "cute")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x | {"a": x["a"][..., :16]}, r"a must have shape \[B, T, HV, K\]"),
        (lambda x: x | {"b": x["a"]}, r"b must have shape \[B, T, HV\]"),
        (lambda x: x | {"dt_bias": x["A_log"]}, r"dt_bias must have shape \[HV \* K\]"),
        (lambda x: x | {"lower_bound": 0.0}, "lower_bound must be finite and negative"),
        (lambda x: x | {"softplus_threshold": 9.0}, "softplus_threshold needs a softplus"),
        (finished, "lower_bound is part of the in-kernel gate"),
    ],
)
def test_bad_gates(spoil, message):
    with pytest.raises(ValueError, match=message):
        gdn_ops.gated_delta_rule_update(**spoil(with_channel_gates(make_update("cpu"), "bounded")))
