"""`from_transformers` gives layers that serve what the model's own modules compute."""

import copy

import pytest
import torch

import gdn_ops
from gdn_ops.nn import GatedAttention, GatedDeltaNet, KimiDeltaAttention
from tests.adapters.transformers_models import (
    FAMILIES,
    KDA_FAMILIES,
    MIXERS_ALONE,
    draw_tokens,
    patch,
    stock_model,
)
from tests.harness.compare import assert_within
from tests.nn.support import integers

LIMIT = 2e-5


def modules_named(model, suffix):
    return [module for name, module in model.named_modules() if name.endswith(suffix)]


def observed(model, module):
    """The keywords that `module` gets and its output, in a call of the model on 11 tokens."""
    seen = {}

    def keep(_, arguments, keywords, output):
        seen.update(zip(("hidden_states", "position_embeddings"), arguments, strict=False))
        seen.update(keywords, output=output[0] if isinstance(output, tuple) else output)

    with module.register_forward_hook(keep, with_kwargs=True), torch.no_grad():
        model(draw_tokens(1, 11))
    return seen


@pytest.mark.parametrize("family", [*FAMILIES, *MIXERS_ALONE])
def test_a_mixer_serves_flat_tokens_as_the_model_s_own(family):
    model = stock_model(family)
    source = modules_named(model, "linear_attn")[0]
    layer, seen = GatedDeltaNet.from_transformers(source), observed(model, source)
    x, pool, slots = seen["hidden_states"][0], layer.new_pool(2), integers([1])
    y = torch.cat([layer.prefill(x[:10], pool, slots), layer.decode(x[10:], pool, slots)])
    assert_within(y, seen["output"][0], LIMIT)
    assert layer.A_log is source.A_log and layer._can_fuse()
    # A layer that is built by hand takes its weights.
    GatedDeltaNet(32, 2, 4, 16, 32).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("family", KDA_FAMILIES)
def test_a_kda_mixer_serves_flat_tokens_as_the_model_s_own(family):
    model = stock_model(family)
    source = modules_named(model, "self_attn")[0]
    layer, seen = KimiDeltaAttention.from_transformers(source), observed(model, source)
    x, pool, slots = seen["hidden_states"][0], layer.new_pool(2), integers([1])
    y = torch.cat([layer.prefill(x[:10], pool, slots), layer.decode(x[10:], pool, slots)])
    assert_within(y, seen["output"][0], LIMIT)
    assert layer.A_log.data_ptr() == source.forget_gate.A_log.data_ptr() and layer._can_fuse()
    gate_rank = None if family == "bailing_hybrid" else 16
    by_hand = KimiDeltaAttention(32, 2, 2, 16, 16, gate_rank=gate_rank)
    by_hand.load_state_dict(layer.state_dict())

    doubling_hook(source.forget_gate)
    with pytest.raises(ValueError, match="must compute what KimiDeltaAttention does"):
        KimiDeltaAttention.from_transformers(source)


def test_a_patched_bf16_kda_mixer_with_an_fp32_conv_converts():
    source = modules_named(patch(stock_model("glm5_next").bfloat16()), "self_attn")[0]
    source.conv1d.float()
    layer = KimiDeltaAttention.from_transformers(source)
    x = torch.randn(1, 5, 32).bfloat16()
    pool, slots = layer.new_pool(1), integers([0])
    gdn_ops.warmup(layer, pool, workers=1, progress=False)
    y = torch.cat([layer.prefill(x[:, :4], pool, slots), layer.decode(x[:, 4:], pool, slots)], 1)
    assert_within(y, source(x), 1e-2)


@pytest.mark.parametrize("family", [*FAMILIES, "lara_mini"])
def test_attention_serves_flat_tokens_as_the_model_s_own(family):
    model = stock_model(family)
    source = modules_named(model, "self_attn")[0]
    layer, seen = GatedAttention.from_transformers(source), observed(model, source)
    x, cache, slots = seen["hidden_states"][0], layer.new_cache(2, 16), integers([1])
    rotation = seen["position_embeddings"] or (None, None)

    def inputs(span):
        return x[span], *(None if part is None else part[0, span] for part in rotation)

    first = layer.prefill(*inputs(slice(10)), cache, slots, integers([0]))
    y = torch.cat([first, layer.decode(*inputs(slice(10, 11)), cache, slots, integers([10]))])
    assert_within(y, seen["output"][0], LIMIT)
    assert {id(x) for x in layer.parameters()} == {id(x) for x in source.parameters()}


@pytest.mark.parametrize("family", ["qwen3_next", "olmo_hybrid"])
def test_a_patched_bf16_model_in_training_converts_and_is_left_as_it_was(family):
    model = patch(stock_model(family, attention_dropout=0.5).bfloat16().train())
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for cls, name in ((GatedDeltaNet, "linear_attn"), (GatedAttention, "self_attn")):
        layer = cls.from_transformers(modules_named(model, name)[0])
        assert layer.backend == "auto" and layer.training
        assert {x.dtype for x in layer.parameters()} == {torch.bfloat16}
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def doubling_hook(module):
    module.register_forward_hook(lambda *x: 2 * x[2])


@pytest.mark.parametrize(
    ("family", "name", "index", "change", "message"),
    [
        ("qwen3_5", "linear_attn", 0, lambda x: doubling_hook(x.norm), "differs by 0.5 of"),
        ("qwen3_5", "linear_attn", 0, lambda x: x.to("meta"), "must have its weights loaded"),
        ("qwen3_next", "linear_attn", 0, lambda x: doubling_hook(x.in_proj_ba), "in_proj_ba must"),
        ("qwen3_5", "self_attn", 0, lambda x: setattr(x, "scaling", 1.0), "must compute what"),
        ("qwen4", "self_attn", 0, lambda x: None, "must have the submodules .*'indexer'"),
        ("lara_mini", "self_attn", 1, lambda x: None, "got a window of 4"),
    ],
)
def test_what_our_layers_cannot_equal_is_refused(family, name, index, change, message):
    source = modules_named(stock_model(family), name)[index]
    change(source)
    with pytest.raises(ValueError, match=message):
        (GatedAttention if name == "self_attn" else GatedDeltaNet).from_transformers(source)
