"""Patched bf16 models with the head sizes of released ones, on the kernels, against fp64."""

import contextlib
import copy
import functools

import pytest
import torch
from torch._dynamo.utils import counters

import gdn_ops
from tests.adapters.transformers_models import (
    draw_tokens,
    left_padded,
    logits_and_gradients,
    one_by_one,
    packing_marks,
    patch,
    stock_model,
    transformers,
)
from tests.harness.compare import assert_within, relative_error

pytestmark = pytest.mark.gpu

QWEN = {
    "hidden_size": 256,
    "head_dim": 256,
    "num_attention_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
OLMO = {
    **QWEN,
    "head_dim": 128,
    "num_attention_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 96,
    "linear_value_head_dim": 192,
}
KDA = {"hidden_size": 256, "linear_head_dim": 128}
QWEN4 = {name: size for name, size in QWEN.items() if name.startswith("linear")}
SIZES = {"olmo_hybrid": OLMO, "qwen4_exp": QWEN4, "kimi_linear": KDA, "glm5_next": KDA}
DEVICE = "cuda"
ROWS = [[70, 1, 79], [2, 148]]


def three_models(family):
    """Ours and the stock one in bf16, and the stock one in fp64."""
    stock = stock_model(family, **SIZES.get(family, QWEN))
    stock = stock.to(DEVICE, torch.bfloat16)
    return patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).double()


def assert_as_good_as_stock(ours, theirs, exact, name="logits"):
    assert_within(ours, exact, 1.5 * relative_error(theirs, exact), name=name)


@pytest.mark.parametrize(
    "family, batch, compiled",
    [
        ("qwen3_5", "plain", False),
        ("qwen3_5", "padded", False),
        ("qwen3_5", "packed", False),
        ("qwen3_5", "packed", True),
        ("qwen3_next", "plain", False),
        ("olmo_hybrid", "plain", False),
        ("qwen4", "plain", False),
        ("lara_mini", "packed", False),
        ("kimi_linear", "packed", False),
        ("glm5_next", "plain", False),
    ],
)
def test_training(family, batch, compiled):
    patched, *stock = three_models(family)
    inputs = {"input_ids": draw_tokens(2, 150, device=DEVICE)}
    if batch == "padded":
        inputs = left_padded([150, 61], DEVICE)
    if batch == "packed":
        inputs["position_ids"] = packing_marks(ROWS, DEVICE)["position_ids"]
    run = torch.compile(patched, fullgraph=True) if compiled else patched
    results = [logits_and_gradients(patched, run, **inputs, use_cache=False)]
    for model in stock:
        run = one_by_one(model, ROWS) if batch == "packed" else model
        results.append(logits_and_gradients(model, run, **inputs))
    assert_as_good_as_stock(*(result.pop("logits") for result in results))
    gradients = (torch.cat([x.flatten() for x in result.values()]) for result in results)
    assert_as_good_as_stock(*gradients, name="gradients")


@pytest.mark.parametrize("compiled", [False, True])
def test_logits_and_gradients_at_right_padding(compiled):
    patched, *stock = three_models("qwen3_5")
    ids, mask = (x.flip(1) for x in left_padded([150, 61, 1], DEVICE).values())
    runs = [torch.compile(patched, fullgraph=True) if compiled else patched, *stock]
    results = [
        logits_and_gradients(model, functools.partial(run, ids, mask, use_cache=False))
        for model, run in zip([patched, *stock], runs, strict=True)
    ]
    assert_as_good_as_stock(*(result.pop("logits") for result in results))
    gradients = (torch.cat([x.flatten() for x in result.values()]) for result in results)
    assert_as_good_as_stock(*gradients, name="gradients")


@pytest.mark.parametrize(
    "family, cache",
    [
        ("qwen3_5", "dynamic"),
        ("qwen3_5", "static"),
        ("olmo_hybrid", "dynamic"),
        ("qwen4_exp", "dynamic"),
        ("kimi_linear", "static"),
        ("glm5_next", "dynamic"),
    ],
)
@torch.no_grad()
def test_generate_from_a_left_padded_batch(family, cache):
    """With a static cache, `generate` compiles the step and replays it from a CUDA graph."""
    patched, *stock = three_models(family)
    inputs, steps = left_padded([150, 61], DEVICE), 8
    generate = functools.partial(patched.generate, output_logits=True, return_dict_in_generate=True)
    if cache == "static":
        inputs["compile_config"] = transformers.CompileConfig(fullgraph=True)
    counters.clear()
    got = generate(**inputs, max_new_tokens=steps, cache_implementation=cache)
    assert not counters["inductor"]["cudagraph_skips"]

    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    want = (model(got.sequences[:, :-1], mask).logits[:, -steps:] for model in stock)
    assert_as_good_as_stock(torch.stack(got.logits, 1), *want)


@pytest.mark.parametrize("max_length, with_cute", [(None, False), (256, False), (256, True)])
@torch.no_grad()
def test_packages_generate_from_a_left_padded_batch(max_length, with_cute, tmp_path):
    from gdn_ops.adapters.transformers import export_for_generation

    patched, *stock = three_models("qwen3_5")
    with gdn_ops.cute_in_packages() if with_cute else contextlib.nullcontext():
        paths = [
            torch._inductor.aoti_compile_and_package(x, package_path=str(tmp_path / f"{n}.pt2"))
            for n, x in enumerate(export_for_generation(patched, max_length=max_length))
        ]
    prefill, decode = map(torch._inductor.aoti_load_package, paths)
    ids, mask = left_padded([150, 61, 9], DEVICE).values()
    logits, cache = prefill(ids[:, :-4].contiguous(), mask[:, :-4].contiguous())
    got = [logits]
    for token in ids[:, -4:].T.contiguous():
        logits, cache = decode(token.clone(), cache)
        got.append(logits)
    want = (model(ids, mask).logits[:, -5:] for model in stock)
    assert_as_good_as_stock(torch.stack(got, 1), *want)


@torch.no_grad()
def test_a_cache_is_continued_by_several_tokens():
    patched, *stock = three_models("qwen3_5")
    ids, cache = (
        draw_tokens(2, 150, device=DEVICE),
        transformers.DynamicCache(config=patched.config),
    )
    got = [patched(piece, past_key_values=cache).logits for piece in ids.split([70, 1, 76, 3], 1)]
    assert_as_good_as_stock(torch.cat(got, 1), *(model(ids).logits for model in stock))
