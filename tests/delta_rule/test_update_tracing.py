"""Which kernel a traced update holds, and that one graph serves every size."""

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._functorch import config as functorch_config

import gdn_ops
from gdn_ops._runtime.backend import cute_is_installed
from tests.delta_rule.recurrent_support import make_update
from tests.every_op.calls import launches_in, trace_kernel_path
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
