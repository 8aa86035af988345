"""The Hopper kernel that ends the per-channel backward, on its own: after Triton's scans."""

import math

import cutlass
import pytest
import torch

from benchmarks.inputs import Shape, draw_tokens
from benchmarks.kda import mixed_gates
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.device import KNOWN_GPUS, gpu_of
from gdn_ops.delta_rule.arguments import DIFFERENTIABLE, DeltaRule
from gdn_ops.delta_rule.chunked.channels.prepare_triton import launch_channel_prepare, new_saved
from gdn_ops.delta_rule.chunked.layout import kernel_layout, token_rows
from gdn_ops.delta_rule.chunked.passes import launch_backward
from gdn_ops.delta_rule.chunked.plan import make_plan
from gdn_ops.delta_rule.chunked.scan_triton import launch_backward_scans
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.kernel_cute import compile_gradients
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.launch import launch_gradients, new_tables
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.smem_cute import SMEM_BYTES
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import Variant
from tests.delta_rule.chunk_support import (
    LAYOUTS,
    draw_cotangents,
    everything_in_fp64,
    head_axis,
    make_channel_chunk,
)
from tests.delta_rule.test_sm90_codegen import BF16, FP32, checked_sass
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import CUTE, EMULATED, SLOWLY_EMULATED, card_of, on

LIMIT = 1.5e-2
FILLED = ("q", "k", "g", "beta", "A_log", "dt_bias")
in_kernel = on(SLOWLY_EMULATED, CUTE)


def by_name(arguments, gradients):
    named = zip(DIFFERENTIABLE, gradients, strict=True)
    return {name: x for name, x in named if name in FILLED and arguments.get(name) is not None}


def in_blocks(transposed):
    """Triton's inverses as the kernel takes them."""
    rows, columns = torch.tril_indices(4, 4)
    blocks = transposed.mT.unflatten(3, (4, 16)).unflatten(2, (4, 16)).transpose(3, 4)
    order = [2 * lane + more for lane in range(4) for more in (0, 1, 8, 9)]
    return blocks[:, :, rows, columns][..., order].contiguous()


def gradients_of(arguments, cotangents):
    call, (d_output, d_final) = DeltaRule(**arguments), cotangents
    gpu, gradients = gpu_of(call.q.device), [x.fill_(math.nan) for x in call.new_gradients()]
    plan, sequences = make_plan(call, gpu), Sequences.of(call.v, call.cu_seqlens)
    call, d_output, d_v = kernel_layout(call), token_rows(d_output), gradients[2]
    saved = new_saved(d_v, sequences, plan)
    decayed, prepared = launch_channel_prepare(call, sequences, plan, d_v, saved)
    given = (sequences, plan, prepared, d_output, d_final, d_v, None)
    scanned = launch_backward_scans(decayed, *given)
    scratch = (scanned, in_blocks(saved.inverses), new_tables(call, sequences))
    launch_gradients(call, sequences, plan, (d_output, d_final), *scratch, gradients, gpu)
    return by_name(arguments, gradients)


def checked(arguments, cotangents=None, limit=LIMIT):
    cotangents = cotangents or draw_cotangents(arguments)
    got, want = gradients_of(arguments, cotangents), everything_in_fp64(arguments, cotangents)
    for name, x in got.items():
        assert_within(x, want[name], limit, head_axis(name), name)
    return got


def one_sequence(target, tokens, gate="given"):
    heads = (2, 4) if target.device == "cuda" else (1, 1)
    options = {"rows": (1, tokens), "edges": (0, tokens), "heads": heads}
    return make_channel_chunk(target.device, gate, **options)


@on(EMULATED, CUTE)
def test_a_block_takes_chunks_in_turn(target):
    options = {"rows": (1, 75), "edges": (1, 1, 72), "heads": (1, 1), "rates": (0.1,)}
    with card_of(1):
        checked(make_channel_chunk(target.device, **options))


@in_kernel
@pytest.mark.parametrize(
    ("gate", "heads"), [("given", (2, 4)), ("softplus", (4, 4)), ("bounded", (1, 3))], ids=str
)
def test_packed_input_on_any_number_of_sms(target, gate, heads):
    options = {"rows": (1, 150), "edges": (1, 70, 70, 75, 147), "heads": heads, "rates": (1.0, 3.0)}
    arguments = make_channel_chunk(target.device, gate, **options)
    cotangents = draw_cotangents(arguments)
    want = checked(arguments, cotangents)
    with card_of(3):
        assert_same_bits(gradients_of(arguments, cotangents), want)


@in_kernel
def test_it_agrees_with_the_triton_kernels(target):
    """They share the scans' errors, so they differ by little more than two roundings."""
    arguments = one_sequence(target, 100)
    cotangents = draw_cotangents(arguments)
    call = DeltaRule(**arguments)
    want = by_name(arguments, launch_backward(call, *cotangents, gpu_of(call.q.device)))
    for name, x in gradients_of(arguments, cotangents).items():
        assert_within(x, want[name], 4e-3, head_axis(name), name)


@in_kernel
@pytest.mark.parametrize("edges", [None, (0, 67, 134)], ids=["dense", "packed"])
def test_without_states_or_dt_bias(target, edges):
    """With one head, the gradient of A_log would be a lone sum, which can cancel."""
    options = {"rows": (2, 67) if edges is None else (1, 134), "edges": edges, "heads": (3, 3)}
    arguments = make_channel_chunk(target.device, "softplus", **options, rates=(0.01,) * 3)
    cotangents = (draw_cotangents(arguments)[0], None)
    arguments |= {"initial_state": None, "dt_bias": None, "scale": 0.3, "beta_scale": 1.0}
    checked(arguments | {"g": arguments["g"].half()}, cotangents)


@in_kernel
def test_extreme_gates_beside_weak_ones(target):
    arguments = one_sequence(target, 140)
    g = arguments["g"].fill_(-1e-4)
    g[..., 1::4] = -5.0
    g[:, 5::23, :, 2::4], g[:, 64, :, 2::4] = -1e4, -1e4
    g[:, 9::31, :, 3::8], g[..., 7::8] = -math.inf, -math.inf
    assert not checked(arguments)["g"][g < -104].any()


@in_kernel
@pytest.mark.parametrize("g", [-5.0, -30.0])
def test_every_channel_forgets(target, g):
    arguments = one_sequence(target, 70)
    arguments["g"].fill_(g)
    checked(arguments)


@in_kernel
@pytest.mark.parametrize(
    "sizes",
    [
        {"v": 1e-12, "initial_state": 1e-12, "q": 300.0},
        {"v": 1e12, "initial_state": 1e12, "q": 300.0},
        {"beta": 1e-6, "initial_state": 0.0},
    ],
    ids=["small", "large", "weak writes"],
)
def test_the_size_of_the_input_does_not_matter(target, sizes):
    arguments = one_sequence(target, 70)
    arguments["beta"][:, ::3] = 0
    checked(arguments | {name: arguments[name] * size for name, size in sizes.items()})


@in_kernel
def test_vanishing_pairs_do_not_make_the_states_terms_overflow(target):
    """They share a scale."""
    arguments = one_sequence(target, 60)
    arguments["g"].fill_(-1e-3)[:, 0] = -65.0
    arguments["v"].zero_()
    checked(arguments)


@in_kernel
@pytest.mark.parametrize("kind", ["cosine 0.9", "padded"])
@pytest.mark.parametrize("strength", [1.0, 1e-3])
def test_similar_keys(target, kind, strength):
    arguments = one_sequence(target, 1024 if target.device == "cuda" else 256)
    (_, tokens, HV, _), H = arguments["v"].shape, arguments["k"].shape[2]
    q, k, v, _, beta = draw_tokens(Shape(H, HV, (tokens,), kind), target.device)
    g = strength * mixed_gates(torch.randn_like(arguments["g"]))
    checked(arguments | {"q": q, "k": k, "v": v, "g": g, "beta": beta})


@in_kernel
@pytest.mark.parametrize("beta", [0.1, 1.0, 2.0])
def test_one_random_key_repeated(target, beta):
    arguments = one_sequence(target, 256)
    arguments["k"][:] = arguments["k"][:, :1].clone()
    arguments["g"].fill_(-1e-3)
    arguments["beta"].fill_(beta)
    arguments["initial_state"].zero_()
    checked(arguments, limit=6e-2 if beta > 1 else LIMIT)


@in_kernel
def test_no_neighbour_leaks_in(target):
    options = {"rows": (1, 80), "edges": (2, 30, 35, 77), "heads": (1, 2)}
    arguments = make_channel_chunk(target.device, **options)
    cotangents, poisoned = draw_cotangents(arguments), [0, 1, *range(30, 35), *range(77, 80)]
    with card_of(1):
        want = gradients_of(arguments, cotangents)
        for x in (*(arguments[name] for name in ("q", "k", "v", "g", "beta")), cotangents[0]):
            x[:, poisoned] = torch.nan
        got = gradients_of(arguments, cotangents)
    others = [*range(30), *range(35, 80)]
    assert_same_bits(*([x[:, others] for x in found.values()] for found in (got, want)))


@in_kernel
@pytest.mark.parametrize("layout", ["slice of a projection", "heads first"])
def test_strided_input_equals_dense(target, layout):
    arguments = make_channel_chunk(target.device, rows=(1, 19), edges=(0, 19))
    (d_output, d_final), restride = draw_cotangents(arguments), LAYOUTS[layout]
    want = gradients_of(arguments, (d_output, d_final))
    arguments |= {name: restride(arguments[name]) for name in ("q", "k", "v", "g", "beta")}
    assert_same_bits(gradients_of(arguments, (restride(d_output), d_final)), want)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(
            Variant(FP32, FP32, None, None, False, False, False, False),
            marks=pytest.mark.xfail(
                cutlass.__version__.startswith("4.9."),
                reason="CuTe DSL 4.9 spills 104 bytes here, where 64 are allowed",
                raises=AssertionError,
            ),
        ),
        Variant(BF16, BF16, FP32, FP32, False, True, True, False),
        Variant(BF16, BF16, FP32, FP32, True, True, True, True),
    ],
    ids=["plain", "layer", "bounded and grouped"],
)
def test_it_fits_spills_little_and_overlaps_its_products(variant, tmp_path):
    assert KNOWN_GPUS[90].shared_memory >= SMEM_BYTES
    checked_sass(compile_gradients, variant, 1, tmp_path, spilling=["gradients_kernel"])
