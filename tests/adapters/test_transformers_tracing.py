"""A patched dense model under torch.compile and torch.export."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.export import Dim

from tests.adapters.transformers_models import (
    GENERATE,
    draw_tokens,
    left_padded,
    logits_and_gradients,
    packing_marks,
    patch,
    stock_model,
    transformers,
)
from tests.every_op.calls import launches_in
from tests.harness.compare import assert_within
from tests.harness.offline import compile_only

TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def batch_of(kind, rows=([4, 5], [6, 1, 2])):
    if kind == "padded":
        return left_padded([9, 4])
    marks = {} if kind == "plain" else {kind: packing_marks(rows)[kind]}
    return {"input_ids": draw_tokens(2, 9), **marks}


@pytest.mark.parametrize(
    "kind, backend",
    [
        ("position_ids", "aot_eager"),
        *[(kind, "aot_eager") for kind in ("plain", "padded", "cu_seq_lens_q", "seq_idx")],
        ("position_ids", "inductor"),
        ("padded", "inductor"),
    ],
)
def test_forward_and_backward_compile_whole(kind, backend):
    model = patch(stock_model("qwen3_5", **TWO_LAYERS)).train()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    # The number of samples is a size only of cu_seq_lens_q.
    others = [[3, 6], [1, 1, 7]] if kind == "cu_seq_lens_q" else [[9], [9]]
    for inputs in (batch_of(kind), batch_of(kind, others)):
        want = logits_and_gradients(model, **inputs)
        for name, got in logits_and_gradients(model, compiled, **inputs).items():
            assert_within(got, want[name], 1e-4, name=name)
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", ["plain", "padded", "position_ids"])
def test_forward_and_backward_compile_whole_on_the_kernel_path(kind):
    model = patch(stock_model("qwen3_5", **TWO_LAYERS)).to("meta", torch.bfloat16).train()
    inputs, graphs = {k: x.to("meta") for k, x in batch_of(kind).items()}, AotEagerAndRecordGraphs()
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    # Meta tensors have no values, so running the graph needs an answer for nonzero().
    with (
        compile_only(90),
        torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True),
    ):
        compiled(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    (forward,), (backward,) = graphs.fw_graphs, graphs.bw_graphs
    assert launches_in(forward.graph) and launches_in(backward.graph)


@pytest.mark.parametrize("lengths", [[6, 6], [6, 2]], ids=["plain", "padded"])
def test_generate_compiles_one_decode_step_for_a_static_cache(lengths):
    stock = stock_model("qwen3_5", **TWO_LAYERS)
    inputs = left_padded(lengths) | {"max_new_tokens": 5}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    want, config = stock.generate(**inputs), transformers.CompileConfig(fullgraph=True, mode=None)
    config._compile_all_devices = True
    counters.clear()
    got = patch(stock).generate(**inputs, cache_implementation="static", compile_config=config)
    assert counters["stats"]["unique_graphs"] == 1
    assert_within(torch.stack(got.logits), torch.stack(want.logits), 2e-5, per=0)


def test_the_compiled_step_gathers_its_cache_only_for_a_mask_with_holes():
    stock, graphs = stock_model("qwen3_5", **TWO_LAYERS), AotEagerAndRecordGraphs()
    model, inputs = patch(copy.deepcopy(stock)), left_padded([6, 4])
    config = transformers.CompileConfig(fullgraph=True, mode=None, backend="aot_eager")
    config._compile_all_devices = True
    model.get_compiled_call = lambda _: torch.compile(
        model.__call__, backend=graphs, fullgraph=True
    )
    for has_hole in (False, True):
        inputs["attention_mask"][0, 2] = not has_hole
        options = GENERATE | {"cache_implementation": "static", "compile_config": config}
        got, want = model.generate(**inputs, **options), stock.generate(**inputs, **GENERATE)
        assert_within(torch.stack(got.logits), torch.stack(want.logits), 2e-5, per=0)
        assert ("gather" in graphs.fw_graphs[-1].code) == has_hole


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_holds_our_ops_and_runs_at_other_sizes(strict):
    model, file = patch(stock_model("qwen3_5", **TWO_LAYERS)), io.BytesIO()
    options = {"use_cache": False}
    sizes = {0: Dim("batch", max=64), 1: Dim("tokens", min=2, max=4096)}
    shapes = {"input_ids": sizes, "attention_mask": sizes, **dict.fromkeys(options)}
    example = left_padded([9, 4, 2]) | options
    program = torch.export.export(model, (), example, dynamic_shapes=shapes, strict=strict)
    ops = [str(node.target) for node in program.graph.nodes if str(node.target).startswith("gdn.")]
    assert {op: ops.count(op) for op in ops} == {
        "gdn.gated_delta_core.default": 1,
        "gdn.gqa_attention.default": 2,  # the second is for padding that follows a token
        "gdn.rms_norm.default": 7,
    }
    torch.export.save(program, file)
    loaded, inputs = torch.export.load(io.BytesIO(file.getvalue())).module(), left_padded([70, 33])
    assert_within(loaded(**inputs, **options).logits, model(**inputs).logits, 1e-5)
