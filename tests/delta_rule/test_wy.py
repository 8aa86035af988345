"""The three WY stages and their gradients against fp64, alone and chained."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import gdn_ops
from tests.delta_rule import oracle, wy_oracle
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import INTERPRETER, REFERENCE, on

# A few roundings to the dtype; fp32 operands keep 16 bits on the tensor cores.
LIMITS = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 3e-5}
NAN = float("nan")


def draw(target, B, T, H=2, HV=4, K=32, V=48, dtype=torch.bfloat16):
    inputs = {
        "k": F.normalize(torch.randn(B, T, H, K), dim=-1).to(dtype),
        "v": torch.randn(B, T, HV, V).to(dtype),
        "beta": torch.rand(B, T, HV),
        "g": -torch.rand(B, T, HV) * torch.logspace(-2, 0, HV),
    }
    return {name: x.to(target.device) for name, x in inputs.items()}


def options_for(target, edges):
    cu_seqlens = None if edges is None else torch.tensor(edges, device=target.device).int()
    return {"cu_seqlens": cu_seqlens, "backend": target.backend}


def chain(target, k, v, beta, g, edges=None, size=64, out_dtype=None):
    options = options_for(target, edges)
    G = gdn_ops.chunk_gate_cumsum(g, chunk_size=size, **options)
    A = gdn_ops.wy_inverse(k, beta, G, chunk_size=size, out_dtype=out_dtype, **options)
    return *gdn_ops.recompute_w_u(k, v, beta, G, A, **options), G, A


def exact_chain(k, v, beta, g, edges=None, size=64):
    G = wy_oracle.gate_sums(g, edges, size)
    A = wy_oracle.inverse(k, beta, G, edges, size)
    return *wy_oracle.w_u(k, v, beta, G, A, edges), G, A


def with_gradients(function, inputs, incoming=None, dtype=None):
    """Results by position and gradients by name. Incoming gradients are the same in any dtype."""
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
    results = function(**leaves)
    results = results if isinstance(results, tuple) else (results,)
    if incoming is None:
        generator = torch.Generator().manual_seed(1)
        incoming = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    gradients = torch.autograd.grad(results[: len(incoming)], list(leaves.values()), incoming)
    return dict(enumerate(results)) | dict(zip(leaves, gradients, strict=True))


def assert_matches(function, exact_function, inputs, limit):
    got = with_gradients(function, inputs)
    for name, want in with_gradients(exact_function, inputs, dtype=torch.float64).items():
        assert_within(got[name], want, limit, per=2, name=str(name))
    return got


def assert_chain_matches(target, inputs, edges=None, size=64, limit=None, out_dtype=None):
    return assert_matches(
        lambda **leaves: chain(target, **leaves, edges=edges, size=size, out_dtype=out_dtype)[:2],
        lambda **leaves: exact_chain(**leaves, edges=edges, size=size)[:2],
        inputs,
        limit or LIMITS[inputs["k"].dtype],
    )


@pytest.mark.parametrize(
    "dtype, size, heads, dims",
    [
        (torch.bfloat16, 64, (2, 4), (32, 48)),
        (torch.bfloat16, 64, (1, 2), (128, 128)),
        (torch.bfloat16, 32, (1, 3), (96, 192)),
        (torch.bfloat16, 16, (1, 8), (16, 16)),
        (torch.float16, 64, (2, 2), (256, 80)),
        (torch.float16, 16, (3, 3), (64, 32)),
        (torch.float32, 64, (1, 2), (64, 256)),
        (torch.float32, 32, (2, 4), (32, 48)),
    ],
    ids=str,
)
def test_each_stage_alone(target, dtype, size, heads, dims):
    edges = [0, size + 3, size + 3, 2 * size + 3, 2 * size + 4]
    inputs, options = draw(target, 1, edges[-1], *heads, *dims, dtype), options_for(target, edges)
    sums = assert_matches(
        lambda g: gdn_ops.chunk_gate_cumsum(g, chunk_size=size, **options),
        lambda g: wy_oracle.gate_sums(g, edges, size),
        {"g": inputs.pop("g")},
        1e-6,
    )
    inputs["G"] = sums[0]
    inverse = assert_matches(
        lambda k, beta, G: gdn_ops.wy_inverse(k, beta, G, chunk_size=size, **options),
        lambda k, beta, G: wy_oracle.inverse(k, beta, G, edges, size),
        {name: inputs[name] for name in ("k", "beta", "G")},
        LIMITS[dtype],
    )
    mixed = assert_matches(
        lambda k, v, beta, G, A: gdn_ops.recompute_w_u(k, v, beta, G, A, **options),
        lambda k, v, beta, G, A: wy_oracle.w_u(k, v, beta, G, A, edges),
        inputs | {"A": torch.randn_like(inverse[0])},  # no triangular mask is applied
        LIMITS[dtype],
    )
    dtypes = [x.dtype for x in (sums[0], inverse[0], mixed[0], mixed[1])]
    assert dtypes == [torch.float32, dtype, dtype, dtype]


def test_dense_chain_is_deterministic(target):
    inputs = draw(target, 2, 70)
    assert_same_bits(assert_chain_matches(target, inputs), assert_chain_matches(target, inputs))


def test_w_and_u_advance_the_delta_rule(target):
    k, v, beta, g = draw(target, 1, 30, dtype=torch.float32).values()
    state = torch.randn(1, 4, 32, 48, device=target.device)
    w, u, G, _ = (x[0].transpose(0, 1) for x in chain(target, k, v, beta, g, [0, 30], 32))
    keys = k[0].repeat_interleave(2, 1).transpose(0, 1) * (G[:, -1:] - G).exp()[..., None]
    got = state * G[:, -1, None, None].exp() + keys.mT @ (u - w @ state)
    assert_within(got, oracle.delta_rule(k, k, v, g, beta, 1, state)[1], LIMITS[torch.float32])


def test_mixed_dtypes_under_autocast(target):
    inputs = draw(target, 1, 40, H=1, HV=1, K=16, V=16)
    inputs |= {name: inputs[name].bfloat16() for name in ("beta", "g")} | {"v": inputs["v"].half()}
    with torch.autocast(target.device, torch.bfloat16):
        got = assert_chain_matches(target, inputs, size=16, out_dtype=torch.float32)
    assert (got[0].dtype, got[1].dtype) == (torch.bfloat16, torch.float16)
    assert_within(got[1], exact_chain(**inputs, size=16)[1], LIMITS[torch.float16])


def test_gate_sums_of_many_heads(target):
    assert_matches(
        lambda g: gdn_ops.chunk_gate_cumsum(g, backend=target.backend),
        wy_oracle.gate_sums,
        {"g": -torch.rand(2, 70, 30, device=target.device)},
        1e-6,
    )


@pytest.mark.parametrize("gates", [(0, -0.1, -2, -8), (-12, -15, -20, -30)], ids=str)
def test_strong_gates_keep_every_gradient(target, gates):
    inputs = draw(target, 1, 65)
    inputs["g"][:] = torch.tensor(gates)
    # A single token's w is too small a sample for the usual limit.
    assert_chain_matches(target, inputs, [0, 65], limit=2e-2)


@pytest.mark.parametrize("huge", [-1e4, -float("inf")])
def test_huge_gates_do_not_swamp_later_ones(target, huge):
    inputs = draw(target, 1, 64)
    inputs["g"][:, :32], inputs["g"][:, 32:] = huge, -0.01
    got = with_gradients(lambda **leaves: chain(target, **leaves, edges=[0, 64]), inputs)
    assert all(x.isfinite().all() for x in got.values())
    assert not got["g"][:, :32].any()
    assert (got[2][0, 63] - got[2][0, 31]).exp().tolist() == pytest.approx([0.726] * 4, abs=1e-3)


@pytest.mark.parametrize("beta", [1.0, 2.0])
def test_the_inverse_of_one_repeated_key_is_exact(target, beta):
    inputs = draw(target, 1, 128)
    inputs["k"][:] = torch.eye(32)[0]
    inputs["beta"][:], inputs["g"][:] = beta, 0.0
    got = chain(target, **inputs, edges=[0, 128])[3]
    assert_same_bits(got.double(), exact_chain(**inputs)[3])


@pytest.mark.parametrize("beta, out_dtype", [(0.8, None), (1.0, None), (2.0, torch.float32)])
def test_one_random_key_repeated(target, beta, out_dtype):
    inputs = draw(target, 1, 64)
    inputs["k"][:] = inputs["k"][:, :1].clone()
    inputs["beta"][:], inputs["g"][:] = beta, -1e-3
    assert_chain_matches(target, inputs, [0, 64], limit=6e-2, out_dtype=out_dtype)


@pytest.mark.parametrize("poisoned", [slice(0, 40), slice(40, 100)], ids=["before", "after"])
def test_nan_stays_in_its_sequence(target, poisoned):
    inputs, clean = draw(target, 1, 100), torch.ones(100, dtype=torch.bool)
    clean[poisoned] = False

    def of_clean_sequence():
        got = with_gradients(lambda **leaves: chain(target, **leaves, edges=[0, 40, 100]), inputs)
        return [x[:, clean] for x in got.values()]

    before = of_clean_sequence()
    for x in inputs.values():
        x[:, poisoned] = NAN
    assert_same_bits(of_clean_sequence(), before)


def test_columns_of_A_beyond_a_partial_chunk_are_not_read(target):
    inputs, options = draw(target, 1, 40), options_for(target, [0, 40])
    inputs["g_cumsum"], inputs["A"] = chain(target, **inputs, edges=[0, 40])[2:]
    del inputs["g"]

    def mix(**leaves):
        return gdn_ops.recompute_w_u(**leaves, **options)

    before = with_gradients(mix, inputs)
    inputs["A"][..., 40:] = NAN
    assert_same_bits(with_gradients(mix, inputs), before)


@pytest.mark.parametrize("edges", [[70, 140, 170], [0, 0], [0]], ids=str)
def test_rows_that_no_sequence_owns_are_zero(target, edges):
    inputs = draw(target, 1, 256)
    unowned = (torch.arange(256) < edges[0]) | (torch.arange(256) >= edges[-1])
    for x in inputs.values():
        x[:, unowned] = NAN
    got = with_gradients(lambda **leaves: chain(target, **leaves, edges=edges), inputs)
    assert all(x.isfinite().all() and not x[:, unowned].any() for x in got.values())


@pytest.mark.parametrize("B, T, edges", [(0, 5, None), (2, 0, None), (1, 0, [0, 0])])
def test_no_tokens(target, B, T, edges):
    got = with_gradients(lambda **leaves: chain(target, **leaves, edges=edges), draw(target, B, T))
    shapes = [got[n].shape for n in range(4)]
    assert shapes == [(B, T, 4, 32), (B, T, 4, 48), (B, T, 4), (B, T, 4, 64)]


LAYOUTS = {
    "slice of a projection": lambda x: F.pad(x, (8, 8, 1, 1), value=NAN)[..., 1:-1, 8:-8],
    "unaligned slice": lambda x: F.pad(x, (3, 2), value=NAN)[..., 3:-2],
    "every other element": lambda x: torch.stack([x, x * NAN], -1)[..., 0],
    "heads before tokens": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_and_gradients_equal_dense_ones(target, layout):
    inputs = draw(target, 2, 20)
    results = chain(target, **inputs)

    def everything(arrange):
        def stages(k, v, beta, g, G, A):
            return (
                *gdn_ops.recompute_w_u(k, v, beta, G, A, backend=target.backend),
                gdn_ops.chunk_gate_cumsum(g, backend=target.backend),
                gdn_ops.wy_inverse(k, beta, G, backend=target.backend),
            )

        tensors = inputs | {"G": results[2], "A": results[3]}
        arranged = {name: arrange(x) for name, x in tensors.items()}
        return with_gradients(stages, arranged, [arrange(x) for x in results])

    dense = everything(lambda x: LAYOUTS[layout](x).contiguous())
    assert_same_bits(everything(LAYOUTS[layout]), dense)


def test_boundaries_edited_in_place_take_effect(target):
    g = torch.full((1, 256, 4), -1.0, device=target.device)
    cu_seqlens = torch.tensor([0, 64, 256], device=target.device)
    for boundary, at_200 in ((64, -9), (200, -1)):
        cu_seqlens[1] = boundary
        sums = gdn_ops.chunk_gate_cumsum(g, cu_seqlens=cu_seqlens, backend=target.backend)
        assert sums[0, 200].tolist() == [at_200] * 4


@settings(max_examples=6)
@given(
    lengths=st.lists(st.integers(0, 3) | st.integers(14, 34), max_size=3),
    margins=st.tuples(st.integers(0, 3), st.integers(0, 20)),
)
def test_random_packings(target, lengths, margins):
    edges = list(itertools.accumulate([*lengths, 20], initial=margins[0]))
    inputs = draw(target, 1, edges[-1] + margins[1], 1, 2, 16, 16, torch.float32)
    assert_chain_matches(target, inputs, edges, size=16)


@on(REFERENCE, INTERPRETER)
@settings(max_examples=5)
@given(
    H=st.integers(1, 2),
    group=st.integers(1, 8),
    dims=st.tuples(st.integers(1, 16), st.integers(1, 16)),
    size=st.sampled_from([16, 32, 64]),
)
def test_random_shapes(target, H, group, dims, size):
    inputs = draw(target, 1, 14, H, H * group, 16 * dims[0], 16 * dims[1], torch.float32)
    assert_chain_matches(target, inputs, size=size)
