"""`KimiDeltaAttention`: what differs from `GatedDeltaNet`, whose code it shares."""

import copy

import pytest
import torch

import gdn_ops
from gdn_ops.nn import KimiDeltaAttention
from tests.delta_rule import oracle
from tests.harness.compare import assert_same_bits, assert_within
from tests.nn.support import TINY, expected_layer, integers, make_layer, tokens_for

LIMIT = 2e-5
EDGES = [0, 2, 2, 21]
either_gate = pytest.mark.parametrize(
    "options",
    [{"gate_rank": 8}, {"gate_rank": None, "lower_bound": -5.0, "beta_scale": 2.0}],
    ids=["softplus", "bounded"],
)


def make_kda(**options):
    return make_layer(cls=KimiDeltaAttention, **{"gate_rank": 8} | options)


@either_gate
@pytest.mark.parametrize("is_hooked", [False, True])
def test_forward_and_gradients_of_packed_sequences(options, is_hooked):
    layer = make_kda(**options)
    if is_hooked:
        layer.conv1d.register_forward_hook(lambda *_: None)
    x, cotangent = tokens_for(layer, 2, 1, EDGES[-1])
    weights = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
    got, want = layer(x, integers(EDGES)), expected_layer(layer, x, EDGES, weights)[0]
    assert_within(got, want, LIMIT)
    got.backward(cotangent)
    want.backward(cotangent.double())
    for name, parameter in layer.named_parameters():
        assert_within(parameter.grad, weights[name].grad, 10 * LIMIT, name=name)


@either_gate
def test_a_new_layer_s_channels_remember_from_one_to_a_thousand_tokens(options):
    layer = KimiDeltaAttention(*TINY, **options)
    assert layer.dt_bias.shape == (2 * 16,)
    raw = torch.zeros(2, 16)
    g = oracle.channel_log_decay(raw, layer.A_log, layer.dt_bias, layer.lower_bound)
    assert -1.61 < g.min() < 10 * g.max() and g.max() < -0.99e-3


@pytest.mark.parametrize(
    "name, value, error",
    [
        ("gate_rank", 0, ValueError),
        ("gate_rank", 8.0, TypeError),
        ("lower_bound", 0.0, ValueError),
        ("lower_bound", -torch.inf, ValueError),
    ],
)
def test_bad_arguments_are_named(name, value, error):
    with pytest.raises(error, match=rf"^{name} .*got"):
        KimiDeltaAttention(*TINY, **{name: value})


def test_warmup_changes_nothing():
    layer = make_kda()
    before = copy.deepcopy(layer.state_dict())
    gdn_ops.warmup(layer, workers=1, progress=False)
    assert_same_bits(layer.state_dict(), before)
    assert all(x.grad is None for x in layer.parameters())


@pytest.mark.slow
def test_forward_compiles_and_exports_with_any_token_count():
    layer = make_kda(lower_bound=-5.0)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    shapes = [{1: torch.export.Dim("tokens")}]
    exported = torch.export.export(layer, (tokens_for(layer, 2, 9),), dynamic_shapes=shapes)
    x = tokens_for(layer, 2, 21)
    for traced in (compiled, exported.module()):
        assert_same_bits(traced(x), layer(x))
