"""Patched models with a decay for each key channel against the stock ones, in fp32 by default."""

import copy
import importlib
import pickle

import pytest
import torch
from torch.nn.utils import parametrize

import gdn_ops
from gdn_ops.delta_rule import ops
from tests.adapters.test_transformers_export import assert_generates_as_stock
from tests.adapters.test_transformers_hooks import by_hook, by_new_forward, by_subclass
from tests.adapters.transformers_models import (
    IMAGE_TOKEN,
    KDA_FAMILIES,
    LIMIT,
    assert_generates_alike,
    assert_same_results,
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
from tests.core.test_arguments import Stages
from tests.harness.compare import assert_same_bits, assert_within, relative_error

adapter = importlib.import_module("gdn_ops.adapters.transformers")
slow = pytest.mark.slow
every_family = pytest.mark.parametrize("family", KDA_FAMILIES)
MIXERS = ["model.layers.0.self_attn", "model.layers.2.self_attn"]
ROWS = [[5, 1, 7]]


def first_mixer(model):
    return next(x for x in model.modules() if "forget_gate" in x._modules)


def takes_packed_samples(model):
    return "deepseek_sparse_attention" not in model.config.get_text_config().layer_types


@torch.no_grad()
def assert_alike_on_every_path(patched, stock):
    ids, cache = draw_tokens(1, 13), transformers.DynamicCache(config=stock.config)
    want = stock(ids).logits
    assert_within(patched(ids, use_cache=False).logits, want, LIMIT, per=1)
    pieces, models = ids.split([2, 1, 4, 1, 1, 1, 3], 1), [patched] * 4 + [stock] + [patched] * 2
    got = [m(x, past_key_values=cache).logits for m, x in zip(models, pieces, strict=True)]
    assert_within(torch.cat(got, 1), want, LIMIT, per=1)
    if takes_packed_samples(stock):
        got = patched(ids, **packing_marks(ROWS)).logits
        assert_within(got, one_by_one(stock, ROWS)(ids).logits, LIMIT, per=1)


@pytest.mark.parametrize(
    "family, options, lower_bound",
    [
        ("kimi_linear", {}, None),
        ("glm5_next", {}, -5),
        ("bailing_hybrid", {"kda_lower_bound": -3.0}, -3),
        pytest.param("glm5_next", {"linear_lower_bound": None}, None, marks=slow),
        pytest.param("bailing_hybrid", {"kda_safe_gate": False}, None, marks=slow),
    ],
)
def test_logits_gradients_and_generation(family, options, lower_bound):
    stock, patched = stock_and_patched(family, **options)
    inputs = left_padded([19, 5])
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))
    assert_generates_alike(patched, stock, **inputs)
    with Stages() as stages:
        patched.generate(**inputs, max_new_tokens=2)
    # The prefill's rule and the step's both get the raw gate.
    assert stages.given("lower_bound") == [lower_bound] * 2
    assert all(x is not None for x in stages.given("A_log"))


@slow
@every_family
def test_a_cache_is_continued_by_either_model(family):
    assert_alike_on_every_path(*stock_and_patched(family)[::-1])


@slow
@every_family
def test_padding_anywhere(family):
    stock, patched = stock_and_patched(family)
    mask = torch.tensor([[1, 1, 1, 1, 0, 0, 0], [0, 1, 1, 0, 0, 1, 1]])
    inputs = {"input_ids": draw_tokens(2, 7), "attention_mask": mask}
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))


@slow
@every_family
@pytest.mark.parametrize("how", [{"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_other_ways_to_generate(family, how):
    stock, patched = stock_and_patched(family)
    assert_generates_alike(patched, stock, **left_padded([9, 2, 5]), **how)


@slow
@torch.no_grad()
def test_a_cache_that_records_the_past_rolls_back():
    stock, patched = stock_and_patched("bailing_hybrid")
    ids, cache = draw_tokens(2, 9), transformers.DynamicCache(config=stock.config)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    drafts = torch.cat([ids[:, :7], draw_tokens(2, 2)], 1)
    got = [patched(drafts, past_key_values=cache).logits[:, :7]]
    cache.crop(-2)
    got.append(patched(ids[:, 7:], past_key_values=cache).logits)
    assert_within(torch.cat(got, 1), stock(ids).logits, LIMIT, per=1)


@every_family
@pytest.mark.parametrize(
    "mark", ["position_ids", *(pytest.param(x, marks=slow) for x in ("cu_seq_lens_q", "seq_idx"))]
)
def test_packed_samples_are_as_if_alone(family, mark):
    stock, patched = stock_and_patched(family)
    rows = ROWS if family == "glm5_next" else [*ROWS, [2, 11]]
    ids, marks = draw_tokens(len(rows), 13), {mark: packing_marks(rows)[mark]}
    if not takes_packed_samples(stock):
        with pytest.raises(ValueError, match="need a model whose other layers gdn_ops knows"):
            patched(ids, **marks)
        return
    want = logits_and_gradients(stock, one_by_one(stock, rows), input_ids=ids)
    assert_same_results(logits_and_gradients(patched, input_ids=ids, **marks), want)


@slow
def test_an_image_in_the_prompt_of_glm():
    stock, patched = stock_and_patched("glm5_next")
    ids = draw_tokens(1, 10)
    ids[0, 2:6] = IMAGE_TOKEN
    image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    got, want = (logits_and_gradients(x, input_ids=ids, **image) for x in (patched, stock))
    assert_same_results(got, want)


@slow
@every_family
def test_bf16_as_loaded_is_at_most_half_as_wrong_again_as_the_stock_model(family, tmp_path):
    """`from_pretrained` keeps some of the mixer's parameters in fp32."""
    model = patch(stock_model(family))
    model.save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    models = (patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float())
    ids = draw_tokens(2, 40)
    ours, theirs, exact = (logits_and_gradients(model, input_ids=ids) for model in models)
    for result in (ours, theirs, exact):
        names = sorted(result.keys() - {"logits"})
        result["gradients"] = torch.cat([result[name].flatten() for name in names])
    for name in ("logits", "gradients"):
        assert_within(ours[name], exact[name], 1.5 * relative_error(theirs[name], exact[name]))

    @torch.no_grad()
    def in_steps(model):
        cache = transformers.DynamicCache(config=stock.config)
        pieces = ids.split([32] + [1] * 8, 1)
        return torch.cat([model(x, past_key_values=cache).logits for x in pieces], 1)[:, 32:]

    ours, theirs, exact = map(in_steps, models)
    assert_within(ours, exact, 1.5 * relative_error(theirs, exact))


def by_parametrization(gate):
    parametrize.register_parametrization(gate, "A_log", torch.nn.Tanh())


@pytest.mark.parametrize(
    "name, change",
    [
        ("forget_gate", by_hook),
        pytest.param("forget_gate", by_subclass, marks=slow),
        pytest.param("forget_gate", by_new_forward, marks=slow),
        pytest.param("forget_gate", by_parametrization, marks=slow),
        pytest.param("forget_gate.f_b_proj", by_hook, marks=slow),
        pytest.param("o_norm", by_hook, marks=slow),
        pytest.param("conv1d", by_hook, marks=slow),
    ],
)
def test_a_change_takes_effect(name, change):
    stock = stock_model("kimi_linear")
    twin = copy.deepcopy(stock)
    change(first_mixer(twin).get_submodule(name))
    if name == "conv1d":  # which the stock mixer never calls
        first_mixer(stock).conv1d.weight.data *= 2
    else:
        change(first_mixer(stock).get_submodule(name))
    assert_alike_on_every_path(patch(twin), stock)


@slow
@every_family
@pytest.mark.parametrize("copied", [None, ["forget_gate"]], ids=["lora", "copied_gate"])
def test_peft(family, copied):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        targets = r".*layers\.[02]\.self_attn\." + ("" if copied else r"(forget_gate\.)?")
        options = {"modules_to_save": copied, "init_lora_weights": False}
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets + r"\w*proj", **options)
        )

    stock, ids = stock_model(family), draw_tokens(2, 9)
    patched, stock = patch(adapted(copy.deepcopy(stock))), adapted(stock)
    assert len(adapter.report(patched).mixers) == 2 and not adapter.report(patched).unpatched_mixers
    want = logits_and_gradients(stock, input_ids=ids)
    assert any("forget_gate" in name for name in want)
    assert_same_results(logits_and_gradients(patched, input_ids=ids), want)


@slow
def test_offloading_keeps_the_raw_gate():
    accelerate = pytest.importorskip("accelerate")
    stock = stock_model("kimi_linear")
    patched = patch(accelerate.cpu_offload(copy.deepcopy(stock), "cpu"))
    assert "gated_rms_norm" in ops_called(lambda: patched(draw_tokens(1, 3)))
    assert_alike_on_every_path(patched, stock)


def test_the_report_unpatch_and_copies():
    stock, patched = stock_and_patched("kimi_linear")
    mixers, attention, norms, unpatched = adapter.report(patched)
    assert (mixers, attention, len(norms), unpatched) == (MIXERS, [], 8, [])
    ids = draw_tokens(1, 4)
    assert_same_bits(pickle.loads(pickle.dumps(patched))(ids).logits, patched(ids).logits)
    with pytest.raises(ValueError, match="need patched mixers, got a KimiLinearDeltaAttention"):
        patch(patched, parts=["norms"])(ids, position_ids=torch.tensor([[0, 1, 0, 1]]))
    assert adapter.report(adapter.unpatch(patched)) == ([], [], [], MIXERS)
    assert_same_bits(patched(ids).logits, stock(ids).logits)


def test_a_gate_that_computes_something_else_is_refused(monkeypatch):
    with torch.device("meta"):
        model = new_model("glm5_next")
    gate = type(first_mixer(model).forget_gate)
    forward = gate.forward

    def clamped(self, x):
        return forward(self, x).clamp(min=-1)

    clamped.__module__ = forward.__module__  # as if the next release had changed it
    monkeypatch.setattr(gate, "forward", clamped)
    with pytest.raises(ValueError, match="self_attn .* cannot be patched: its output must be"):
        patch(model)
    assert "gdn_ops" not in repr(model)


@slow
@every_family
def test_warmup_changes_nothing(family):
    patched = patch(stock_model(family))
    before = copy.deepcopy(patched.state_dict())
    assert {"chunk_gated_delta_rule", "causal_conv1d_update"} <= ops_called(
        lambda: gdn_ops.warmup(patched, workers=1, progress=False)
    )
    assert_same_bits(patched.state_dict(), before)
    assert all(x.grad is None for x in patched.parameters())


@slow
def test_warmup_reaches_both_backward_routes_dense_and_packed(monkeypatch):
    routes, takes_triton = set(), ops._has_too_many_records

    def noting(call):
        routes.add((call.cu_seqlens is None, takes_triton(call)))
        return takes_triton(call)

    monkeypatch.setattr(ops, "_has_too_many_records", noting)
    gdn_ops.warmup(patch(stock_model("kimi_linear")), workers=1, progress=False)
    assert len(routes) == 4


@slow
@pytest.mark.parametrize("family", ["kimi_linear", "bailing_hybrid"])
def test_forward_and_backward_compile_whole(family):
    model = patch(stock_model(family)).train()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    inputs = {"input_ids": draw_tokens(1, 13), "seq_idx": packing_marks(ROWS)["seq_idx"]}
    want = logits_and_gradients(model, **inputs)
    assert_same_results(logits_and_gradients(model, compiled, **inputs), want)


@slow
@pytest.mark.parametrize("family, max_length", [("kimi_linear", None), ("bailing_hybrid", 12)])
def test_exported_programs_generate(family, max_length):
    stock, patched = stock_and_patched(family)
    programs = adapter.export_for_generation(patched, max_length=max_length)
    assert_generates_as_stock(*(program.module() for program in programs), stock)
