"""The functional token-by-token op against the fp64 recurrence."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gdn_ops
from tests.delta_rule import oracle
from tests.delta_rule.recurrent_support import (
    POOL_LAYOUTS,
    ROUNDING,
    STRIDED_LAYOUTS,
    make_recurrent,
)
from tests.harness.compare import assert_same_bits, assert_within


def expected(
    q, k, v, g, beta, scale=None, initial_state=None, cu_seqlens=None, A_log=None, dt_bias=None,
    output_final_state=False, l2norm_qk=False, sigmoid_beta=False, beta_scale=1.0,
):  # fmt: skip
    if l2norm_qk:
        q, k = oracle.unit_rows(q), oracle.unit_rows(k)
    if A_log is not None:
        g = oracle.log_decay(g, A_log, dt_bias)
    beta = beta_scale * (beta.double().sigmoid() if sigmoid_beta else beta.double())
    edges = None if cu_seqlens is None else cu_seqlens.tolist()
    return oracle.delta_rule(q, k, v, g, beta, scale, initial_state, edges)


def assert_is_right(target, arguments):
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    before = {name: x.clone() for name, x in tensors.items()}
    o, state = gdn_ops.recurrent_gated_delta_rule(**arguments, backend=target.backend)
    assert_same_bits(tensors, before)
    want_o, want_state = expected(**arguments)
    assert o.dtype == arguments["v"].dtype
    assert_within(o.flatten(0, 2), want_o.flatten(0, 2), ROUNDING[o.dtype], per=0, name="o")
    if arguments["output_final_state"]:
        assert state.dtype == torch.float32 and state.is_contiguous()
        assert_within(state.flatten(0, 1), want_state.flatten(0, 1), 1e-5, per=0, name="state")
    else:
        assert state is None


@pytest.mark.parametrize("layout", ["V", "K padded", *STRIDED_LAYOUTS])
def test_initial_state_of_any_layout(target, layout):
    assert_is_right(target, make_recurrent(target.device, layout=layout))


@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "state_dtype"),
    [
        ((2, 4), (128, 128), torch.bfloat16, torch.bfloat16),
        ((1, 3), (96, 192), torch.float16, torch.float32),
        ((1, 1), (256, 16), torch.float32, torch.float64),
    ],
    ids=str,
)
def test_head_sizes_and_dtypes(target, heads, dims, dtype, state_dtype):
    arguments = make_recurrent(
        target.device, (1, 3), heads, dims, dtype=dtype, pool_dtype=state_dtype
    )
    assert_is_right(target, arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 0.7, "beta_scale": 2.0},
        {"dt_bias": None},
        {"initial_state": None},
        {"output_final_state": False},
    ],
    ids=str,
)
def test_every_option_takes_effect(target, change):
    assert_is_right(target, make_recurrent(target.device) | change)


def test_gates_and_norms_made_by_the_caller(target):
    arguments = make_recurrent(target.device, rows=(1, 70))
    g = -torch.rand(1, 70, 2, device=target.device) * torch.tensor([0.01, 30]).to(target.device)
    g[0, 20] = -math.inf
    arguments |= {"g": g, "beta": 2 * arguments["beta"].sigmoid(), "k": arguments["k"] / 8}
    plain = {"A_log": None, "dt_bias": None, "l2norm_qk": False, "sigmoid_beta": False}
    assert_is_right(target, arguments | plain)


@pytest.mark.parametrize(
    "sizes", [{"rows": (2, 0)}, {"rows": (0, 3)}, {"rows": (1, 2), "edges": (0,)}], ids=str
)
def test_nothing_to_do(target, sizes):
    arguments = make_recurrent(target.device, **sizes)
    o, state = gdn_ops.recurrent_gated_delta_rule(**arguments, backend=target.backend)
    assert_same_bits(o, torch.zeros_like(arguments["v"]))
    assert_same_bits(state, arguments["initial_state"])


@given(
    lengths=st.lists(st.integers(0, 4), min_size=1, max_size=4),
    margins=st.tuples(st.integers(0, 2), st.integers(1, 6)),
    heads=st.sampled_from([(1, 1), (2, 4)]),
    layout=st.sampled_from(POOL_LAYOUTS),
)
def test_random_packed_batches(target, lengths, margins, heads, layout):
    edges = list(itertools.accumulate(lengths, initial=margins[0]))
    rows = (1, edges[-1] + margins[1])
    arguments = make_recurrent(target.device, rows, heads, (16, 16), layout, edges)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, edges[-1] :] = math.nan
    assert_is_right(target, arguments)


def test_gradients_reach_every_input(target):
    arguments = make_recurrent(target.device, (1, 6), dtype=torch.float32, edges=(0, 2, 5))
    arguments["A_log"].clamp_(max=0.0)
    names = ("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias")
    leaves = [arguments[name].requires_grad_() for name in names]
    results = gdn_ops.recurrent_gated_delta_rule(**arguments, backend=target.backend)
    weights = [torch.randn_like(result) for result in results]
    got = torch.autograd.grad(results, leaves, weights)
    want = torch.autograd.grad(expected(**arguments), leaves, [x.double() for x in weights])
    for name, got_one, want_one in zip(names, got, want, strict=True):
        assert_within(got_one, want_one, 1e-3, name=name)
