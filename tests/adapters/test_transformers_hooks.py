"""Whatever is put on a patched mixer's conv or norm takes effect, on every path.

Each change doubles or shifts what its module gives, so that the oracle is the stock model with
other weights: the stock mixer itself never calls its conv.
"""

import copy

import pytest
import torch
from torch.nn.utils import parametrize

from tests.adapters.transformers_models import (
    GRADIENT_LIMIT,
    LIMIT,
    draw_tokens,
    logits_and_gradients,
    one_by_one,
    ops_called,
    packing_marks,
    patch,
    stock_and_patched,
    stock_model,
    transformers,
)
from tests.harness.compare import assert_within

ROWS = [[2, 7], [1, 5, 3]]


class Twice(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def by_hook(module):
    module.register_forward_hook(lambda _, inputs, output: 2 * output)


def by_parametrization(module):
    parametrize.register_parametrization(module, "weight", Twice())


def by_subclass(module):
    class Doubled(type(module)):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    module.__class__ = Doubled


def by_new_forward(module):
    forward = module.forward
    module.forward = lambda *inputs: 2 * forward(*inputs)


def by_accelerate(module):
    hooks = pytest.importorskip("accelerate.hooks")

    class Double(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    hooks.add_hook_to_module(module, Double(), append=True)


def doubled(family, name, change):
    stock, patched = stock_and_patched(family)
    change(patched.model.layers[0].linear_attn.get_submodule(name))
    stock.model.layers[0].linear_attn.get_submodule(name).weight.data *= 2
    return stock, patched


@torch.no_grad()
def assert_alike_on_every_path(patched, stock):
    ids, cache = draw_tokens(2, 9), transformers.DynamicCache(config=stock.config)
    want = stock(ids).logits
    assert_within(patched(ids, use_cache=False).logits, want, LIMIT, per=1)
    got = [patched(x, past_key_values=cache).logits for x in ids.split([2, 1, 4, 1, 1], 1)]
    assert_within(torch.cat(got, 1), want, LIMIT, per=1)
    got = patched(ids, **packing_marks(ROWS)).logits
    assert_within(got, one_by_one(stock, ROWS)(ids).logits, LIMIT, per=1)


@pytest.mark.parametrize("name", ["conv1d", "norm"])
@pytest.mark.parametrize(
    "change", [by_hook, by_parametrization, by_subclass, by_new_forward, by_accelerate]
)
def test_a_change_takes_effect(change, name):
    stock, patched = doubled("qwen3_5", name, change)
    assert_alike_on_every_path(patched, stock)


@pytest.mark.parametrize("family, name", [("olmo_hybrid", "o_norm"), ("qwen3_next", "conv1d")])
def test_a_hook_takes_effect_in_the_other_layouts(family, name):
    stock, patched = doubled(family, name, by_hook)
    assert_alike_on_every_path(patched, stock)


@torch.no_grad()
def test_a_hook_takes_effect_on_a_cache_that_records_the_past():
    stock, patched = doubled("qwen3_5", "conv1d", by_hook)
    ids, cache = draw_tokens(2, 9), transformers.DynamicCache(config=stock.config)
    can_roll_back = hasattr(cache, "get_recurrent_states_to_keep")
    cache.activate_past_recording(**{"recurrent_states_to_keep": 3} if can_roll_back else {})
    got = [patched(x, past_key_values=cache).logits for x in ids.split([4, 5], 1)]
    assert_within(torch.cat(got, 1), stock(ids).logits, LIMIT, per=1)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_pass_through_a_hook(compiled):
    stock, patched = doubled("qwen3_5", "conv1d", by_hook)
    run = torch.compile(patched, backend="aot_eager", fullgraph=True) if compiled else patched
    ids, marks = draw_tokens(2, 9), {"seq_idx": packing_marks(ROWS)["seq_idx"]}
    got = logits_and_gradients(patched, run, input_ids=ids, **marks)
    want = logits_and_gradients(stock, one_by_one(stock, ROWS), input_ids=ids)
    want["model.layers.0.linear_attn.conv1d.weight"] *= 2
    for name in want:
        assert_within(got[name], want[name], GRADIENT_LIMIT, name=name)


def test_peft_trains_the_conv_and_a_copy_of_the_norm():
    peft = pytest.importorskip("peft")
    stock = stock_model("qwen3_5")
    channels = stock.model.layers[0].linear_attn.conv_dim
    config = peft.LoraConfig(
        target_modules=["layers.0.linear_attn.conv1d"],
        modules_to_save=["layers.0.linear_attn.norm"],
        r=channels,  # PEFT wants a multiple of the conv's groups
        lora_alpha=channels,
        init_lora_weights=False,
    )
    patched = peft.get_peft_model(patch(copy.deepcopy(stock)), config)
    ours, theirs = patched.model.model.layers[0].linear_attn, stock.model.layers[0].linear_attn
    lora_A, lora_B = (x["default"].weight for x in (ours.conv1d.lora_A, ours.conv1d.lora_B))
    with torch.no_grad():
        # With only these entries, the adapter is a depthwise conv that the stock model can hold.
        lora_A.mul_(20 * torch.eye(channels)[..., None])
        theirs.conv1d.weight += lora_B * lora_A.diagonal().T[:, None]
        theirs.norm.weight.copy_(ours.norm.modules_to_save["default"].weight.mul_(2))
    assert_alike_on_every_path(patched, stock)

    ids = draw_tokens(2, 9)
    for model in (patched, stock):
        logits_and_gradients(model, input_ids=ids)
    want = theirs.conv1d.weight.grad
    assert_within(lora_A.grad.diagonal().T[:, None], lora_B * want, GRADIENT_LIMIT)
    got = ours.norm.modules_to_save["default"].weight.grad
    assert_within(got, theirs.norm.weight.grad, GRADIENT_LIMIT)


def test_offloading_keeps_the_fused_ops_and_works_beside_a_hook():
    accelerate = pytest.importorskip("accelerate")
    stock = stock_model("qwen3_5")
    patched = patch(accelerate.cpu_offload(copy.deepcopy(stock), "cpu"))

    def step():
        return patched.generate(draw_tokens(1, 3), max_new_tokens=2)

    for layer in patched.model.layers[::2]:
        assert "decode_step" in ops_called(step)
        by_hook(layer.linear_attn.norm)
    assert "decode_step" not in ops_called(step)
    for layer in stock.model.layers[::2]:
        by_hook(layer.linear_attn.norm)
    assert_alike_on_every_path(patched, stock)
