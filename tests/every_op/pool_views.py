"""Runs a mutating op under Inductor on one layer of a larger buffer, taken inside the graph."""

import contextlib

import torch
from torch._inductor.utils import run_and_get_code

from tests.every_op.calls import arguments_of, as_function, for_cases, mutated_names, tensors_in

# name -> (what the graph is given, dynamic shapes, inference mode)
VIEWS = {
    "dynamic": (lambda buffer: buffer, True, False),
    "offset-input": (lambda buffer: buffer[1:], False, True),
}


def for_pool_cases(device):
    """One case for each op that mutates a pool."""
    seen = set()

    def is_first(case):
        first = case.op not in seen and mutated_names(case) == ["pool"]
        seen.add(case.op)
        return first

    return for_cases(device, is_first)


def assert_view_is_updated_in_place(case, view, device):
    given, dynamic, inference = VIEWS[view]
    call, tensors = as_function(case, arguments_of(case, device))
    pool = tensors.pop("pool")
    original = torch.randn(4, *pool.shape, device=device).to(pool.dtype)
    want, got = original.clone(), original.clone()

    def step(buffer, tensors):
        return call(pool=buffer[1], **tensors)

    with torch.inference_mode() if inference else contextlib.nullcontext():
        want_result = step(given(want), tensors)
        compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
        got_result, (code,) = run_and_get_code(compiled, given(got), tensors)
    assert not torch.equal(want, original)
    torch.testing.assert_close([got, *tensors_in(got_result)], [want, *tensors_in(want_result)])
    # A copy of the pool would be a kernel of Inductor's own making.
    assert "cpp_fused" not in code and "triton_poi_fused" not in code
