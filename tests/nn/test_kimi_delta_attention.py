"""`KimiDeltaAttention`: what differs from `GatedDeltaNet`, whose code it shares."""

import copy

import pytest
import torch

import gdn_ops
from gdn_ops.nn import KimiDeltaAttention
from tests.delta_rule import oracle
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import CUTE, INTERPRETER, TRITON, on
from tests.nn.support import (
    TINY,
    expected_layer,
    export_method,
    integers,
    make_layer,
    requests,
    tokens_for,
)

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
@pytest.mark.parametrize("is_hooked", [False, True])
def test_prefill_in_pieces_then_decode_equals_one_pass(options, is_hooked):
    layer = make_kda(**options)
    if is_hooked:
        layer.conv1d.register_forward_hook(lambda *_: None)
    x, pool, slots = (
        tokens_for(layer, 2, 23),
        layer.new_pool(5, k_contiguous=True),
        integers([3, 0]),
    )
    stored = {"start_positions": integers([2, 2]), "checkpoints": integers([[1, 7, 4]])}
    got = [
        layer.prefill(x[:, :2], pool, slots),
        layer.prefill(x[:, 2:20], pool, slots, **stored),
        layer.decode(x[:, 20], pool, slots)[:, None],
        layer.decode(x[:, 21:22], pool, slots),
        layer.decode(x[None, :, 22], pool, slots).transpose(0, 1),
    ]
    y, window, state = expected_layer(layer, x)
    assert_within(torch.cat(got, 1), y, LIMIT, per=1)
    assert_within(pool.conv[slots], window, LIMIT)
    assert_within(pool.recurrent[slots], state, LIMIT)
    assert_within(pool.recurrent[4:], expected_layer(layer, x[1:, :7])[2], LIMIT)
    assert not pool.recurrent[1:3].any()


def test_serving_refuses_gradients_under_the_layer_s_own_name():
    layer = make_kda()
    with pytest.raises(ValueError, match="x requires grad.*use KimiDeltaAttention.forward"):
        layer.decode(tokens_for(layer, 1).requires_grad_(), layer.new_pool(1), integers([0]))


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
    pool = layer.new_pool(2)
    pool.recurrent.normal_()
    before = copy.deepcopy([layer.state_dict(), pool.state_dict()])
    for served in (None, pool):
        gdn_ops.warmup(layer, served, workers=1, progress=False)
    assert_same_bits(layer.state_dict(), before[0])
    assert_same_bits(pool.state_dict(), before[1])
    assert all(x.grad is None for x in layer.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forward", "prefill", "decode"])
def test_it_compiles_and_exports_with_any_counts(method):
    layer = make_kda(lower_bound=-5.0)
    eager, arguments = getattr(layer, method), requests(layer, method, 21, 4, 6)
    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True, dynamic=True)

    def results(run):
        copies = copy.deepcopy(arguments)
        return [run(*copies), *([] if method == "forward" else copies[1].state_dict().values())]

    for traced in (compiled, export_method(layer, method).module()):
        assert_same_bits(results(traced), results(eager))


SLOWLY_INTERPRETED = pytest.param(*INTERPRETER.values, id="interpreter", marks=pytest.mark.slow)


def in_16_bits(target):
    """A layer with GLM's fp32 conv and bounded gate, and the edges of two sequences."""
    on_gpu = target.device == "cuda"
    sizes, dtype = ((256, 2, 2, 128, 128), torch.bfloat16) if on_gpu else (TINY, torch.float16)
    options = {"lower_bound": -5.0, "backend": target.backend}
    layer = make_kda(device=target.device, dtype=dtype, sizes=sizes, **options)
    layer.conv1d.float()
    layer.A_log.data.zero_()
    return layer, [0, 70, 150] if on_gpu else [0, 3, 20]


@on(SLOWLY_INTERPRETED, TRITON)
def test_the_kernels_train_a_16_bit_layer(target):
    layer, edges = in_16_bits(target)
    x, cotangent = tokens_for(layer, 2, 1, edges[-1])
    weights = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
    got, want = layer(x, integers(edges, x.device)), expected_layer(layer, x, edges, weights)[0]
    assert_within(got, want, 1.2e-2)
    got.backward(cotangent)
    want.backward(cotangent.double())
    for name, parameter in layer.named_parameters():
        assert_within(parameter.grad, weights[name].grad, 4e-2, name=name)


@on(SLOWLY_INTERPRETED, TRITON, CUTE)
def test_the_kernels_serve_a_16_bit_layer(target):
    """The first sequence is prefilled whole. The second leaves its last token to a decode."""
    layer, edges = in_16_bits(target)
    x, pool, slots = (
        tokens_for(layer, edges[-1]),
        layer.new_pool(3),
        integers([2, 0], target.device),
    )
    prompts = integers([*edges[:2], edges[2] - 1], x.device)
    got = [layer.prefill(x[:-1], pool, slots, prompts), layer.decode(x[-1:], pool, slots[1:])]
    y, _, state = expected_layer(layer, x[None], edges)
    assert_within(torch.cat(got), y[0], 1.2e-2)
    assert_within(pool.recurrent[slots], state, 1.2e-2)
