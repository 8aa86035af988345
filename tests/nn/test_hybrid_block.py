"""Three GDN layers and one attention layer, compiled and exported with no graph break."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounter
from torch.utils._pytree import tree_leaves

from gdn_ops.nn import KVCache
from tests.every_op.calls import inductor_copies
from tests.harness.compare import assert_same_bits
from tests.harness.offline import compile_only
from tests.nn.hybrid import HybridBlock, make_attention_layer, rotary
from tests.nn.support import NARROW, integers

METHODS = ["prefill", "decode"]
SIZES = [(17, 5, 7, 40), (64, 9, 11, 300)]  # tokens, sequences, slots, and tokens a slot


def assert_same_as_eager(traced, block, method):
    for sizes in SIZES:
        inputs = block.requests(method, *sizes)
        copies = copy.deepcopy(inputs)
        assert_same_bits(traced(*inputs), block(*copies))
        assert_same_bits(tree_leaves(inputs), tree_leaves(copies))


@pytest.mark.parametrize("method", [pytest.param("prefill", marks=pytest.mark.slow), "decode"])
@torch.no_grad()
def test_it_compiles_to_one_graph(method):
    block, counter = HybridBlock(), CompileCounter()
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    assert_same_as_eager(compiled, block, method)
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", ["prefill", pytest.param("decode", marks=pytest.mark.slow)])
@torch.no_grad()
def test_it_exports_saves_and_loads(method, strict):
    block, file = HybridBlock(), io.BytesIO()
    program = block.export(method, strict)
    assert program.graph.find_nodes(op="call_function", target=torch.ops.gdn.gqa_attention.default)
    torch.export.save(program, file)
    assert_same_as_eager(torch.export.load(file).module(), block, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_the_kernel_path_has_one_graph_and_exports_for_every_size(method):
    block, graphs = (
        HybridBlock("meta", torch.bfloat16, NARROW, (6, 1, 256)),
        AotEagerAndRecordGraphs(),
    )
    compiled = torch.compile(block, backend=graphs, fullgraph=True, dynamic=True)
    with compile_only(90):
        for sizes in [*SIZES, (65537, 257, 300, 70000)]:
            compiled(*block.requests(method, *sizes))
        assert len(graphs.fw_graphs) == 1
        program = block.export(method).run_decompositions(decompose_custom_triton_ops=True)
    assert not [node for node in program.graph.nodes if str(node.target).startswith("gdn.")]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "cute"])
def test_inductor_copies_no_cache(backend):
    layer = make_attention_layer("cpu", torch.bfloat16, backend=backend)
    buffer, slots = torch.zeros(2, 2, 7, 50, 1, 32, dtype=torch.bfloat16), integers([4, 0, 2])

    def decode(x, cos, sin, buffer):
        return layer.decode(x, cos, sin, KVCache(buffer[1, 0], buffer[1, 1]), slots, slots)

    copies = inductor_copies(decode, torch.randn(3, 24).bfloat16(), *rotary(slots), buffer)
    assert [x for x in copies if x.numel() >= buffer[0, 0].numel()] == []
