"""Patched transformers models against the stock ones, in fp32 unless a test says otherwise."""

import copy
import pickle
from unittest import mock

import pytest
import torch

from tests.adapters.transformers_models import (
    FAMILIES,
    GENERATE,
    IMAGE_TOKEN,
    LIMIT,
    assert_generates_alike,
    assert_same_results,
    cache_of,
    draw_tokens,
    left_padded,
    logits_and_gradients,
    one_by_one,
    ops_called,
    packing_marks,
    patch,
    stock_and_patched,
    stock_model,
    transformers,
)
from tests.harness.compare import assert_same_bits, assert_within, relative_error
from tests.harness.interpreter import interpreted

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.quick
@every_family
def test_logits_and_gradients(family):
    stock, patched = stock_and_patched(family)
    ids = draw_tokens(2, 70)
    assert_same_results(*(logits_and_gradients(m, input_ids=ids) for m in (patched, stock)))


@every_family
def test_only_the_patched_model_runs_our_ops(family):
    stock = stock_model(family)
    twin = type(stock)(stock.config)  # it even shares the config
    config = copy.deepcopy(vars(stock.config.get_text_config()))
    assert patch(twin) is twin and patch(twin) is twin
    ids = draw_tokens(1, 3)
    assert ops_called(lambda: twin.generate(ids, max_new_tokens=2)) >= {
        "chunk_gated_delta_rule",
        "decode_step",
        "gqa_attention",
        "rms_norm",
    }
    assert not ops_called(lambda: stock.generate(ids, max_new_tokens=2))
    assert vars(stock.config.get_text_config()) == config


@every_family
def test_bf16_is_at_most_half_as_wrong_again_as_the_stock_model(family):
    stock = stock_model(family).bfloat16()
    models = (patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).double())
    ids = draw_tokens(2, 70)
    ours, theirs, exact = (logits_and_gradients(model, input_ids=ids) for model in models)
    for result in (ours, theirs, exact):
        names = sorted(result.keys() - {"logits"})
        result["gradients"] = torch.cat([result[name].flatten() for name in names])
    for name in ("logits", "gradients"):
        assert_within(ours[name], exact[name], 1.5 * relative_error(theirs[name], exact[name]))


MASKS = {
    "left": [[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1]],
    "right": [[1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0, 0]],
    "holes": [[0, 1, 1, 0, 0, 1, 1], [1, 0, 1, 1, 1, 0, 1], [1, 1, 0, 1, 0, 1, 1]],
}


@pytest.mark.parametrize("mask", MASKS)
def test_padded_training(mask):
    stock, patched = stock_and_patched("qwen3_5")
    inputs = {"input_ids": draw_tokens(3, 7), "attention_mask": torch.tensor(MASKS[mask])}
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))


@every_family
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_from_a_left_padded_batch(family, beams):
    stock, patched = stock_and_patched(family)
    assert_generates_alike(patched, stock, **left_padded([9, 2, 5]), num_beams=beams)


@pytest.mark.quick
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", ["none", "left", "holes"])
def test_generate_with_any_padding_and_cache(mask, cache):
    stock, patched = stock_and_patched("qwen3_5")
    mask = torch.tensor(MASKS.get(mask, [[1] * 7] * 3))
    for _ in range(2):  # the second call may reset the first one's static cache
        inputs = {"input_ids": draw_tokens(3, 7), "attention_mask": mask}
        assert_generates_alike(patched, stock, **inputs, cache_implementation=cache)


@every_family
def test_a_cache_is_continued_by_several_tokens_and_by_either_model(family):
    stock, patched = stock_and_patched(family)
    ids, cache = draw_tokens(2, 80), transformers.DynamicCache(config=stock.config)
    pieces = ids.split([2, 1, 66, 1, 3, 2, 1, 4], 1)
    models = [patched, patched, patched, stock, patched, stock, patched, patched]
    with torch.no_grad():
        got = [m(x, past_key_values=cache).logits for m, x in zip(models, pieces, strict=True)]
        assert_within(torch.cat(got, 1), stock(ids).logits, LIMIT, per=1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", MASKS)
def test_a_padded_cache_is_continued_by_several_tokens(mask, cache):
    stock, patched = stock_and_patched("qwen3_5")
    ids, mask, config = draw_tokens(3, 7), torch.tensor(MASKS[mask]), stock.config
    past = (
        transformers.StaticCache(config, 12)
        if cache == "static"
        else transformers.DynamicCache(config=config)
    )
    with torch.no_grad():
        got = [
            patched(ids[:, start:end], mask[:, :end], past_key_values=past).logits
            for start, end in [(0, 2), (2, 7)]
        ]
        want = stock(ids, mask).logits
    assert_within(torch.cat(got, 1)[mask.bool()], want[mask.bool()], LIMIT, per=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_triton_kernels_read_transformers_layouts(cache):
    """In fp16, since attention has no fp32 kernel."""
    stock = stock_model("qwen3_next")
    patched, inputs = patch(copy.deepcopy(stock).half()), left_padded([9, 2])
    with interpreted(), mock.patch("gdn_ops._runtime.backend.cute_is_installed", lambda: False):
        got = patched.generate(**inputs, **GENERATE, cache_implementation=cache)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    want = stock(got.sequences[:, :-1], mask).logits[:, -4:]
    assert_within(torch.stack(got.logits, 1), want, 1e-2, per=1)


def test_gradients_pass_through_a_cache():
    stock, patched = stock_and_patched("qwen3_5")

    def in_pieces(input_ids):
        output, logits = None, []
        for piece in input_ids.split([5, 1, 3], 1):
            output = patched(piece, past_key_values=output and cache_of(output))
            logits.append(output.logits)
        return type(output)(logits=torch.cat(logits, 1))

    ids = draw_tokens(2, 9)
    got = logits_and_gradients(patched, in_pieces, input_ids=ids)
    assert_same_results(got, logits_and_gradients(stock, input_ids=ids))


def test_a_cache_that_records_the_past_rolls_back():
    stock, patched = stock_and_patched("qwen3_5")
    ids, cache = draw_tokens(2, 9), transformers.DynamicCache(config=stock.config)
    can_roll_back = hasattr(cache, "get_recurrent_states_to_keep")
    cache.activate_past_recording(**{"recurrent_states_to_keep": 3} if can_roll_back else {})
    with torch.no_grad():
        got = [patched(x, past_key_values=cache).logits for x in ids[:, :2].split(1, 1)]
        drafts = torch.cat([ids[:, 2:7], draw_tokens(2, 2 * can_roll_back)], 1)
        got.append(patched(drafts, past_key_values=cache).logits[:, :5])
        cache.crop(-2 * can_roll_back)
        got.append(patched(ids[:, 7:], past_key_values=cache).logits)
        assert_within(torch.cat(got, 1), stock(ids).logits, LIMIT, per=1)


def test_an_image_in_the_prompt():
    stock, patched = stock_and_patched("multimodal")
    ids = draw_tokens(1, 10)
    ids[0, 2:6] = IMAGE_TOKEN
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        "pixel_values": torch.randn(16, 12),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    assert_same_results(*(logits_and_gradients(model, **inputs) for model in (patched, stock)))
    assert_generates_alike(patched, stock, **inputs)


@pytest.mark.parametrize("mark", ["cu_seq_lens_q", "seq_idx", "position_ids"])
@pytest.mark.parametrize(
    "family, rows",
    [
        ("qwen3_5", [[66, 1, 3], [2, 68]]),
        *((family, [[5, 1, 9]]) for family in FAMILIES),
    ],
)
def test_packed_samples_are_as_if_alone(family, rows, mark):
    """Without position_ids a sample's positions shift, to which rotary embeddings are blind."""
    stock, patched = stock_and_patched(family)
    ids, marks = draw_tokens(len(rows), sum(rows[0])), {mark: packing_marks(rows)[mark]}
    want = logits_and_gradients(stock, one_by_one(stock, rows), input_ids=ids)
    assert_same_results(logits_and_gradients(patched, input_ids=ids, **marks), want)


@pytest.mark.parametrize("mark", ["cu_seq_lens_q", "seq_idx", "position_ids"])
def test_packed_rows_may_be_padded(mark):
    stock, patched = stock_and_patched("qwen3_5")
    rows, mask = [[3, 4, 2], [1, 2, 6]], torch.tensor([[1] * 7 + [0] * 2, [0] + [1] * 8])
    inputs = {"input_ids": draw_tokens(2, 9), "attention_mask": mask}
    want = logits_and_gradients(stock, one_by_one(stock, rows), **inputs)
    got = logits_and_gradients(patched, **inputs, **{mark: packing_marks(rows)[mark]})
    assert_same_results(got, want)


def test_a_jump_forward_in_the_positions_starts_no_sample():
    stock, patched = stock_and_patched("qwen3_5")
    ids, positions = draw_tokens(1, 8), torch.tensor([[0, 1, 2, 3, 10, 11, 12, 13]])
    want = stock(ids, torch.ones_like(ids), positions).logits
    assert_within(patched(ids, position_ids=positions).logits, want, LIMIT)


def test_a_model_without_attention_continues_a_left_padded_cache():
    stock, patched = stock_and_patched("qwen3_5", layer_types=["linear_attention"] * 3)
    ids, mask = left_padded([9, 5]).values()
    positions = torch.arange(9).expand(2, -1)  # transformers cannot count them itself here
    with torch.no_grad():
        cache = cache_of(patched(ids[:, :6], mask[:, :6], positions[:, :6]))
        got = patched(ids[:, 6:], mask, positions[:, 6:], past_key_values=cache).logits
        want = stock(ids, mask, use_cache=False).logits[:, 6:]
    assert_within(got, want, LIMIT, per=0)


def test_a_packed_call_leaves_the_state_of_each_rows_last_sample():
    stock, patched = stock_and_patched("qwen3_5")
    ids, marks = draw_tokens(2, 10), packing_marks([[7, 2], [3, 6]])
    last = torch.arange(10) >= torch.tensor([[7], [3]])
    with torch.no_grad():
        cache = cache_of(patched(ids[:, :9], seq_idx=marks["seq_idx"]))
        with pytest.raises(ValueError, match="packed samples need an empty cache"):
            patched(ids[:, :9], past_key_values=cache, cu_seq_lens_q=marks["cu_seq_lens_q"])
        got = patched(ids[:, 9:], last, past_key_values=cache).logits
        assert_within(got, stock(ids, last).logits[:, 9:], LIMIT, per=0)


@pytest.mark.parametrize("mask", ["none", *MASKS])
def test_attention_weights_and_hidden_states(mask):
    stock, patched = stock_and_patched("qwen3_5", attn_implementation="eager")
    ids, real = draw_tokens(3, 7), torch.tensor(MASKS.get(mask, [[1] * 7] * 3)).bool()
    options = {"output_attentions": True, "output_hidden_states": True}
    got, want = (model(ids, real, **options) for model in (patched, stock))
    assert_within(*(x.attentions[0].transpose(1, 2)[real] for x in (got, want)), LIMIT)
    assert_within(*(torch.stack(x.hidden_states, 2)[real] for x in (got, want)), LIMIT, per=1)


def test_attention_weights_of_packed_samples():
    stock, patched = stock_and_patched("olmo_hybrid", attn_implementation="eager")
    ids, marks = draw_tokens(2, 5), packing_marks([[5], [2, 3]])
    (got,) = patched(ids, output_attentions=True, seq_idx=marks["seq_idx"]).attentions
    (want,) = stock(ids[1:, 2:], output_attentions=True).attentions
    assert_within(got[1:, :, 2:], torch.nn.functional.pad(want, (2, 0)), LIMIT)


@pytest.mark.parametrize("packed", [False, True])
def test_attention_dropout_applies_in_training_only(packed):
    stock, patched = stock_and_patched("qwen3_5", attention_dropout=0.5)
    rows = [[4, 5]] if packed else [[9]]
    ids, marks = draw_tokens(1, 9), {"seq_idx": packing_marks(rows)["seq_idx"]}
    want = one_by_one(stock, rows)(ids).logits
    assert_within(patched(ids, **marks).logits, want, LIMIT)
    assert relative_error(patched.train()(ids, **marks).logits, want) > 0.05
    patched.model.layers[1].self_attn.attention_dropout = 1e-12
    assert_within(patched(ids, **marks).logits, want, LIMIT)


def test_a_callers_own_mask_is_applied():
    stock, patched = stock_and_patched("qwen3_5")
    ids, window = draw_tokens(1, 8), torch.ones(1, 1, 8, 8, dtype=torch.bool).tril().triu(-2)
    for options in ({"attention_mask": window}, {"is_causal": False}):
        assert_within(patched(ids, **options).logits, stock(ids, **options).logits, LIMIT)


def test_gradient_checkpointing_and_autocast():
    _, patched = stock_and_patched("qwen3_5")
    inputs = {"input_ids": draw_tokens(1, 9), "seq_idx": packing_marks([[4, 5]])["seq_idx"]}
    exact = logits_and_gradients(patched.train(), **inputs)
    run = torch.autocast("cpu", torch.bfloat16)(lambda **inputs: patched(**inputs))
    want = logits_and_gradients(patched, run, **inputs, use_cache=False)
    assert want["logits"].dtype == torch.bfloat16
    assert_within(want["logits"], exact["logits"], 0.05)
    patched.gradient_checkpointing_enable()
    assert_same_bits(logits_and_gradients(patched, run, **inputs), want)


@every_family
def test_it_is_saved_as_the_stock_model_is(family, tmp_path):
    stock, patched = stock_and_patched(family)
    assert list(patched.state_dict()) == list(stock.state_dict())
    assert_same_bits(patched.state_dict(), stock.state_dict())
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes(), file.name
    loaded = patch(type(stock).from_pretrained(tmp_path / "patched"))
    ids = draw_tokens(1, 5)
    assert_within(loaded(ids).logits, stock(ids).logits, LIMIT)


def test_copies_stay_patched():
    _, patched = stock_and_patched("qwen3_5")
    ids = draw_tokens(1, 5)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert "gdn_ops.Qwen3_5GatedDeltaNet" in repr(twin)
        assert_same_bits(twin(ids).logits, patched(ids).logits)


def test_weights_that_accelerate_offloads():
    accelerate = pytest.importorskip("accelerate")
    stock = stock_model("qwen3_5")
    offloaded = patch(accelerate.cpu_offload(copy.deepcopy(stock), "cpu"))
    ids = draw_tokens(1, 5)
    assert {"chunk_gated_delta_rule", "gqa_attention"} <= ops_called(lambda: offloaded(ids))
    assert_within(offloaded(ids).logits, stock(ids).logits, LIMIT)


@pytest.mark.parametrize(
    "family, patch_first",
    [("qwen3_5", True), ("qwen3_next", False), ("olmo_hybrid", False)],
)
def test_lora(family, patch_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(1)
        targets = r".*(linear_attn|self_attn)\.\w*proj\w*"
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    stock = stock_model(family)
    twin = copy.deepcopy(stock)
    patched = with_lora(patch(twin)) if patch_first else patch(with_lora(twin))
    stock, ids = with_lora(stock), draw_tokens(2, 9)
    want = logits_and_gradients(stock, input_ids=ids)
    assert all("lora" in name for name in want.keys() - {"logits"}) and len(want) > 20
    assert_same_results(logits_and_gradients(patched, input_ids=ids), want)
    assert "chunk_gated_delta_rule" in ops_called(lambda: patched(input_ids=ids))
    assert_within(patched.merge_and_unload()(ids).logits, want["logits"], LIMIT)


def test_an_unsupported_model_is_told_the_supported_ones():
    with pytest.raises(ValueError, match=r"qwen3_next.*olmo_hybrid.*qwen4_exp; got Linear"):
        patch(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got str"):
        patch("Qwen/Qwen3.5-2B")


@pytest.mark.parametrize(
    "sizes, message",
    [
        ({"linear_key_head_dim": 24}, "key_head_dim must have a head size .* got 24"),
        ({"linear_conv_kernel_dim": 5}, "conv_width must be one of .* got 5"),
        ({"hidden_act": "gelu"}, "hidden_act must be one of .* got 'gelu'"),
        ({"head_dim": 264}, "head_dim must have a head size .* got 264"),
    ],
)
def test_an_unsupported_size_leaves_the_model_as_it_was(sizes, message):
    model = stock_model("qwen3_5", **sizes)
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert "gdn_ops" not in repr(model)


def test_another_librarys_forward_is_not_silently_kept():
    model = stock_model("qwen3_5")
    model.model.layers[2].linear_attn.forward = lambda **_: None
    with pytest.raises(ValueError, match="model.layers.2.linear_attn must run transformers' own"):
        patch(model)


@pytest.mark.parametrize(
    "inputs, error, message",
    [
        ({"seq_idx": torch.zeros(1, 3)}, ValueError, r"seq_idx .* \[2, 5\], got \[1, 3\]"),
        ({"cu_seq_lens_q": [0, 10]}, TypeError, "cu_seq_lens_q must be a tensor, got list"),
        ({"cu_seq_lens_q": torch.zeros(3)}, TypeError, "cu_seq_lens_q must have dtype"),
        ({"attention_mask": torch.ones(2, 4)}, ValueError, r"attention_mask .* got \[2, 4\]"),
        ({"past_key_values": ()}, TypeError, "must be a transformers.Cache, got tuple"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        patch(stock_model("qwen3_5"))(draw_tokens(2, 5), **inputs)
