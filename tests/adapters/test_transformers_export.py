"""Exported programs of a whole patched model give the logits of the stock model's `generate`."""

import copy
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.adapters.transformers_models import (
    GENERATE,
    LIMIT,
    cache_of,
    left_padded,
    new_model,
    patch,
    stock_and_patched,
    stock_model,
    transformers,
)
from tests.every_op.calls import packaged_nodes, python_ops_in
from tests.harness.compare import assert_within

adapter = importlib.import_module("gdn_ops.adapters.transformers")
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
PROMPTS = ([9, 2, 5, 9], [2], [1, 1, 1])
either_cache = pytest.mark.parametrize("max_length", [None, 12], ids=["dynamic", "static"])


def stock_logits(stock, prompt):
    return torch.stack(stock.generate(**prompt, **GENERATE).logits)


@torch.no_grad()
def assert_generates_as_stock(prefill, decode, stock):
    for prompt in map(left_padded, PROMPTS):
        want = stock_logits(stock, prompt)
        logits, cache = prefill(*prompt.values())
        got, state = [logits], cache[3]
        for _ in want[1:]:
            logits, cache = decode(logits.argmax(-1), cache)
            got.append(logits)
        assert_within(torch.stack(got), want, LIMIT, per=0)
        assert cache[3].data_ptr() == state.data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, max_length",
    [("qwen3_5", 12), ("qwen3_5", None), ("olmo_hybrid", None), ("multimodal", 12)],
)
def test_the_programs_generate_at_any_batch_and_length(family, max_length):
    stock, patched = stock_and_patched(family, **TWO_LAYERS)
    programs = adapter.export_for_generation(patched, max_length=max_length)
    prefill, decode = (program.module() for program in programs)
    assert_generates_as_stock(prefill, decode, stock)
    ops = [str(node.target) for node in programs[1].graph.nodes]
    assert "gdn.decode_step.default" in ops and not any("gather" in op for op in ops)

    ids, mask = left_padded([11, 4]).values()
    with pytest.raises(RuntimeError, match="must be 0 at padding on the left"):
        prefill(ids, mask.flip(1))
    if max_length is not None:
        _, cache = decode(ids[:, 0], prefill(ids, mask)[1])
        with pytest.raises(RuntimeError, match="the cache is full, at max_length=12"):
            decode(ids[:, 0], cache)


@pytest.mark.slow
@either_cache
def test_a_model_with_only_its_mixers_patched_generates(max_length):
    stock, patched = stock_and_patched("qwen3_5", **TWO_LAYERS)
    programs = adapter.export_for_generation(
        patch(patched, parts=["mixers"]), max_length=max_length
    )
    assert_generates_as_stock(*(x.module() for x in programs), stock)


@pytest.mark.slow
def test_a_model_with_lora_generates():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(stock_model("qwen3_5", **TWO_LAYERS), lora).eval()
    programs = adapter.export_for_generation(patch(copy.deepcopy(stock)))
    assert_generates_as_stock(*(x.module() for x in programs), stock)


@pytest.mark.slow
@either_cache
def test_on_the_kernel_path_the_packages_need_no_python(max_length):
    model = patch(stock_model("qwen3_5", **TWO_LAYERS).bfloat16())
    for nodes in map(packaged_nodes, adapter.export_for_generation(model, max_length=max_length)):
        assert python_ops_in(nodes) == [] and any("kernel_idx" in x.kwargs for x in nodes)


@pytest.mark.slow
def test_a_mixture_of_experts_generates():
    stock, patched = stock_and_patched("qwen3_next", **TWO_LAYERS)
    patched.set_experts_implementation("batched_mm")
    assert_generates_as_stock(*(x.module() for x in adapter.export_for_generation(patched)), stock)


@pytest.mark.slow
@either_cache
def test_the_programs_load_in_a_process_without_transformers(max_length, tmp_path):
    stock, patched = stock_and_patched("qwen3_5", **TWO_LAYERS)
    for n, program in enumerate(adapter.export_for_generation(patched, max_length=max_length)):
        torch.export.save(program, tmp_path / f"{n}.pt2")
    prompt = left_padded([7, 3, 5])
    torch.save((*prompt.values(), stock_logits(stock, prompt)), tmp_path / "case.pt")
    script = """
import sys
sys.modules["transformers"] = None
import gdn_ops, torch

prefill, decode = (torch.export.load(f"{sys.argv[1]}/{n}.pt2").module() for n in range(2))
ids, mask, want = torch.load(f"{sys.argv[1]}/case.pt")
logits, cache = prefill(ids, mask)
torch.testing.assert_close(logits, want[0])
torch.testing.assert_close(decode(logits.argmax(-1), cache)[0], want[1])
"""
    command = [sys.executable, "-c", script, tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


@pytest.mark.slow
@either_cache
def test_the_programs_build_as_packages(max_length, tmp_path):
    stock, patched = stock_and_patched("qwen3_5", **TWO_LAYERS)
    paths = [
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / f"{n}.pt2"))
        for n, program in enumerate(adapter.export_for_generation(patched, max_length=max_length))
    ]
    assert_generates_as_stock(*map(torch._inductor.aoti_load_package, paths), stock)


@pytest.mark.parametrize(
    "make, options, error, message",
    [
        (lambda x: x.eval(), {}, ValueError, "its 2 mixers patched, got 0"),
        (patch, {}, ValueError, "must be in eval mode"),
        (lambda x: patch(x).model, {}, TypeError, "language-model head, got Qwen3_5TextModel"),
        (lambda x: patch(x).eval(), {"max_length": 2}, ValueError, "more than 3, got 2"),
        (lambda _: patch(new_model("qwen4_exp")), {}, ValueError, "must have only linear_att"),
    ],
)
def test_what_cannot_be_exported(make, options, error, message):
    with pytest.raises(error, match=message):
        adapter.export_for_generation(make(new_model("qwen3_5")), **options)


def transformers_programs(model, lengths, **options):
    exporters = importlib.import_module("transformers.exporters")
    config = transformers.GenerationConfig(pad_token_id=0, **options)
    exported = exporters.DynamoExporter().export_for_generation(
        model, left_padded(lengths), exporters.DynamoConfig(dynamic=True), generation_config=config
    )
    if hasattr(exported, "components"):
        exported = {name: x.program for name, x in exported.components.items()}
    return exported["prefill"], exported["decode"]


@pytest.mark.slow
@pytest.mark.parametrize("example", [[5, 5, 5], [5, 2, 3]], ids=["ones", "padded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_transformers_own_exporter_is_right_on_a_padded_batch_or_raises(cache, example):
    stock = stock_model("qwen3_5", **TWO_LAYERS)
    prompt = left_padded([7, 4, 1])
    want, (ids, mask) = stock_logits(stock, prompt), prompt.values()
    options = {"cache_implementation": "static", "max_cache_len": 16} if cache == "static" else {}
    prefill, decode = transformers_programs(patch(stock), example, **options)
    assert "gdn_" not in str(decode.call_spec.in_spec)

    def call(program, ids, mask, cache=None):
        inputs = dict(program.example_inputs[1])
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs |= {"input_ids": ids, "position_ids": positions}
        if "attention_mask" in inputs:
            mask = F.pad(mask, (0, 16 - mask.shape[1])) if options else mask
            inputs["attention_mask"] = mask.to(inputs["attention_mask"].dtype)
        if cache is not None:
            inputs["cache" if "cache" in inputs else "past_key_values"] = cache
        return program.module()(**inputs)

    if "attention_mask" not in prefill.example_inputs[1]:  # later versions drop a mask of ones
        with pytest.raises(RuntimeError, match="padding one exported with a mask"):
            call(prefill, ids, mask)
        return
    assert_within(call(prefill, ids, mask).logits[:, -1], want[0], LIMIT)
    state = transformers.StaticCache(stock.config, 16) if options else None
    state = cache_of(stock(ids, mask, (mask.cumsum(1) - 1).clamp(min=0), state))
    got = call(decode, want[0].argmax(-1)[:, None], F.pad(mask, (0, 1), value=1), state)
    assert_within(got.logits[:, -1], want[1], LIMIT)
