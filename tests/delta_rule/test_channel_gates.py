"""The delta rule with a gate for each key channel, against the fp64 recurrence."""

import math

import pytest
import torch

import gdn_ops
from benchmarks.inputs import Shape, draw_tokens
from benchmarks.kda import mixed_gates
from gdn_ops._runtime.device import simulate
from tests.delta_rule.chunk_support import (
    LAYOUTS,
    differentiate,
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    make_channel_chunk,
    run,
)
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.emulator import emulate
from tests.harness.targets import CUTE, INTERPRETER, REFERENCE, SLOWLY_EMULATED, TRITON, Target, on

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LIMITS = {BF16: (6e-3, 1.5e-2), FP16: (2e-3, 2e-3), FP32: (4e-5, 4e-5)}  # for o, and the others
GATES = ["given", "softplus", "bounded"]
SMALL = {"rows": (1, 45), "edges": (1, 4, 4, 43), "dims": (16, 32), "dtype": FP32}
PACKED = {"rows": (1, 150), "edges": (1, 70, 70, 75, 147)}
MORE_TARGETS = (CUTE, SLOWLY_EMULATED)
in_kernels = on(INTERPRETER, TRITON, *MORE_TARGETS)


def assert_all_within(got, want, limits):
    for name in (name for name in want if got[name] is not None):
        assert_within(got[name], want[name], limits[name != "o"], head_axis(name), name)


def assert_matches_fp64(target, arguments, cotangents=None, limits=None):
    cotangents = cotangents or draw_cotangents(arguments)
    got = everything(target, arguments, cotangents)
    limits = limits or LIMITS[arguments["q"].dtype]
    assert_all_within(got, everything_in_fp64(arguments, cotangents), limits)
    if target.device == "cuda":
        assert_same_bits(everything(target, arguments, cotangents), got)
    return got


def one_sequence(target, tokens, gate="given"):
    """One head for the interpreter, which is slow. On a GPU, those of the other tests' kernels."""
    heads = (2, 4) if target.device == "cuda" else (1, 1)
    options = {"rows": (1, tokens), "edges": (0, tokens), "heads": heads}
    return make_channel_chunk(target.device, gate, **options)


@pytest.mark.quick
@on(REFERENCE, INTERPRETER)
def test_both_passes(target):
    options = {"rows": (1, 72), "edges": (1, 70), "heads": (1, 2), "dims": (32, 16)}
    assert_matches_fp64(target, make_channel_chunk("cpu", "softplus", **options, rates=(0.1, 3.0)))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    "function", [gdn_ops.chunk_gated_delta_rule, gdn_ops.recurrent_gated_delta_rule]
)
def test_the_references(function, gate):
    arguments = make_channel_chunk("cpu", gate, **SMALL)
    cotangents = draw_cotangents(arguments)
    got = differentiate(function, arguments, cotangents)
    assert_all_within(got, everything_in_fp64(arguments, cotangents), LIMITS[FP32])


@in_kernels
@pytest.mark.parametrize(
    ("gate", "dtype", "heads", "dims"),
    [
        ("given", BF16, (2, 4), (128, 128)),
        ("softplus", BF16, (2, 4), (128, 128)),
        ("bounded", FP16, (2, 2), (96, 80)),
        ("softplus", BF16, (1, 1), (256, 16)),
        ("bounded", FP32, (1, 3), (48, 32)),
        ("given", FP32, (1, 1), (144, 16)),
    ],
    ids=str,
)
def test_packed(target, gate, dtype, heads, dims):
    options = {"heads": heads, "dims": dims, "dtype": dtype}
    assert_matches_fp64(target, make_channel_chunk(target.device, gate, **PACKED, **options))


@in_kernels
@pytest.mark.parametrize("edges", [None, (0, 67, 134)], ids=["dense", "packed"])
def test_without_states_or_dt_bias(target, edges):
    rows = (2, 67) if edges is None else (1, 134)
    options = {"rows": rows, "edges": edges, "heads": (2, 2), "dims": (16, 16)}
    arguments = make_channel_chunk(target.device, "softplus", **options, rates=(0.01, 1.0))
    cotangents = (draw_cotangents(arguments)[0], None)
    arguments |= {"initial_state": None, "output_final_state": False, "dt_bias": None}
    assert_matches_fp64(target, arguments | {"scale": 0.3, "beta_scale": 1.0}, cotangents)


def test_extreme_gates_beside_weak_ones(target):
    arguments = one_sequence(target, 140)
    g = arguments["g"].fill_(-1e-4)
    g[..., 1::4] = -5.0
    g[:, 5::23, :, 2::4], g[:, 64, :, 2::4] = -1e4, -1e4
    g[:, 9::31, :, 3::8], g[..., 7::8] = -math.inf, -math.inf
    d_g = assert_matches_fp64(target, arguments)["g"]
    assert not d_g[g < -104].any()


@pytest.mark.parametrize("g", [-5.0, -30.0])
def test_gradients_keep_their_accuracy_when_every_channel_forgets(target, g):
    arguments = one_sequence(target, 70)
    arguments["g"].fill_(g)
    assert_matches_fp64(target, arguments)


@in_kernels
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_the_size_of_bf16_input_does_not_matter(target, size):
    """Some operands are fp16."""
    arguments = one_sequence(target, 70)
    arguments["v"] *= size
    arguments["initial_state"] *= size
    arguments["q"] *= 300.0
    arguments["beta"][:, ::3] = 0
    assert_matches_fp64(target, arguments)


@in_kernels
@pytest.mark.parametrize("kind", ["", "cosine 0.9", "padded"])
@pytest.mark.parametrize("strength", [1.0, 1e-3])
def test_model_like_keys(target, kind, strength):
    arguments = one_sequence(target, 1024 if target.device == "cuda" else 256)
    (_, tokens, HV, _), H = arguments["v"].shape, arguments["k"].shape[2]
    q, k, v, _, beta = draw_tokens(Shape(H, HV, (tokens,), kind), target.device)
    g = strength * mixed_gates(torch.randn_like(arguments["g"]))
    assert_matches_fp64(target, arguments | {"q": q, "k": k, "v": v, "g": g, "beta": beta})


@in_kernels
@pytest.mark.parametrize("beta", [0.1, 0.8, 1.0, 2.0])
def test_one_random_key_repeated(target, beta):
    """Above a beta of 1, the limit is that of the scalar gate."""
    arguments = one_sequence(target, 256)
    arguments["k"][:] = arguments["k"][:, :1].clone()
    arguments["g"].fill_(-1e-3)
    arguments["beta"].fill_(beta)
    arguments["initial_state"].zero_()
    assert_matches_fp64(target, arguments, limits=(6e-2, 6e-2) if beta > 1 else None)


@in_kernels
@pytest.mark.parametrize("layout", ["slice of a projection", "heads first", "misaligned"])
def test_strided_input_equals_dense(target, layout):
    small = {} if target.name != "interpreter" else {"heads": (2, 2), "dims": (16, 16)}
    arguments = make_channel_chunk(target.device, "softplus", rows=(1, 9), edges=(0, 9), **small)
    cotangents, restride = draw_cotangents(arguments), LAYOUTS[layout]
    want = everything(target, arguments, cotangents)
    arguments |= {name: restride(arguments[name]) for name in ("q", "k", "v", "g", "beta")}
    arguments["dt_bias"] = LAYOUTS["every other element"](arguments["dt_bias"])
    assert_same_bits(everything(target, arguments, (restride(cotangents[0]), cotangents[1])), want)


@on(INTERPRETER)
def test_key_contiguous_states_and_pointer_loads_give_the_same_bits(target):
    arguments = make_channel_chunk("cpu", rows=(1, 70), heads=(1, 1), dims=(48, 80))
    d_output, d_final = draw_cotangents(arguments)
    want = everything(target, arguments, (d_output, d_final))
    arguments["initial_state"] = arguments["initial_state"].mT.contiguous().mT
    with simulate(80):
        got = everything(target, arguments, (d_output, d_final.mT.contiguous().mT))
    assert_same_bits(got, want)


@pytest.mark.slow
def test_the_compiled_kernels_have_no_race():
    """Three blocks of V take Triton's pipelines round their buffers."""
    arguments = make_channel_chunk("cpu", "softplus", rows=(1, 70), heads=(1, 1), dims=(64, 192))
    with emulate(triton=True):
        assert_matches_fp64(Target("emulated", "cpu", "triton"), arguments)


@on(TRITON, CUTE)
def test_history_outlasts_a_long_sequence_in_the_channels_that_keep_it(target):
    arguments = one_sequence(target, 32768)
    g, state = arguments["g"].zero_(), arguments["initial_state"]
    arguments["beta"].zero_()
    g[..., 1::2], g[:, 16320:16384, :, ::2] = -5.0, -0.17
    want = state * g.double().sum(1).exp()[..., None]
    assert_within(run(target, arguments)[1], want, 1e-5)


def test_the_hopper_kernel_needs_bf16():
    arguments = make_channel_chunk("meta", rows=(1, 2), dtype=FP16)
    with simulate(90), pytest.raises(ValueError, match="q, k and v in bf16, got torch.float16"):
        gdn_ops.chunk_gated_delta_rule(**arguments, backend="cute")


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
