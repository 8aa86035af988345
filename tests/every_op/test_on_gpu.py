"""Every op's cases under Inductor and in a CUDA graph. Value tests judge the eager results."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.every_op.calls import (
    arguments_of,
    as_function,
    for_cases,
    layouts,
    mutated_names,
    op_of,
    tensors_in,
)
from tests.every_op.pool_views import VIEWS, assert_view_is_updated_in_place, for_pool_cases
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.cuda import capture, no_host_sync

pytestmark = pytest.mark.gpu


def results_and_pools(case, call, tensors):
    return tensors_in([call(**tensors), *(tensors[name] for name in mutated_names(case))])


@for_cases("cuda")
def test_inductor_with_dynamic_shapes_equals_eager(case):
    """This is the compiled function's first call, so an update applied twice would show."""
    call, tensors = as_function(case, arguments_of(case, "cuda"))
    want = results_and_pools(case, call, tensors)
    call, tensors = as_function(case, arguments_of(case, "cuda"))
    got = results_and_pools(case, torch.compile(call, fullgraph=True, dynamic=True), tensors)
    assert layouts(got) == layouts(want)
    for compiled, eager in zip(got, want, strict=True):
        # Other alignment hints may order a sum differently, which flips a few last bits.
        assert_within(compiled, eager, 1e-5 if eager.dtype.itemsize > 2 else 1e-3)


@for_cases("cuda")
def test_graph_replay_equals_eager(case):
    call, tensors = as_function(case, arguments_of(case, "cuda"))
    graph, got = capture(lambda: results_and_pools(case, call, tensors))
    _, others = as_function(case, arguments_of(case, "cuda"))
    for own, tensor in zip(tensors_in(tensors), tensors_in(others), strict=True):
        if tensor.is_floating_point():
            tensor *= 0.75
        own.copy_(tensor)
    graph.replay()
    with no_host_sync():
        want = results_and_pools(case, call, others)
    assert_same_bits(got, want)


@for_cases("cuda")
def test_fakes_have_the_real_strides(case):
    real = layouts(op_of(case)(**arguments_of(case, "cuda")))
    with FakeTensorMode():
        assert layouts(op_of(case)(**case.make("cuda"))) == real


@pytest.mark.parametrize("view", VIEWS)
@for_pool_cases("cuda")
def test_inductor_updates_a_view_taken_inside_the_graph(case, view):
    assert_view_is_updated_in_place(case, view, "cuda")
