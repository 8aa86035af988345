"""Attention at the benchmarks' sizes, in a CUDA graph, and in a compiled hybrid block."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gdn_ops
from tests.attention.support import assert_attention, make_attention
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.cuda import capture, no_host_sync
from tests.harness.memory import needs_gpu_memory
from tests.harness.targets import CUTE, TRITON, on
from tests.nn.hybrid import HybridBlock
from tests.nn.support import NARROW

pytestmark = pytest.mark.gpu
HEADS = {"heads": (12, 2), "dim": 256, "gated": True}


@on(TRITON, CUTE)
@pytest.mark.parametrize(
    ("layout", "queries", "keys"),
    [
        ("packed-cache", (2049, 700, 1), (2049, 3000, 5000)),
        ("cache", (1,), (32768,)),
        ("paged", (1,) * 70, tuple(range(1, 2100, 30))),
    ],
)
def test_long_sequences_give_the_same_bits_twice(target, layout, queries, keys):
    arguments = make_attention("cuda", layout, queries, keys, **HEADS)
    with no_host_sync():
        first, second = (gdn_ops.gqa_attention(**arguments, backend=target.backend) for _ in "12")
    assert_attention(first, arguments)
    assert_same_bits(second, first)


@on(TRITON, CUTE)
@needs_gpu_memory(12)
def test_a_cache_of_more_than_2_to_the_31_elements(target):
    arguments = make_attention("cuda", "paged", (1,), (40,), **HEADS)
    pages, first = len(arguments["k"]), 2**31 // arguments["k"][0].numel()
    pool = arguments["k"].new_empty(first + 2 * pages, *arguments["k"].shape[1:])
    pool[first:] = torch.cat([arguments["k"], arguments["v"]])
    far = {"k": pool[:-pages], "v": pool[pages:], "page_table": arguments["page_table"] + first}
    assert_attention(gdn_ops.gqa_attention(**arguments | far, backend=target.backend), arguments)


@on(TRITON, CUTE)
def test_a_cuda_graph_follows_the_lengths(target):
    arguments = make_attention("cuda", "packed-cache", (40, 30), (3000, 3000), **HEADS)
    graph, results = capture(lambda: gdn_ops.gqa_attention(**arguments, backend=target.backend))
    arguments["cu_seqlens"].copy_(torch.tensor([5, 6, 70]))
    arguments["key_lengths"].copy_(torch.tensor([2000, 64]))
    graph.replay()
    assert_attention(results, arguments)


@pytest.mark.parametrize("method", ["prefill", "decode"])
@pytest.mark.parametrize("how", ["compiled", "packaged"])
@torch.no_grad()
def test_the_hybrid_block(how, method, tmp_path):
    block = HybridBlock("cuda", torch.bfloat16, NARROW, (12, 2, 256))
    if how == "compiled":
        traced = torch.compile(block, fullgraph=True, dynamic=True)
    else:
        path = torch._inductor.aoti_compile_and_package(
            block.export(method),
            package_path=str(tmp_path / "block.pt2"),
            inductor_configs={"aot_inductor.precompile_headers": False},
        )
        traced = torch._inductor.aoti_load_package(path)
    inputs = block.requests(method, 150, 5, 7, 600)
    copies = copy.deepcopy(inputs)
    # Inductor rounds less often between the layers.
    assert_within(traced(*inputs), block(*copies), 2e-2)
    for got, eager in zip(tree_leaves(inputs), tree_leaves(copies), strict=True):
        assert_within(got, eager, 2e-2)
