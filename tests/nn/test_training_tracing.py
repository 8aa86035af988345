"""A two-layer model under torch.compile(fullgraph=True), on the CPU and on meta tensors."""

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

from tests.every_op.calls import launches_in
from tests.harness.compare import assert_within
from tests.harness.offline import compile_only
from tests.nn.model import LanguageModel, loss_and_gradients, packed_batch
from tests.nn.support import NARROW

BATCHES = [[0, 3, 40, 70], [0, 70, 70, 70], [0, 1, 2, 3, 65, 90]]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_one_graph_trains_on_changing_sequences_under_autocast(checkpointed):
    model = LanguageModel(checkpointed=checkpointed)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    loss_and_gradients(model, compiled, packed_batch(BATCHES[0]))
    for batch in map(packed_batch, BATCHES):
        with torch.compiler.set_stance("fail_on_recompile"):
            got = loss_and_gradients(model, compiled, batch)
        for name, want in loss_and_gradients(model, model, batch).items():
            assert want.any(), name
            assert_within(got[name], want, 1e-2, name=name)


def test_the_kernel_path_has_one_forward_and_one_backward_graph():
    """Meta tensors have no values, so a host sync would fail here."""
    with torch.device("meta"):
        model = LanguageModel(NARROW, checkpointed=True, backend="triton").bfloat16()
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(model.logits, backend=graphs, fullgraph=True, dynamic=True)
    with compile_only(90):
        for ids, _, cu_seqlens in (packed_batch(edges, "meta") for edges in BATCHES):
            compiled(ids, cu_seqlens).sum().backward()
    (forward,), (backward,) = graphs.fw_graphs, graphs.bw_graphs
    assert 0 < len(launches_in(forward.graph)) < len(launches_in(backward.graph))
    assert "gdn." not in forward.code + backward.code, "an op is opaque to Inductor"
    assert all(parameter.grad is not None for parameter in model.parameters())
