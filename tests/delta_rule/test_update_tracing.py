"""Which kernel a traced update holds, and that one graph serves every size."""

import io

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._functorch import config as functorch_config

import gdn_ops
from gdn_ops._runtime.backend import cute_is_installed
from tests.delta_rule.recurrent_support import make_update
from tests.delta_rule.verify_support import TREE, make_verify
from tests.every_op.calls import launches_in, trace_kernel_path
from tests.harness.compare import assert_same_bits
from tests.harness.offline import compile_only

OPAQUE = "_opaque_gated_delta_rule_update"


class Decode(torch.nn.Module):
    def forward(self, **tensors):
        return gdn_ops.gated_delta_rule_update(**tensors)


@pytest.mark.parametrize(
    ("layout", "cute_can"), [("K", True), ("V padded", True), ("odd slots", False)]
)
def test_auto_compiles_to_cute_where_it_can_run(layout, cute_can):
    graph = trace_kernel_path(Decode(), make_update("meta", layout=layout))
    cute = cute_can and cute_is_installed()
    assert (OPAQUE in str(graph), len(launches_in(graph))) == (cute, 0 if cute else 1)


def test_auto_exports_to_triton():
    """A package that holds the opaque op would need Python."""
    with compile_only(90), functorch_config.patch(decompose_custom_triton_ops=True):
        program = torch.export.export(Decode(), (), make_update("meta"))
        graph = program.run_decompositions(decompose_custom_triton_ops=True).graph
    assert OPAQUE not in str(graph) and len(launches_in(graph)) == 1


@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize("form", ["batched", "flat", "packed"])
def test_one_graph_serves_every_batch_and_pool_size(backend, form):
    graphs = AotEagerAndRecordGraphs()
    update = gdn_ops.gated_delta_rule_update
    compiled = torch.compile(update, backend=graphs, fullgraph=True, dynamic=True)
    for batch, slots in [(3, 7), (257, 300), (32, 32), (2, 4097)]:
        rows = (batch, 1) if form == "batched" else (1, batch)
        edges = range(batch + 1) if form == "packed" else None
        with compile_only(90):
            compiled(
                **make_update("meta", rows, range(batch), slots=slots, edges=edges), backend=backend
            )
    assert len(graphs.fw_graphs) == 1


class Verify(torch.nn.Module):
    def forward(self, buffer, tensors):
        out = buffer[: tensors["v"].shape[1]][None]
        return 2 * gdn_ops.gated_delta_rule_verify(**tensors, out=out)


def drafts_of(device, batch, drafts):
    """Arguments of `Verify`."""
    slots = torch.arange(batch * drafts).view(batch, drafts)
    tables = {"token_slots": slots.tolist(), "parents": (slots % drafts // 2).tolist()}
    sizes = {"rows": (1, slots.numel()), "edges": range(0, slots.numel() + 1, drafts)}
    options = TREE | tables | sizes | {"sources": range(batch), "slots": slots.numel() + 9}
    torch.manual_seed(0)
    tensors = make_verify(device, **options)
    return torch.cat([tensors["v"][0]] * 3), tensors


@pytest.mark.slow
@pytest.mark.parametrize("has_cute", [False, True])
def test_one_graph_verifies_every_batch_and_number_of_drafts(has_cute, monkeypatch):
    monkeypatch.setattr("gdn_ops._runtime.backend.cute_is_installed", lambda: has_cute)
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(Verify(), backend=graphs, fullgraph=True, dynamic=True)
    for batch, drafts in [(5, 7), (65, 4), (2, 2)]:
        with compile_only(90):
            compiled(*drafts_of("meta", batch, drafts))
    assert len(graphs.fw_graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_saved_verification_fills_its_buffer_at_other_sizes(decomposed):
    example = drafts_of("cpu", 5, 7)
    shapes = torch.export.AdditionalInputs()
    shapes.add(example)
    shapes.add(drafts_of("cpu", 3, 4))
    program, file = torch.export.export(Verify(), example, dynamic_shapes=shapes), io.BytesIO()
    torch.export.save(program.run_decompositions() if decomposed else program, file)
    got, want = drafts_of("cpu", 2, 3), drafts_of("cpu", 2, 3)
    assert_same_bits(torch.export.load(file).module()(*got), Verify()(*want))
    assert_same_bits((got[0], got[1]["token_pool"]), (want[0], want[1]["token_pool"]))
