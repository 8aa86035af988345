"""Which models and modules `patch` takes, its options, its report, and `unpatch`."""

import copy
import importlib
import logging
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parametrize

from tests.adapters.transformers_models import (
    IMAGE_TOKEN,
    LIMIT,
    MIXERS_ALONE,
    assert_generates_alike,
    assert_same_results,
    cache_of,
    draw_tokens,
    left_padded,
    logits_and_gradients,
    new_model,
    one_by_one,
    ops_called,
    packing_marks,
    patch,
    stock_and_patched,
    stock_model,
    transformers,
)
from tests.harness.compare import assert_same_bits, assert_within

adapter = importlib.import_module("gdn_ops.adapters.transformers")
qwen = transformers.models.qwen3_5.modeling_qwen3_5
report, unpatch = adapter.report, adapter.unpatch
MIXERS = ["model.layers.0.linear_attn", "model.layers.2.linear_attn"]
PLE = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 64,
    "split_ngram_parts": 1,
    "eos_token_id": IMAGE_TOKEN,
}


@pytest.mark.parametrize(
    "family, sizes", [*((family, {}) for family in MIXERS_ALONE), ("qwen4_exp", PLE)]
)
def test_the_mixers_alone_are_patched_in_the_other_families(family, sizes):
    stock, patched = stock_and_patched(family, **sizes)
    mixers, attention, norms, unpatched = report(patched)
    assert len(mixers) == 2 and attention == norms == unpatched == []
    inputs = left_padded([9, 4])
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))
    assert_generates_alike(patched, stock, **inputs)
    assert "decode_step" in ops_called(lambda: patched.generate(**inputs, max_new_tokens=2))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen4", "lara_mini"])
def test_the_other_families_generate_with_a_static_cache(family):
    stock, patched = stock_and_patched(family)
    assert_generates_alike(patched, stock, **left_padded([9, 4]), cache_implementation="static")


@pytest.mark.slow
def test_an_image_in_the_prompt_of_qwen4():
    stock, patched = stock_and_patched("qwen4_multimodal")
    ids = draw_tokens(1, 10)
    ids[0, 2:6] = IMAGE_TOKEN
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        "pixel_values": torch.randn(16, 12),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    assert len(report(patched).mixers) == 2
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))
    assert_generates_alike(patched, stock, **inputs)


@pytest.mark.parametrize("mark", ["cu_seq_lens_q", "position_ids"])
@pytest.mark.parametrize("family", MIXERS_ALONE)
def test_the_other_families_keep_packed_samples_apart(family, mark):
    stock, patched = stock_and_patched(family)
    rows, ids = [[5, 1, 7]], draw_tokens(1, 13)
    marks = {mark: packing_marks(rows)[mark]}
    if "qwen_sparse_attention" in stock.config.layer_types:  # which reads no marks
        with pytest.raises(ValueError, match="need a model whose other layers gdn_ops knows"):
            patched(ids, **marks)
        return
    want = logits_and_gradients(stock, one_by_one(stock, rows), input_ids=ids)
    assert_same_results(logits_and_gradients(patched, input_ids=ids, **marks), want)


def test_what_the_attention_of_qwen4_cannot_keep_apart_is_refused():
    patched = patch(stock_model("qwen4"))
    with pytest.raises(ValueError, match="need a single row"):
        patched(draw_tokens(2, 4), seq_idx=packing_marks([[1, 3], [4]])["seq_idx"])
    cache = cache_of(patched(draw_tokens(1, 4), seq_idx=packing_marks([[1, 3]])["seq_idx"]))
    with pytest.raises(ValueError, match="cannot continue a cache that holds packed samples"):
        patched(draw_tokens(1, 1), torch.tensor([[0, 1, 1, 1, 1]]), past_key_values=cache)


def renamed(stock):
    """A class of another name and file, with the same code: as in the next model's release."""
    members = {name: x for name, x in vars(stock).items() if name in ("forward", "extra_repr")}
    return type(f"Next{stock.__name__}", stock.__bases__, members)


def next_model():
    model = stock_model("qwen3_5")
    for module in model.modules():
        if type(module).__name__.endswith(("TextModel", "DeltaNet", "Attention")):
            module.__class__ = renamed(type(module))
    return model


def test_an_unknown_model_has_its_mixers_patched_and_takes_no_packed_samples():
    stock, inputs = next_model(), left_padded([9, 4])
    patched = patch(copy.deepcopy(stock), parts=["mixers"])
    assert report(patched) == (MIXERS, [], [], [])
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))
    assert_generates_alike(patched, stock, **inputs)
    with pytest.raises(ValueError, match="other layers gdn_ops knows, got NextQwen3_5TextModel"):
        patched(draw_tokens(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]))


STOCK_FORWARD = qwen.Qwen3_5GatedDeltaNet.forward


def scaled(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return 1.01 * STOCK_FORWARD(self, hidden_states, cache, attention_mask)


def unmasked(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return STOCK_FORWARD(self, hidden_states, cache)


def forgetful(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    y = STOCK_FORWARD(self, hidden_states, cache, attention_mask)
    if cache is not None:
        cache.layers[self.layer_idx].recurrent_states[0].zero_()
    return y


def with_a_gain(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return self.gain * STOCK_FORWARD(self, hidden_states, cache, attention_mask)


def with_positions(self, hidden_states, position_embeddings, cache=None, attention_mask=None):
    return STOCK_FORWARD(self, hidden_states, cache, attention_mask)


@pytest.mark.parametrize(
    "forward, message",
    [
        (scaled, "its output must be within .* got a relative difference of 0.0099"),
        (unmasked, "its output must be within"),
        (forgetful, "its output with a cache must be within"),
        (with_a_gain, r"its forward must run on .* it also holds \['gain'\]"),
        (with_positions, "its forward must take .* got .*position_embeddings"),
    ],
)
def test_a_mixer_that_computes_something_else_is_refused_with_the_reason(forward, message):
    model = stock_model("qwen3_5")
    mixer = model.model.layers[2].linear_attn
    mixer.__class__ = type("Other", (torch.nn.Module,), {"forward": forward})
    mixer.gain = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=rf"{MIXERS[1]} \(Other\) cannot be patched: {message}"):
        patch(model)
    assert "gdn_ops" not in repr(model)


def test_a_layer_of_another_structure_is_named():
    mixer = stock_model("qwen3_5").model.layers[0].linear_attn
    del mixer.in_proj_a
    with pytest.raises(ValueError, match=r"whose 0 \(Qwen3_5GatedDeltaNet\) .* other parts"):
        patch(torch.nn.Sequential(mixer))


def test_a_users_own_mixer_is_kept_and_reported():
    class Own(qwen.Qwen3_5GatedDeltaNet):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    stock, ids = stock_model("qwen3_5"), draw_tokens(1, 4)
    stock.model.layers[2].linear_attn.__class__ = Own
    patched = patch(copy.deepcopy(stock))
    assert str(report(patched)).endswith(f"not patched are {MIXERS[1]}")
    assert_within(patched(ids).logits, stock(ids).logits, LIMIT)
    with pytest.raises(ValueError, match="need patched mixers, got a Own"):
        patched(ids, position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_patching_needs_no_weights_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        model = patch(new_model("qwen3_5").bfloat16())
    assert report(model).mixers == MIXERS
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_patching_runs_no_kernel_of_an_installed_fla():
    script = """
import importlib.machinery, sys, types

def needs_a_gpu(*args, **kwargs):
    raise AssertionError("fla's kernel ran")

for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    if parent := name.rpartition(".")[0]:
        setattr(sys.modules[parent], name.rpartition(".")[2], module)
module.chunk_gated_delta_rule = module.fused_recurrent_gated_delta_rule = needs_a_gpu

from gdn_ops.adapters.transformers import report
from tests.adapters.transformers_models import new_model, patch

assert len(report(patch(new_model("qwen3_5"))).mixers) == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


OPS = {"mixers": "chunk_gated_delta_rule", "attention": "gqa_attention", "norms": "rms_norm"}


@pytest.mark.parametrize("part", OPS)
def test_only_the_chosen_part_is_patched(part):
    stock, patched = stock_and_patched("qwen3_5")
    assert patch(patched, parts=[part]) is patched
    assert [name for name in OPS if getattr(report(patched), name)] == [part]
    inputs = left_padded([9, 4])
    assert ops_called(lambda: patched(**inputs)) & set(OPS.values()) == {OPS[part]}
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))
    assert_generates_alike(patched, stock, **inputs, cache_implementation="static")


def test_the_mixers_alone_take_packed_samples():
    stock, rows, ids = stock_model("qwen3_5"), [[2, 7], [5, 4]], draw_tokens(2, 9)
    patched = patch(copy.deepcopy(stock), parts=["mixers"])
    got = logits_and_gradients(patched, input_ids=ids, **packing_marks(rows))
    assert_same_results(got, logits_and_gradients(stock, one_by_one(stock, rows), input_ids=ids))


@pytest.mark.parametrize("part", OPS)
def test_the_backend_reaches_each_part(part):
    patched = patch(stock_model("qwen3_5"), parts=[part], backend="triton")
    with pytest.raises(ValueError, match="backend 'triton' needs CUDA tensors"):
        patched(draw_tokens(1, 3))


@torch.no_grad()
def test_the_backend_reaches_the_decode_step_and_a_pickle():
    patched = patch(stock_model("qwen3_5"), parts=["mixers"])
    cache = cache_of(patched(draw_tokens(1, 3)))
    twin = pickle.loads(pickle.dumps(patch(patched, parts=["mixers"], backend="cute")))
    with pytest.raises(ValueError, match="backend 'cute' needs CUDA tensors"):
        twin(draw_tokens(1, 1), past_key_values=cache)


@pytest.mark.parametrize(
    "family, options, error, message",
    [
        ("qwen3_5", {"backend": "cuda"}, ValueError, "backend must be one of .* got 'cuda'"),
        ("qwen3_5", {"parts": "mixers"}, TypeError, "parts must be a collection"),
        ("qwen3_5", {"parts": []}, ValueError, r"parts must be one or more of .* got \[\]"),
        ("qwen4_exp", {"parts": ["norms"]}, ValueError, r"\['mixers'\] for this .* \['norms'\]"),
    ],
)
def test_bad_options(family, options, error, message):
    with pytest.raises(error, match=message):
        patch(new_model(family), **options)


def test_the_report_is_logged(caplog):
    with caplog.at_level(logging.INFO, "gdn_ops"):
        model = patch(new_model("qwen3_5"))
    assert "On gdn_ops are mixers: 2, attention: 1, norms: 9" in caplog.messages
    assert report(model).attention == ["model.layers.1.self_attn"]


@pytest.mark.parametrize("name", ["Qwen35DeltaNet", "Qwen3NextDeltaNet", "OlmoDeltaNet"])
def test_the_mixins_are_where_pickles_of_the_first_release_look_for_them(name):
    assert pickle.loads(f"c{adapter.__name__}._delta_net\n{name}\n.".encode()).__name__ == name


def test_unpatch_restores_the_model():
    stock = stock_model("qwen3_5")
    model = copy.deepcopy(stock)
    assert unpatch(patch(model, backend="reference")) is model
    for got, want in zip(model.modules(), stock.modules(), strict=True):
        assert type(got) is type(want) and vars(got).keys() == vars(want).keys()
    assert report(model) == ([], [], [], MIXERS)


def test_unpatch_keeps_what_was_added_since():
    accelerate = pytest.importorskip("accelerate")
    stock, patched = stock_and_patched("qwen3_5")
    for model in (stock, patched):
        mixer = model.model.layers[0].linear_attn
        parametrize.register_parametrization(mixer, "A_log", torch.nn.Tanh())
    ids, model = draw_tokens(1, 5), unpatch(accelerate.cpu_offload(patched, "cpu"))
    assert not ops_called(lambda: model(ids))
    assert_same_bits(model(ids).logits, stock(ids).logits)
    assert report(patch(model)).mixers == MIXERS
    assert_within(model(ids).logits, stock(ids).logits, LIMIT)
