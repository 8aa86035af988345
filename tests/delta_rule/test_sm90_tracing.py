"""Each Hopper pass is one opaque node, whatever it decides from the sizes."""

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

import gdn_ops
from gdn_ops._runtime.device import simulate
from tests.delta_rule.chunk_support import make_channel_chunk, make_chunk
from tests.harness.offline import compile_only


def test_one_graph_serves_every_length_and_batch():
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(
        gdn_ops.chunk_gated_delta_rule, backend=graphs, fullgraph=True, dynamic=True
    )
    for edges in ((0, 3, 70), (0, 5, 9, 40000)):
        arguments = make_chunk("meta", (1, edges[-1]), edges, (5, 10))
        compiled(**arguments, backend="cute", batch_invariant=True)
    (graph,) = graphs.fw_graphs
    (node,) = (node for node in graph.graph.nodes if "gdn" in str(node.target))
    assert node.target == torch.ops.gdn._opaque_chunk_gated_delta_rule.default
    assert node.args[-2] is True


def gdn_nodes_of_the_backward(heads, make=make_chunk, **options):
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(
        gdn_ops.chunk_gated_delta_rule, backend=graphs, fullgraph=True, dynamic=True
    )
    for edges in ((0, 3, 70), (0, 5, 9, 40000)):
        arguments = make("meta", rows=(1, edges[-1]), edges=edges, heads=heads)
        arguments["k"].requires_grad_()
        compiled(**arguments, **options)[0].sum().backward()
    (graph,) = graphs.bw_graphs
    return [node for node in graph.graph.nodes if "gdn" in str(node.target)]


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_so_does_one_backward_graph(batch_invariant):
    (node,) = gdn_nodes_of_the_backward((5, 10), batch_invariant=batch_invariant)
    assert node.target == torch.ops.gdn._opaque_chunk_gated_delta_rule_backward.default
    assert node.args[-2] is batch_invariant


def test_and_one_with_per_channel_gates_for_any_group_of_value_heads():
    (node,) = gdn_nodes_of_the_backward((5, 85), make_channel_chunk)
    assert node.target == torch.ops.gdn._opaque_chunk_gated_delta_rule_backward.default


@pytest.mark.slow
def test_a_very_large_group_of_value_heads_gets_the_portable_backward():
    with compile_only(90):
        assert gdn_nodes_of_the_backward((5, 85), backend="cute") == []


@pytest.mark.parametrize(
    ("arch", "changes", "reason"),
    [
        (80, {}, r"a Hopper GPU \(sm_90\), got sm_80"),
        (90, {"dtype": torch.float32}, "q, k and v in bf16 or fp16, got torch.float32"),
        (90, {"dims": (128, 64)}, "K = 96 and V = 192, or K = V = 128, got K = 128 and V = 64"),
    ],
)
def test_it_says_why_it_cannot_run(arch, changes, reason):
    with simulate(arch), pytest.raises(ValueError, match=f"cannot run: it needs {reason}"):
        gdn_ops.chunk_gated_delta_rule(**make_chunk("meta", **changes), backend="cute")
