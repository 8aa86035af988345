"""The WY stages at sizes that only a GPU can run."""

import pytest
import torch
import torch.nn.functional as F

import gdn_ops
from tests.delta_rule import wy_oracle
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.memory import needs_gpu_memory

pytestmark = pytest.mark.gpu
H, HV, D = 16, 32, 128


def draw(tokens):
    k = F.normalize(torch.randn(1, tokens, H, D, device="cuda", dtype=torch.bfloat16), dim=-1)
    v = torch.randn(1, tokens, HV, D, device="cuda", dtype=torch.bfloat16)
    beta, g = torch.rand(2, 1, tokens, HV, device="cuda")
    return [k, v, beta, -g / 16]


def on_gpu(edges):
    return torch.tensor(edges, device="cuda", dtype=torch.int32)


def everything(inputs, cu_seqlens):
    """w, u and the four gradients. v serves as the gradient of both results."""
    k, v, beta, g = leaves = [x.detach().requires_grad_() for x in inputs]
    G = gdn_ops.chunk_gate_cumsum(g, cu_seqlens=cu_seqlens)
    A = gdn_ops.wy_inverse(k, beta, G, cu_seqlens=cu_seqlens)
    w, u = gdn_ops.recompute_w_u(k, v, beta, G, A, cu_seqlens=cu_seqlens)
    return w.detach(), u.detach(), *torch.autograd.grad([w, u], leaves, [inputs[1]] * 2)


def test_a_ragged_batch_matches_fp64_with_equal_bits_on_a_rerun():
    edges, inputs = [0, 700, 701, 701, 1500], draw(1500)
    got = everything(inputs, on_gpu(edges))
    assert_same_bits(everything(inputs, on_gpu(edges)), got)
    k, v, beta, g = leaves = [x.double().requires_grad_() for x in inputs]
    G = wy_oracle.gate_sums(g, edges)
    results = wy_oracle.w_u(k, v, beta, G, wy_oracle.inverse(k, beta, G, edges), edges)
    want = (*results, *torch.autograd.grad(results, leaves, [inputs[1]] * 2))
    for ours, exact in zip(got, want, strict=True):
        assert_within(ours, exact, 6e-3, per=2)


@needs_gpu_memory(38)
def test_tokens_beyond_32_bit_offsets():
    start = 2**31 // (HV * D) + 5
    inputs = draw(start + 100)
    got = [x[:, start:] for x in everything(inputs, on_gpu([start, start + 100]))]
    assert_same_bits(got, everything([x[:, start:] for x in inputs], on_gpu([0, 100])))


def test_more_sequences_and_heads_than_a_short_grid_axis_holds():
    inputs = draw(2)
    alone = everything(inputs, on_gpu([0, 2]))
    repeated = [torch.cat([x] * 2050, 1) for x in inputs]
    got = everything(repeated, on_gpu(list(range(0, 4101, 2))))
    assert_same_bits(got, [torch.cat([x] * 2050, 1) for x in alone])


def test_a_cuda_graph_follows_boundaries_edited_in_place():
    inputs, cu_seqlens, graph = draw(256), on_gpu([0, 64, 256]), torch.cuda.CUDAGraph()
    want = everything(inputs, on_gpu([0, 200, 250]))
    with torch.cuda.graph(graph):
        got = everything(inputs, cu_seqlens)
    cu_seqlens.copy_(on_gpu([0, 200, 250]))
    graph.replay()
    assert_same_bits(got, want)
