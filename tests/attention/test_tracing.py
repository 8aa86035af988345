"""What a tracer sees of attention's kernels."""

import functools

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

import gdn_ops
from tests.attention.support import gradients_of, in_fp64, make_attention
from tests.every_op.calls import launches_in, trace_kernel_path
from tests.harness.compare import assert_within
from tests.harness.interpreter import interpreted


@pytest.mark.parametrize("layout", ["left-padded", pytest.param("packed", marks=pytest.mark.slow)])
def test_torch_sees_every_write_of_the_portable_kernels_and_none_to_an_input(layout):
    """Whether the keys are split is known only when the graph runs."""
    tensors = make_attention("meta", layout, (5, 7, 9), (5, 7, 9), gated=True)
    causal = tensors.pop("causal")

    def attend(**tensors):
        return gdn_ops.gqa_attention(**tensors, causal=causal, backend="triton")

    launches = launches_in(trace_kernel_path(attend, tensors))
    # cu_seqlens is a private copy.
    written = [set(launch.kwargs["tensors_to_clone"]) - {"cu_seqlens"} for launch in launches]
    results = {"output", "lse"}
    assert written == [results | {"partial_outputs", "partial_lse"}, results]


def test_auto_picks_the_hopper_kernel_as_one_opaque_node_for_every_size():
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(gdn_ops.gqa_attention, backend=graphs, fullgraph=True, dynamic=True)
    for queries, keys in (((3, 70, 2, 1, 1), (9, 80, 5, 1, 1)), ((1,) * 7, (40000,) * 7)):
        compiled(**make_attention("meta", "packed-cache", queries, keys))
    (graph,) = graphs.fw_graphs
    (node,) = (node for node in graph.graph.nodes if "gdn" in str(node.target))
    assert node.target == torch.ops.gdn._opaque_gqa_attention.default


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
def test_one_graph_of_the_portable_backward_serves_every_size(layout):
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(gdn_ops.gqa_attention, backend=graphs, fullgraph=True, dynamic=True)
    with interpreted():
        for lengths in ((100, 7, 9, 1, 3), (70, 3, 1, 1, 12, 2)):
            arguments = make_attention("cpu", layout, lengths, lengths, gated=True)
            d_output = torch.randn_like(arguments["q"])
            got = gradients_of(functools.partial(compiled, backend="triton"), arguments, d_output)
            for name, want in gradients_of(in_fp64, arguments, d_output, torch.float64).items():
                assert_within(got[name], want, 6e-3, name=name)
    assert len(graphs.bw_graphs) == 1
