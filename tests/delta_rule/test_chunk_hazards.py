"""Inputs with known results that have broken other chunked kernels."""

import math

import pytest
import torch

from tests.delta_rule.chunk_support import (
    draw_cotangents,
    everything,
    in_fp64,
    make_chunk,
    make_probe,
    run,
)
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import CUTE, INTERPRETER, SLOWLY_EMULATED, on

MORE_TARGETS = (CUTE, SLOWLY_EMULATED)


def assert_reads(output, values, tolerance=0.0):
    """Every head and channel of a `[1, T, HV, V]` output reads `values` along T."""
    want = torch.tensor(values, dtype=torch.float32, device=output.device)[None, :, None, None]
    torch.testing.assert_close(output.float(), want.expand_as(output), rtol=0, atol=tolerance)


def assert_holds(state, value, tolerance):
    """Row 0 of every state holds `value`, and the other rows nothing."""
    assert (state[:, :, 0] - value).abs().max() <= tolerance
    assert not state[:, :, 1:].any()


def test_no_token_is_lost_at_a_chunk_s_edge(target):
    output, _ = run(target, make_probe(target.device, (0, 131, 195), beta=2.0))
    assert_reads(output, [2, 0] * 65 + [2] + [2, 0] * 32)


def test_strong_decay_does_not_overflow(target):
    probe = make_probe(target.device, (0, 65), g=-30.0)
    results = everything(target, probe, draw_cotangents(probe))
    assert_reads(results["o"], [0.5] * 65)
    assert all(x.isfinite().all() for x in results.values())


def test_a_partial_chunk_reads_nothing_after_its_input(target):
    probe = make_probe(target.device, (0, 40), g=-5.0, tokens=104)
    for name in ("q", "k", "v", "g", "beta"):
        probe[name][:, 40:] = torch.nan
        probe[name] = probe[name][:, :40]
    output, state = run(target, probe)
    assert_reads(output, [0.5] * 40, 4e-3)
    assert_holds(state, 0.501690, 1e-5)


def test_nan_stays_in_its_sequence(target):
    arguments = make_chunk(target.device, (1, 170), (0, 70, 130, 170))
    cotangents = draw_cotangents(arguments)
    want = everything(target, arguments, cotangents)
    for x in (*(arguments[name] for name in ("q", "k", "v", "g", "beta")), cotangents[0]):
        x[:, 70:130] = torch.nan
    got = everything(target, arguments, cotangents)
    assert got["o"][:, 70:130].isnan().all()
    for name in want:
        states = name.endswith("state")
        for part in [(0,), (2,)] if states else [(0, slice(70)), (0, slice(130, None))]:
            assert_same_bits(got[name][part], want[name][part])


@pytest.mark.parametrize("huge", [-1e4, -math.inf])
def test_huge_gates_do_not_swamp_later_ones(target, huge):
    probe = make_probe(target.device, (0, 64), beta=0.0, g=-0.01)
    probe["g"][:, :32] = huge
    probe["beta"][:, 31] = 1
    results = everything(target, probe, draw_cotangents(probe))
    assert_holds(results["state"], math.exp(-0.32), 2e-3)
    assert all(x.isfinite().all() for x in results.values())
    assert not results["g"][:, :32].any()


def test_fp32_resolves_weak_gates_after_strong_ones(target):
    arguments = make_chunk(target.device, (1, 204), (0, 204), (1, 5), (16, 16), torch.float32)
    arguments["g"][:, torch.arange(204) % 32 < 20] = -100.0
    assert_within(run(target, arguments)[0], in_fp64(**arguments)[0], 2e-5, 2)


def test_the_inverse_is_stable(target):
    probe, values = make_probe(target.device, (0, 128), beta=1.0), torch.arange(128) % 7 - 3
    probe["v"] *= values.to(target.device)[:, None, None]
    assert_reads(run(target, probe)[0], values.tolist())


def test_the_gate_s_gradient_survives_strong_decay(target):
    probe = make_probe(target.device, (0, 3), g=-8.0)
    d_output, d_final = (torch.zeros_like(x) for x in draw_cotangents(probe))
    d_output[..., 0] = 1
    d_g = everything(target, probe, (d_output, d_final))["g"]
    assert_reads(d_g[..., None], [0, 8.388e-5, 8.388e-5], 5e-7)


def test_beta_is_not_rounded(target):
    probe = make_probe(target.device, (0, 1))
    probe |= {"beta": probe["beta"].bfloat16(), "sigmoid_beta": True}
    assert_holds(run(target, probe)[1], 0.622459, 1e-5)


def test_the_l2norm_takes_effect(target):
    probe = make_probe(target.device, (0, 2), g=-math.log(2))
    probe |= {"q": 3 * probe["q"], "k": 3 * probe["k"], "l2norm_qk": True}
    assert_reads(run(target, probe)[0], [0.5, 0.625])


def test_empty_sequences_pass_their_state_and_its_gradient_through(target):
    probe, empty = make_probe(target.device, (0, 0, 2, 2, 4, 4)), [0, 2, 4]
    probe["initial_state"][empty] = 7.0
    cotangents = draw_cotangents(probe)
    results = everything(target, probe, cotangents)
    assert_reads(results["o"], [0.5, 0.75, 0.5, 0.75])
    assert_same_bits(results["state"][empty], probe["initial_state"][empty])
    assert_same_bits(results["initial_state"][empty], cotangents[1][empty])


@pytest.mark.parametrize(
    ("rows", "edges"), [((1, 0), (0, 0, 0)), ((2, 0), None), ((0, 5), None), ((1, 5), (0,))]
)
def test_no_tokens_or_no_sequences(target, rows, edges):
    arguments = make_chunk(target.device, rows, edges, fused=True)
    cotangents = draw_cotangents(arguments)
    results = everything(target, arguments, cotangents)
    assert_same_bits(results.pop("state"), arguments["initial_state"])
    assert_same_bits(results.pop("initial_state"), cotangents[1])
    assert not any(x.any() for x in results.values())


def test_rows_outside_the_sequences_are_zero(target):
    arguments = make_chunk(target.device, (1, 256), (3, 70, 100))
    cotangents, outside = draw_cotangents(arguments), [0, 1, 2, *range(100, 256)]
    for x in (*(arguments[name] for name in ("q", "k", "v", "g", "beta")), cotangents[0]):
        x[:, outside] = torch.nan
    results = everything(target, arguments, cotangents)
    assert all(x.isfinite().all() for x in results.values())
    assert not any(results[name][:, outside].any() for name in ("o", "q", "k", "v", "g", "beta"))


def test_edges_edited_in_place_are_read_anew(target):
    probe = make_probe(target.device, (0, 64, 256))
    assert_reads(run(target, probe)[0][:, [64, 200]], [0.5, 1.0], 4e-3)
    probe["cu_seqlens"][1] = 200
    assert_reads(run(target, probe)[0][:, [64, 200]], [1.0, 0.5], 4e-3)


@on(INTERPRETER)
@pytest.mark.usefixtures("past_assertions")
def test_edges_past_the_tensor_are_clamped(target):
    probe = make_probe(target.device, (-9, 2, 2**31 - 1), tokens=4)
    assert_reads(run(target, probe)[0], [0.5, 0.75, 0.5, 0.75])


@pytest.mark.quick
def test_fp32_keys_that_are_not_normalised_give_the_growing_recurrence(target):
    arguments = make_chunk(target.device, (1, 20), None, (1, 1), (64, 16), torch.float32)
    arguments["k"].normal_()
    want = in_fp64(**arguments)
    assert want[0].abs().max() > 1e6
    for got, exact in zip(run(target, arguments), want, strict=True):
        assert_within(got, exact, 2e-4)
