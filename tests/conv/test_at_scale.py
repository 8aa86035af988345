"""The convolution at sizes that only a GPU can run."""

import itertools

import pytest
import torch

import gdn_ops
from tests.conv.oracle import ONE_ROUNDING, convolve
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.memory import needs_gpu_memory

pytestmark = pytest.mark.gpu
C = 8192


def random(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def leaves_for(tokens, sequences):
    tensors = (random(1, tokens, C), random(C, 4), random(C), random(sequences, C, 3))
    return [tensor.requires_grad_() for tensor in tensors]


def on_gpu(edges):
    return torch.tensor(edges, device="cuda", dtype=torch.int32)


def everything(leaves, cu_seqlens, incoming):
    options = {"initial_state": leaves[3], "cu_seqlens": cu_seqlens, "output_final_state": True}
    results = gdn_ops.causal_conv1d(*leaves[:3], **options)
    return *(x.detach() for x in results), *torch.autograd.grad(results, leaves, incoming)


def test_a_ragged_batch_matches_fp64_with_equal_bits_on_a_rerun():
    edges = [0, *itertools.accumulate([700, 1, 0, 66, 3500, 129])]
    leaves, incoming = leaves_for(edges[-1], 6), [random(1, edges[-1], C), random(6, C, 3)]
    got = everything(leaves, on_gpu(edges), incoming)
    assert_same_bits(everything(leaves, on_gpu(edges), incoming), got)
    exact_leaves = [leaf.detach().double().requires_grad_() for leaf in leaves]
    y, final = convolve(*exact_leaves, edges)
    results = (y, final[..., 1:])
    want = (*results, *torch.autograd.grad(results, exact_leaves, incoming))
    for ours, exact in zip(got, want, strict=True):
        assert_within(ours, exact, ONE_ROUNDING[torch.bfloat16])


@needs_gpu_memory(30)
def test_tokens_beyond_32_bit_offsets():
    start = 2**31 // C + 5
    leaves, incoming = leaves_for(start + 100, 1), [random(1, start + 100, C), random(1, C, 3)]
    y, final, dx, *_ = everything(leaves, on_gpu([start, start + 100]), incoming)
    leaves[0], incoming[0] = leaves[0][:, start:], incoming[0][:, start:]
    alone = everything(leaves, on_gpu([0, 100]), incoming)
    assert_same_bits((y[:, start:], final, dx[:, start:]), alone[:3])
    assert not y[:, :start].any() and not dx[:, :start].any()


def test_more_sequences_than_a_short_grid_axis_holds():
    sequences = 70_000
    x, weight = torch.ones(1, 2 * sequences, 24, device="cuda"), torch.ones(24, 4, device="cuda")
    cu_seqlens = torch.arange(0, 2 * sequences + 1, 2, device="cuda")
    y, _ = gdn_ops.causal_conv1d(x, weight, cu_seqlens=cu_seqlens, activation="none")
    assert (y[0, 0::2] == 1).all() and (y[0, 1::2] == 2).all()


def test_a_cuda_graph_follows_boundaries_edited_in_place():
    leaves, incoming = leaves_for(256, 2), [random(1, 256, C), random(2, C, 3)]
    cu_seqlens, graph = on_gpu([0, 64, 256]), torch.cuda.CUDAGraph()
    want = everything(leaves, on_gpu([0, 200, 250]), incoming)
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    with torch.cuda.graph(graph):
        got = everything(leaves, cu_seqlens, incoming)
    cu_seqlens.copy_(on_gpu([0, 200, 250]))
    graph.replay()
    assert_same_bits(got, want)


@pytest.mark.parametrize("tokens, columns", [(1, 3), (1, 4), (3, 3)])
def test_a_full_decoding_batch_does_not_race(tokens, columns):
    x, pool, weight = random(257, tokens, C), random(300, C, columns), random(C, 4)
    indices, want_pool = torch.randperm(300, device="cuda")[:257], pool.clone()
    want, final = convolve(x, weight, None, pool[indices])
    want_pool[indices] = final[..., -columns:].bfloat16()
    y = gdn_ops.causal_conv1d_update(x, pool, indices, weight)
    assert_within(y, want, ONE_ROUNDING[torch.bfloat16], per=0)
    assert_same_bits(pool, want_pool)


@pytest.mark.parametrize("tokens", [1, 2])
@needs_gpu_memory(10)
def test_slots_beyond_32_bit_offsets(tokens):
    last = 2**31 // (3 * C) + 1
    pool = torch.zeros(last + 1, C, 3, device="cuda", dtype=torch.bfloat16)
    x = random(1, tokens, C)
    gdn_ops.causal_conv1d_update(x, pool, on_gpu([last]), random(C, 4))
    assert_same_bits(pool[last, :, -tokens:], x[0].T)
    assert not pool[:last].any()
