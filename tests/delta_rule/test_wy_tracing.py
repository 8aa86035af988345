"""The WY stages chained under Inductor with dynamic shapes, all reading one cu_seqlens."""

import pytest
import torch

import gdn_ops
from tests.delta_rule.wy_cases import CHUNK, maker
from tests.every_op.calls import inductor_copies

draw = maker("k", "v", "beta", "g")


def chain(k, v, beta, g, cu_seqlens):
    G = gdn_ops.chunk_gate_cumsum(g, cu_seqlens=cu_seqlens, chunk_size=CHUNK)
    A = gdn_ops.wy_inverse(k, beta, G, cu_seqlens=cu_seqlens, chunk_size=CHUNK)
    return gdn_ops.recompute_w_u(k, v, beta, G, A, cu_seqlens=cu_seqlens)


def test_inductor_copies_no_input():
    assert inductor_copies(chain, **draw("cpu")) == []


@pytest.mark.gpu
def test_compiled_results_and_gradients_equal_eager_ones():
    *leaves, cu_seqlens = draw("cuda").values()
    leaves = [x.requires_grad_() for x in leaves]

    def everything(function):
        results = function(*leaves, cu_seqlens)
        return *results, *torch.autograd.grad(results, leaves, [x.detach() for x in results])

    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    torch.testing.assert_close(everything(compiled), everything(chain))
