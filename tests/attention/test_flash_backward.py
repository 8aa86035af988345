"""What the backward hands to PyTorch's flash kernel, checked on the CPU against a model of it."""

import itertools

import pytest
import torch

import gdn_ops
from gdn_ops.attention.arguments import Attention
from gdn_ops.attention.flash_backward import flash_backward
from tests.attention.support import LAYOUTS, gradients_of, in_fp64, make_attention
from tests.harness.compare import assert_within


def modelled_kernel(
    d_out, q, k, v, out, lse, edges, key_edges, longest, longest_keys, *rest, scale
):
    """It trusts `out` and `lse`, and writes only the rows of sequences that are short enough."""
    _, causal, _, _ = rest
    assert all(x.is_contiguous() for x in (d_out, q, k, v, out, lse)) and not lse.isneginf().any()
    gradients = [torch.full_like(x, torch.nan) for x in (q, k, v)]
    if edges is None:
        places = [(n, n, lse[n]) for n in range(len(q))]
    else:
        assert edges.dtype == key_edges.dtype == torch.int32 and lse.shape == q.shape[1::-1]
        spans = ([slice(*x) for x in itertools.pairwise(e.tolist())] for e in (edges, key_edges))
        places = [(rows, keys, lse[:, rows]) for rows, keys in zip(*spans, strict=True)]
    group = q.shape[-2] // k.shape[-2]
    for rows, keys, sums in places:
        if len(q[rows]) > longest or len(k[keys]) > longest_keys:
            continue
        Q, dO, output = (x[rows].transpose(0, 1) for x in (q, d_out, out))
        K, V = (x[keys].repeat_interleave(group, 1).transpose(0, 1) for x in (k, v))
        P = (scale * Q @ K.mT - sums[..., None]).exp()
        P = P.tril(K.shape[1] - Q.shape[1]) if causal else P
        dS = scale * P * (dO @ V.mT - (dO * output).sum(-1, keepdim=True))
        gradients[0][rows] = (dS @ K).transpose(0, 1)
        for gradient, x in zip(gradients[1:], (dS.mT @ Q, P.mT @ dO), strict=True):
            gradient[keys] = x.unflatten(0, (-1, group)).sum(1).transpose(0, 1)
    return tuple(gradients)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reaches_the_kernel_in_a_form_that_it_takes(layout, causal):
    lengths = (9, 0, 4, 1), (7, 5, 0, 33)
    arguments = make_attention("cpu", layout, *lengths, dim=16, dtype=torch.float32, causal=causal)
    call, d_output = (
        Attention(**dict.fromkeys(Attention._fields) | arguments),
        torch.randn_like(arguments["q"]),
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_backward", modelled_kernel, "CPU")
        got = flash_backward(call, d_output, *gdn_ops.gqa_attention(**arguments))
    want = gradients_of(in_fp64, arguments, d_output, torch.float64)
    for name, gradient in zip("qkv", got, strict=True):
        assert_within(gradient, want[name], 2e-6, name=name)
