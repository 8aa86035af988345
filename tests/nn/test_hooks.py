"""Whatever is attached to `conv1d` or `norm` takes effect in every method."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from gdn_ops.nn import GatedRMSNorm
from gdn_ops.nn.unfused import convolve_with
from tests.conv.oracle import convolve
from tests.harness.compare import assert_within
from tests.harness.targets import REFERENCE, TRITON, on
from tests.nn.support import expected_layer, integers, make_layer, tokens_for

LIMIT = 2e-4


class Doubled(nn.Module):
    """A wrapper that exposes its module's weight, as PEFT's do."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, *inputs):
        return 2 * self.base(*inputs)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


def replace_forward(layer, name):
    module = getattr(layer, name)
    module.forward = lambda *inputs: 2 * type(module).forward(module, *inputs)


# Each has the effect of doubling the module's weight.
DOUBLINGS = {
    "hook": lambda layer, name: getattr(layer, name).register_forward_hook(lambda *x: 2 * x[2]),
    "wrapper": lambda layer, name: setattr(layer, name, Doubled(getattr(layer, name))),
    "forward": replace_forward,
    "parametrization": lambda layer, name: parametrize.register_parametrization(
        getattr(layer, name), "weight", Twice()
    ),
}


def doubled(target, how, name):
    """A layer with that attachment, and a plain one that should equal it."""
    layer = make_layer(target.device, backend=target.backend, beta_scale=2.0)
    plain = copy.deepcopy(layer)
    getattr(plain, name).weight.data *= 2
    DOUBLINGS[how](layer, name)
    return layer, plain


def served(layer, x, ring_size):
    """The outputs for `[1, 12, E]`, by way of every serving method."""

    def ints(*values):
        return integers(values, x.device)

    pool, slots = layer.new_pool(3, ring_size=ring_size), ints(-1, 2)
    pool.conv.fill_(torch.nan)
    packed = layer.prefill(x[:, [9, 0, 1, 2]], pool, ints(-1, 1), ints(0, 1, 4), slots < 5)
    outputs = [packed[:, 1:], layer.prefill(x[:, 3:5], pool, slots[1:], sources=ints(1))]
    padded = x.expand(2, -1, -1)
    outputs += [layer.decode(padded[:, 5:6], pool, slots)[1:]]
    if ring_size:
        y = layer.verify(padded[:, [6, 7, 0]], pool, slots)
        assert not y[0].any() and layer.accept(pool, slots, ints(2, 2)).tolist() == [0, 2]
        outputs += [y[1:, :2]]
    for t in range(8 if ring_size else 6, 12):
        outputs += [layer.decode(x[:, [t, t]], pool, slots)[:, 1:]]
    return torch.cat(outputs, 1)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("name", ["conv1d", "norm"])
@pytest.mark.parametrize("how", DOUBLINGS)
def test_an_attachment_takes_effect_everywhere(target, how, name):
    layer, plain = doubled(target, how, name)
    x, edges = tokens_for(layer, 1, 12), [0, 2, 2, 12]
    want = expected_layer(plain, x)[0]
    assert_within(layer(x), want, LIMIT)
    packed = layer(x, integers(edges, target.device))
    assert_within(packed, expected_layer(plain, x, edges)[0], LIMIT)
    for ring_size in (None, 4):
        assert_within(served(layer, x, ring_size), want, LIMIT)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("name", ["conv1d", "norm"])
def test_gradients_pass_through_a_wrapper_in_one_graph(target, name):
    layer, plain = doubled(target, "wrapper", name)
    x, edges = tokens_for(layer, 1, 9), integers([0, 4, 9], target.device)
    torch.compile(layer, backend="aot_eager", fullgraph=True)(x, edges).square().sum().backward()
    plain(x, edges).square().sum().backward()
    assert_within(getattr(layer, name).weight.grad, 2 * getattr(plain, name).weight.grad, LIMIT)
    assert_within(layer.in_proj_qkv.weight.grad, plain.in_proj_qkv.weight.grad, LIMIT)


@pytest.mark.parametrize("register", ["forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_runs(register):
    layer, seen = make_layer(), []
    for module in (layer.conv1d, layer.norm):
        getattr(module, f"register_{register}_hook")(lambda module, *_: seen.append(type(module)))
    layer(tokens_for(layer, 1, 3)).sum().backward()
    assert len(seen) == 2 and set(seen) == {nn.Conv1d, GatedRMSNorm}


@on(REFERENCE, TRITON)
def test_a_conv_bias_is_used(target):
    layer = make_layer(target.device, backend=target.backend)
    layer.conv1d.bias = nn.Parameter(torch.randn(layer.conv_channels, device=target.device))
    x = tokens_for(layer, 1, 12)
    want = expected_layer(layer, x)[0]
    for y in (layer(x), served(layer, x, None), served(layer, x, 4)):
        assert_within(y, want, LIMIT)


@pytest.mark.parametrize("padding", [0, 2])
def test_a_called_conv_keeps_sequences_and_unowned_tokens_apart(padding):
    conv, edges = nn.Conv1d(4, 4, 3, groups=4, padding=padding), [1, 2, 2, 7]
    x, history = torch.randn(1, 9, 4), torch.randn(3, 4, 3)
    x[0, [0, 7]] = torch.nan
    y = convolve_with(conv, x, history, integers(edges))
    want, _ = convolve(x, conv.weight[:, 0], conv.bias, history, edges, "none")
    assert_within(y, want, 1e-6)
    assert torch.autograd.grad(y.sum(), conv.weight)[0].isfinite().all()


def test_what_cannot_take_effect_is_refused():
    layer, slots = make_layer(), integers([0])
    pool = layer.new_pool(1, state_dtype=torch.bfloat16)
    layer.conv1d.register_forward_hook(lambda *x: x[2][..., 1:])
    with pytest.raises(ValueError, match="stochastic_rounding must be False while conv1d or norm"):
        layer.decode(tokens_for(layer, 1), pool, slots, stochastic_rounding=True)
    with pytest.raises(ValueError, match="conv1d must be a depthwise conv of 4 adjacent taps"):
        layer.prefill(tokens_for(layer, 1, 3), pool, slots)
    assert not pool.conv.any()
