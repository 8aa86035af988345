"""The CPU path goes through a sequence's queries in blocks."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import gdn_ops
from gdn_ops.attention.reference import QUERY_BLOCK
from tests.attention.support import assert_attention, gradients_of, in_fp64, make_attention
from tests.harness.compare import assert_within


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [40, 3 * QUERY_BLOCK])
def test_several_blocks_match_fp64(causal, keys):
    queries = (2 * QUERY_BLOCK + 5, 3)
    arguments = make_attention("cpu", "packed-cache", queries, (keys, 7)) | {"causal": causal}
    assert_attention(gdn_ops.gqa_attention(**arguments), arguments)
    d_output = torch.randn_like(arguments["q"])
    got = gradients_of(gdn_ops.gqa_attention, arguments, d_output)
    want = gradients_of(in_fp64, arguments, d_output, torch.float64)
    for name in want:
        assert_within(got[name], want[name], 1e-2)


def largest_allocation(tokens):
    q, k, v = (torch.randn(1, tokens, 2, 16, requires_grad=True) for _ in "qkv")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        gdn_ops.gqa_attention(q, k, v, causal=True)[0].sum().backward()
    return max(event.self_cpu_memory_usage for event in profiler.events())


def test_memory_grows_no_faster_than_the_tokens():
    assert largest_allocation(20 * QUERY_BLOCK) <= 11 * largest_allocation(2 * QUERY_BLOCK)
