"""`torch.func` gives what plain autograd gives for each sample in turn."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.func import functional_call, functionalize, grad, jacrev, vjp, vmap

import gdn_ops
from gdn_ops._runtime import rehearsal
from gdn_ops._runtime.ops import Op
from gdn_ops.nn import GatedAttention
from tests.delta_rule import oracle
from tests.every_op.calls import arguments_of, for_cases, mutated_names, op_of, tensors_in
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import CUTE, REFERENCE, TRITON, on
from tests.nn.support import NARROW, TINY, expected_layer, integers, make_layer, tokens_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SAMPLES = 3


def with_gradients(function, inputs, by_transform):
    """The function's float results, and the gradients of a loss in which each element differs."""

    def loss(inputs):
        results = [x for x in tensors_in(function(**inputs)) if x.is_floating_point() and x.numel()]
        terms = (x * torch.arange(x.numel(), device=x.device).view(x.shape).cos() for x in results)
        return sum(x.sum() for x in terms), results

    if by_transform:
        gradients, results = grad(loss, has_aux=True)(inputs)
        return [*results, *gradients.values()]
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    total, results = loss(leaves)
    return [*results, *torch.autograd.grad(total, list(leaves.values()))]


def assert_maps(function, inputs, mapped, limit=0.0):
    """The samples lie along dimension 1, so that none is dense."""
    samples = [
        {name: x * (1 - n / 8) if name in mapped else x for name, x in inputs.items()}
        for n in range(SAMPLES)
    ]
    stacked = inputs | {name: torch.stack([x[name] for x in samples], 1) for name in mapped}
    dims = {name: 1 if name in mapped else None for name in inputs}
    got = vmap(lambda x: with_gradients(function, x, True), (dims,))(stacked)
    wants = zip(*(with_gradients(function, x, False) for x in samples), strict=True)
    for result, want in zip(got, wants, strict=True):
        assert result.dtype == want[0].dtype
        assert_within(result, torch.stack(want), limit, per=0)


@contextlib.contextmanager
def counted_calls():
    counts, run = collections.Counter(), Op._run_eagerly

    def counted(op, call):
        if not rehearsal.is_active():
            counts[op.name] += 1
        return run(op, call)

    with mock.patch.object(Op, "_run_eagerly", counted):
        yield counts


@pytest.mark.parametrize("device", DEVICES)
@for_cases("cpu", lambda case: case.differentiable)
def test_per_sample_gradients_of_every_op(case, device):
    arguments = arguments_of(case, device)
    inputs = {name: arguments.pop(name) for name in case.differentiable}
    # A GPU may split a larger batch otherwise.
    limit = 0.0 if device == "cpu" else 2**-8
    for mapped in (case.differentiable[:1], case.differentiable):
        assert_maps(lambda **x: op_of(case)(**x, **arguments), inputs, mapped, limit)


def dense_calls(device, backend):
    """By op: a function of dense inputs without parameters that train, and those inputs."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16

    def draw(*shape, dtype=dtype):
        return torch.randn(shape, device=device, dtype=dtype) / 4

    def function(name, **options):
        return lambda **inputs: getattr(gdn_ops, name)(**inputs, **options, backend=backend)

    q, k, v, weight = draw(2, 5, 1, 16), draw(2, 5, 1, 16), draw(2, 5, 2, 32), draw(32)
    g, beta = -draw(2, 5, 2, dtype=torch.float32).abs(), draw(2, 5, 2).sigmoid()
    rule = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    state = {"initial_state": draw(2, 2, 16, 32, dtype=torch.float32)}
    keyed = {"k": k, "beta": beta, "g_cumsum": g}
    lengths = integers([5, 3], device)
    calls = {
        "chunk_gated_delta_rule": ({"output_final_state": True}, rule | state),
        "recurrent_gated_delta_rule": ({}, rule),
        "gqa_attention": ({"key_lengths": lengths}, {"q": q, "k": k, "v": -k}),
        "chunk_gate_cumsum": ({}, {"g": g}),
        "wy_inverse": ({"chunk_size": 16}, keyed),
        "recompute_w_u": ({}, keyed | {"v": v, "A": draw(2, 5, 2, 16)}),
        "l2norm": ({}, {"x": weight}),
        "gated_rms_norm": ({"weight": weight}, {"x": v, "gate": -v}),
        "rms_norm": ({"weight": weight}, {"x": v, "residual": v * v}),
        "layer_norm": ({"bias": weight, "rowscale": draw(20)}, {"x": v}),
    }
    return {name: (function(name, **options), x) for name, (options, x) in calls.items()}


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("name", dense_calls("meta", "auto"))
def test_dense_samples_are_one_batch_in_both_passes(target, name):
    function, inputs = dense_calls(target.device, target.backend)[name]
    for mapped in (list(inputs)[:1], list(inputs)):
        with counted_calls() as counts, mock.patch("gdn_ops._runtime.replay.DEVICE_TYPES", ()):
            assert_maps(function, inputs, mapped, 1e-6 if target.device == "cpu" else 2**-8)
        assert list(counts.values()) == [1 + SAMPLES] * 2  # of which SAMPLES for the comparison


@pytest.mark.parametrize("name", dense_calls("meta", "auto"))
def test_fake_cuda_tensors_are_mapped(name):
    with FakeTensorMode():
        function, inputs = dense_calls("cuda", "auto")[name]
        stacked = {name: torch.stack([x] * SAMPLES) for name, x in inputs.items()}
        got = vmap(lambda x: tensors_in(function(**x)))(stacked)
        wants = tensors_in(function(**inputs))
    assert [x.shape for x in got] == [(SAMPLES, *x.shape) for x in wants]


def test_jacobians_of_the_delta_rule(target):
    _, inputs = dense_calls(target.device, target.backend)["chunk_gated_delta_rule"]
    q, k, v, g, beta, state = (x[:1].float() for x in inputs.values())

    def ours(g, beta):
        options = {"initial_state": state, "backend": target.backend}
        return gdn_ops.chunk_gated_delta_rule(q, k, v, g, beta, **options)[0][0, -1, :, 0]

    def exact(g, beta):
        return oracle.delta_rule(q, k, v, g, beta, None, state)[0][0, -1, :, 0]

    wants = torch.autograd.functional.jacobian(exact, (g.double(), beta.double()))
    for got, want in zip(jacrev(ours, (0, 1))(g, beta), wants, strict=True):
        assert_within(got, want, 8e-5)


@on(REFERENCE, TRITON, CUTE)
@pytest.mark.parametrize("edges", [None, [0, 2, 7]])
def test_per_sample_gradients_of_the_layer(target, edges):
    on_cpu = target.device == "cpu"
    dtype, sizes, limit = (torch.float32, TINY, 8e-5) if on_cpu else (torch.bfloat16, NARROW, 6e-2)
    layer = make_layer(target.device, dtype, sizes, backend=target.backend)
    samples, weights = tokens_for(layer, SAMPLES, 1, 7), dict(layer.named_parameters())
    cu_seqlens = edges and integers(edges, target.device)

    def loss(weights, x):
        return functional_call(layer, weights, (x, cu_seqlens)).float().square().sum()

    got = vmap(grad(loss), (None, 0))(weights, samples)
    exact = {name: x.detach().double().requires_grad_() for name, x in weights.items()}
    for n, x in enumerate(samples):
        total = expected_layer(layer, x, edges, exact)[0].square().sum()
        for name, want in zip(exact, torch.autograd.grad(total, list(exact.values())), strict=True):
            assert_within(got[name][n], want, limit, name=name)


def test_per_sample_gradients_of_the_attention_layer():
    layer, angles = GatedAttention(24, 2, 1, 16), torch.randn(5, 4).repeat(1, 2)

    def function(x, **weights):
        return functional_call(layer, weights, (x, angles.cos(), angles.sin()))

    inputs = {"x": torch.randn(1, 5, 24), **dict(layer.named_parameters())}
    assert_maps(function, inputs, ["x"], 1e-5)


def test_an_ensemble_trains_through_vmap():
    layers = [make_layer() for _ in range(2)]
    weights, _ = torch.func.stack_module_state(layers)
    x = tokens_for(layers[0], 2, 5)
    vmap(lambda weights: functional_call(layers[0], weights, x))(weights).square().sum().backward()
    for n, layer in enumerate(layers):
        layer(x).square().sum().backward()
        for name, want in layer.named_parameters():
            assert_within(weights[name].grad[n], want.grad, 1e-5, name=name)


def test_transforms_nest_in_any_order():
    x, weight = torch.randn(2, 3, 4, 6, 8), torch.randn(8, 2)

    def ours(x):
        return gdn_ops.causal_conv1d(x, weight)[0]

    want = with_gradients(lambda x: ours(x.flatten(0, 2)).view(x.shape), {"x": x}, False)
    for nested in (vmap(vmap(ours)), functionalize(vmap(vmap(ours)))):
        with counted_calls() as counts:
            got = with_gradients(lambda x, nested=nested: nested(x), {"x": x}, True)
        torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-6)
        assert list(counts.values()) == [1, 1]


def test_each_sample_may_have_its_own_boundaries():
    layer, edges = make_layer(), [[0, 1, 6], [0, 4, 5]]
    x = tokens_for(layer, 1, 6).requires_grad_()
    got = vmap(grad(lambda x, edges: layer(x, edges).sum()), (None, 0))(x, integers(edges))
    for dx, each in zip(got, edges, strict=True):
        assert_within(dx, torch.autograd.grad(expected_layer(layer, x, each)[0].sum(), x)[0], 4e-5)
    with pytest.raises(ValueError, match="cu_seqlens"):
        vmap(lambda edges: layer(x, edges))(integers([[0, 1, 6], [0, 5, 4]]))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(randomness):
    def dropped(x):
        options = {"dropout_p": 0.5, "prenorm": True, "return_dropout_mask": True}
        _, summed, kept, _ = gdn_ops.rms_norm(x, **options)
        return summed.sum(), kept

    dx, kept = vmap(grad(dropped, has_aux=True), randomness=randomness)(torch.ones(2, 4, 64))
    assert_same_bits(dx, 2.0 * kept)
    assert torch.equal(*kept) == (randomness == "same")


@pytest.mark.parametrize("device", DEVICES)
def test_per_sample_gradients_compile(device):
    layer = make_layer(device)
    weights = {name: x.detach() for name, x in layer.named_parameters()}
    each = vmap(grad(lambda w, x: functional_call(layer, w, x).square().sum()), (None, 0))
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled, x = torch.compile(each, backend=backend, fullgraph=True), tokens_for(layer, 2, 1, 5)
    got, wants = compiled(weights, x), each(weights, x)
    for name, want in wants.items():
        assert_within(got[name], want, 8e-5, name=name)


def test_compiled_transforms_take_dynamic_shapes():
    each = vmap(grad(lambda x: gdn_ops.l2norm(x)[..., 0].sum()))
    compiled = torch.compile(each, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (torch.randn(3, 5, 8), torch.randn(4, 7, 8)):
        assert_same_bits(compiled(x), each(x))


def test_a_pullback_is_replayed_after_its_transform_has_returned():
    x, dy = torch.randn(2, 2, 64)
    with logged_launches() as log, torch.no_grad():
        calls = [log.call(vjp(gdn_ops.l2norm, x)[1], dy) for _ in range(3)]
    assert [was_replay for was_replay, _, _ in calls] == [False, True, True]
    assert calls[0][2] == calls[2][2]


def test_a_backward_that_is_recorded_leaves_the_graph_of_its_cotangents_alone():
    function, inputs = dense_calls("cpu", "auto")["chunk_gated_delta_rule"]
    factor, v = torch.ones((), requires_grad=True), inputs["v"].requires_grad_()
    results = function(**inputs)
    torch.autograd.grad(results, v, [factor * x.detach() for x in results], create_graph=True)
    assert factor.grad is None


def test_second_derivatives_are_refused():
    first = grad(lambda x: gdn_ops.l2norm(x)[0])
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad(lambda x: first(x).sum())(torch.randn(8))
    with pytest.raises(NotImplementedError, match="forward.mode AD"):
        torch.func.hessian(lambda x: gdn_ops.l2norm(x)[0])(torch.randn(8))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2,), r"got \[\]"), ((2, 3, 8), r"got \[3, 8\]"), ((0, 1, 3, 8), "mapped size of 0")],
)
def test_errors_speak_of_one_sample(shape, message):
    with pytest.raises(ValueError, match=message):
        vmap(lambda x: gdn_ops.causal_conv1d(x, torch.ones(8, 4))[0])(torch.ones(shape))


@for_cases("cpu", mutated_names)
def test_an_op_that_writes_a_pool_refuses_to_be_mapped(case):
    arguments = arguments_of(case, "cpu")
    name, first = next(iter(arguments.items()))
    with pytest.raises(NotImplementedError, match=f"{name} is mapped by vmap, but .* a pool"):
        vmap(lambda x: op_of(case)(**arguments | {name: x}))(first[None])
    for pool in mutated_names(case):
        assert_same_bits(arguments[pool], arguments_of(case, "cpu")[pool])
