"""The chunked delta rule and its gradients against the fp64 recurrence, on random input."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gdn_ops._runtime.device import simulate
from tests.delta_rule.chunk_support import (
    LAYOUTS,
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    in_fp64,
    make_chunk,
    run,
)
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import CUTE, INTERPRETER, REFERENCE, SLOWLY_EMULATED, on

MORE_TARGETS = (CUTE, SLOWLY_EMULATED)
LIMITS = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 4e-5}
EDGES = (0, 70, 70, 75, 204)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def heads_for(target, dim):
    """K and V: small for speed, unless the target has only one size."""
    return (128, 128) if target.backend == "cute" else (dim, dim)


def assert_matches_fp64(target, arguments, cotangents=None):
    """Per head; a gate's gradient, which is a sum of terms of both signs, gets twice the limit."""
    cotangents = cotangents or draw_cotangents(arguments)
    got, want = everything(target, arguments, cotangents), everything_in_fp64(arguments, cotangents)
    limit = LIMITS[arguments["q"].dtype]
    for name in (name for name in want if got[name] is not None):
        factor = 2 if name in ("g", "A_log", "dt_bias") else 1
        assert_within(got[name], want[name], factor * limit, head_axis(name), name)
    if target.device == "cuda":
        assert_same_bits(everything(target, arguments, cotangents), got)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "heads", "dims", "fused"),
    [
        (BF16, (2, 4), (128, 128), False),
        (BF16, (2, 4), (128, 128), True),
        (BF16, (3, 3), (96, 192), True),
        (BF16, (1, 8), (64, 64), False),
        (BF16, (1, 3), (256, 256), True),
        (BF16, (1, 4), (32, 16), False),
        (FP16, (2, 4), (128, 128), True),
        (FP16, (1, 4), (160, 48), False),
        (FP16, (2, 2), (16, 48), False),
        (FP32, (2, 4), (128, 80), True),
        (FP32, (1, 4), (240, 32), False),
        (FP32, (1, 5), (16, 16), False),
    ],
    ids=str,
)
def test_packed(target, dtype, heads, dims, fused):
    # fp16 cannot hold the gradients of a head that forgets by exp(-30) a token.
    rates = {"rates": (1e-3, 0.1, 1.0, 3.0)} if dtype == FP16 else {}
    edges = EDGES
    if target.name == "interpreter":  # it is slow; the widest tiles have the shortest chunks
        edges = (0, 35, 35, 40) if dtype == FP32 or dims[0] > 128 else (0, 70, 70, 75)
    arguments = make_chunk(target.device, (1, edges[-1]), edges, heads, dims, dtype, fused, **rates)
    assert_matches_fp64(target, arguments)


def test_dense_without_states(target):
    arguments = make_chunk(target.device, (2, 67)) | {"scale": 0.3, "beta_scale": 1.5}
    d_output, _ = draw_cotangents(arguments)
    arguments |= {"initial_state": None, "output_final_state": False}
    assert run(target, arguments)[1] is None
    assert_matches_fp64(target, arguments, (d_output, None))


def test_gradients_from_the_final_state_alone(target):
    arguments = make_chunk(target.device, (1, 204), EDGES, rates=(1e-3, 0.01, 0.1, 0.3))
    assert_matches_fp64(target, arguments, (None, draw_cotangents(arguments)[1]))


def test_bf16_parameters_and_state_without_dt_bias(target):
    arguments = make_chunk(target.device, (1, 204), EDGES, dims=heads_for(target, 32), fused=True)
    narrowed = {name: arguments[name].bfloat16() for name in ("A_log", "initial_state")}
    changes = {"dt_bias": None, "cu_seqlens": arguments["cu_seqlens"].long()}
    assert_matches_fp64(target, arguments | narrowed | changes)


@settings(max_examples=5)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 63, 64, 65, 128, 130]), min_size=1, max_size=3),
    margins=st.tuples(st.sampled_from([0, 5, 70]), st.sampled_from([0, 1, 70])),
)
def test_any_packing(target, lengths, margins):
    edges = list(itertools.accumulate([margins[0], *lengths, 9]))
    rows, dims = (1, edges[-1] + margins[1]), heads_for(target, 64)
    arguments = make_chunk(target.device, rows, edges, (1, 2), dims, rates=(1e-3, 30.0))
    d_output, d_final = draw_cotangents(arguments)
    # A lone sequence's last token would outweigh the others in beta's gradient, for the head that
    # forgets. The error would then be relative to one dot product, which can be near zero.
    assert_matches_fp64(target, arguments, (d_output, 0.1 * d_final))


@on(REFERENCE, INTERPRETER)
@settings(max_examples=8)
@given(
    heads=st.tuples(st.integers(1, 2), st.integers(1, 8)),
    dims=st.tuples(st.integers(1, 16), st.integers(1, 16)),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    tokens=st.integers(1, 40),
)
def test_any_heads(target, heads, dims, dtype, tokens):
    heads, dims = (heads[0], heads[0] * heads[1]), (16 * dims[0], 16 * dims[1])
    arguments = make_chunk(target.device, (1, tokens), None, heads, dims, dtype, fused=True)
    for got, want, axis in zip(run(target, arguments), in_fp64(**arguments), (2, 1), strict=True):
        assert_within(got, want, LIMITS[dtype], axis)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_input_equals_dense(target, layout):
    dims = (32, 32) if target.name == "interpreter" else (128, 128)
    arguments = make_chunk(target.device, (1, 70), (0, 5, 70), dims=dims)
    cotangents = draw_cotangents(arguments)
    want, restride = everything(target, arguments, cotangents), LAYOUTS[layout]
    strided = {name: restride(arguments[name]) for name in ("q", "k", "v", "g", "beta")}
    strided["cu_seqlens"] = LAYOUTS["every other element"](arguments["cu_seqlens"])
    if layout != "slice of a projection":
        strided["initial_state"] = restride(arguments["initial_state"])
    got = everything(target, arguments | strided, [restride(x) for x in cotangents])
    for name in want:
        assert_within(
            got[name], want[name], 1e-4 if target.backend == "reference" else 0, name=name
        )


def test_expanded_input_and_the_gradient_of_a_sum(target):
    arguments = make_chunk(target.device, (1, 70), (0, 5, 70))
    arguments["q"] = arguments["q"][:, :1].expand_as(arguments["q"])
    arguments["initial_state"] = arguments["initial_state"][:1].expand(2, -1, -1, -1)
    ones = [x.new_ones(()).expand_as(x) for x in draw_cotangents(arguments)]
    assert_matches_fp64(target, arguments, ones)


def test_a_key_contiguous_state_is_not_read_transposed(target):
    dims = (128, 128) if target.backend == "cute" else (96, 192)
    arguments = make_chunk(target.device, (1, 204), EDGES, (3, 3), dims, fused=True)
    d_output, d_final = draw_cotangents(arguments)
    arguments["initial_state"] = arguments["initial_state"].mT.contiguous().mT
    assert_matches_fp64(target, arguments, (d_output, d_final.mT.contiguous().mT))


def assert_close_among_similar_keys(target, arguments):
    cotangents = draw_cotangents(arguments)
    got, want = everything(target, arguments, cotangents), everything_in_fp64(arguments, cotangents)
    for name in want:
        assert_within(got[name], want[name], 6e-2, head_axis(name), name)


def repeat_one_key(device, beta, fused=False, g=-1e-3, edges=(0, 256)):
    heads = (2, 4) if device == "cuda" else (1, 1)  # the interpreter is slow token by token
    arguments = make_chunk(device, (1, edges[-1]), edges, heads, fused=fused)
    arguments["k"] = arguments["k"][:, :1].expand_as(arguments["k"]).contiguous()
    if fused:
        arguments["A_log"].fill_(math.log(-g))
        arguments["beta"].fill_(torch.tensor(beta / 2).logit().clamp(max=8))
    else:
        arguments["g"].fill_(g)
        arguments["beta"].fill_(beta)
    return arguments


@pytest.mark.parametrize("beta", [0.8, 1.0, 2.0])
@pytest.mark.parametrize("fused", [False, True])
def test_one_random_key_repeated(target, beta, fused):
    assert_close_among_similar_keys(target, repeat_one_key(target.device, beta, fused))


@pytest.mark.parametrize(
    ("beta", "fused", "g"),
    [(0.3, False, -1e-3), (0.8, False, -0.1), (0.8, True, -1e-3), (2, True, -1e-3)],
)
def test_one_key_repeated_from_a_zero_state(target, beta, fused, g):
    """Each write then erases most of the state, and dg is what little remains."""
    arguments = repeat_one_key(target.device, beta, fused, g, edges=(0, 128, 150))
    arguments["initial_state"].zero_()
    assert_close_among_similar_keys(target, arguments)


def test_the_gate_of_a_zero_state_has_no_gradient_among_repeated_keys(target):
    """Rounding errors that drift along the sequence show here, and add up in A_log's gradient."""
    arguments = repeat_one_key(target.device, 0.8, fused=True, edges=(0, 128, 150))
    arguments["initial_state"].zero_()
    d_g = everything(target, arguments, draw_cotangents(arguments))["g"][0].double()
    assert (d_g[[0, 128]].abs() <= 2e-4 * d_g.square().mean(0).sqrt()).all()


@pytest.mark.quick
def test_one_key_repeated_across_two_calls(target):
    arguments = repeat_one_key(target.device, 0.8, edges=(0, 128))
    state = in_fp64(**arguments | {"initial_state": None})[1].float()
    assert_close_among_similar_keys(target, arguments | {"initial_state": state})


def test_a_gate_before_a_complete_erasure_has_no_gradient(target):
    """At beta = 1 the true dg is all but zero, so it is judged on the scale of dg at 0.8."""
    arguments = repeat_one_key(target.device, 0.8, edges=(0, 128)) | {"initial_state": None}
    cotangents = draw_cotangents(arguments)
    scale = everything_in_fp64(arguments, cotangents)["g"].norm()
    arguments["beta"].fill_(1.0)
    got, want = everything(target, arguments, cotangents), everything_in_fp64(arguments, cotangents)
    assert (got["g"] - want["g"]).norm() <= 6e-2 * scale


def test_runs_of_similar_keys_among_random_ones(target):
    """Plain and split chunks take turns, in both directions of the scan."""
    arguments = make_chunk(target.device, (1, 400), (0, 400), rates=(1e-3,))
    for run_of_keys in (slice(64, 192), slice(256, 320)):
        arguments["k"][:, run_of_keys] = arguments["k"][:, :1].clone()
        arguments["beta"][:, run_of_keys] = 2.0
    assert_close_among_similar_keys(target, arguments)


def test_fp16_keys_far_from_unit_length(target):
    arguments = make_chunk(target.device, (1, 204), (0, 204), dtype=FP16, fused=True)
    arguments["v"] *= 300
    arguments["k"][:, 70:80] = 0
    arguments["k"][:, 130:140] *= 1e-4
    arguments["k"][:, :30] *= 3000
    for got, want, axis in zip(run(target, arguments), in_fp64(**arguments), (2, 1), strict=True):
        assert_within(got, want, LIMITS[FP16], axis)


@on(INTERPRETER)
def test_pointer_loads_give_the_bits_of_tma(target):
    arguments = make_chunk("cpu", (1, 150), (2, 70, 140), (1, 2), (96, 80), fused=True)
    cotangents = draw_cotangents(arguments)
    want = everything(target, arguments, cotangents)
    with simulate(80):
        assert_same_bits(everything(target, arguments, cotangents), want)
