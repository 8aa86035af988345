"""The delta rule with a gate for each key channel, against the fp64 recurrence."""

import pytest
import torch

import gdn_ops
from tests.delta_rule.chunk_support import (
    differentiate,
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    make_channel_chunk,
)
from tests.harness.compare import assert_within
from tests.harness.targets import REFERENCE, on

GATES = ["given", "softplus", "bounded"]
SMALL = {"rows": (1, 45), "edges": (1, 4, 4, 43), "dims": (16, 32), "dtype": torch.float32}


def assert_all_within(got, want, limit):
    for name in want:
        assert_within(got[name], want[name], limit, head_axis(name), name)


@on(REFERENCE)
@pytest.mark.parametrize("gate", GATES)
def test_results_and_gradients(target, gate):
    arguments = make_channel_chunk(target.device, gate, **SMALL)
    cotangents = draw_cotangents(arguments)
    want = everything_in_fp64(arguments, cotangents)
    assert_all_within(everything(target, arguments, cotangents), want, 4e-5)


@pytest.mark.parametrize("gate", GATES)
def test_token_by_token(gate):
    arguments = make_channel_chunk("cpu", gate, **SMALL)
    cotangents = draw_cotangents(arguments)
    got = differentiate(gdn_ops.recurrent_gated_delta_rule, arguments, cotangents)
    assert_all_within(got, everything_in_fp64(arguments, cotangents), 4e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"g": x["g"][..., :8]}, r"g must have shape \[B, T, HV, K\] = \[1, 45, 4, 16\]"),
        (lambda x: {"dt_bias": x["A_log"]}, r"dt_bias must have shape \[HV \* K\] = \[64\]"),
        (lambda x: {"A_log": x["dt_bias"]}, r"A_log must have shape \[HV\] = \[4\]"),
        (lambda x: {"A_log": None, "dt_bias": None}, "lower_bound .* needs A_log"),
        (lambda x: {"g": x["beta"], "dt_bias": None}, "lower_bound needs a gate for each key"),
        (lambda x: {"lower_bound": 0.0}, "lower_bound must be finite and negative, got 0.0"),
        (lambda x: {"lower_bound": float("nan")}, "lower_bound must be finite"),
    ],
)
def test_bad_argument(change, message):
    arguments = make_channel_chunk("cpu", "bounded", **SMALL)
    with pytest.raises(ValueError, match=message):
        gdn_ops.chunk_gated_delta_rule(**arguments | change(arguments))
