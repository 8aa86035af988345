"""Faults that pass opcheck and plain export, and show only in compiled code."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.codecache import FxGraphHashDetails

import gdn_ops
from gdn_ops._runtime import fingerprint
from tests.every_op.calls import (
    arguments_of,
    as_function,
    cpp_wrapper_scales_scratch,
    for_cases,
    inductor_copies,
    inductor_nodes,
    launches_in,
    mutated_names,
    tensors_in,
    trace_kernel_path,
)
from tests.every_op.case import all_cases
from tests.every_op.pool_views import VIEWS, assert_view_is_updated_in_place, for_pool_cases


@for_cases("cuda")
def test_graph_keeps_every_launch_and_writes_only_what_the_schema_says(case):
    """A host-side descriptor makes a launch vanish. A falsely written input is cloned."""
    call, tensors = as_function(case, arguments_of(case, "meta"))

    def versions():
        return {name: [x._version for x in tensors_in(held)] for name, held in tensors.items()}

    before = versions()
    graph = trace_kernel_path(call, tensors)
    assert len(launches_in(graph)) == case.launches
    assert [name for name, now in versions().items() if now != before[name]] == mutated_names(case)


@for_cases("cuda", lambda case: case.launches and case.make("meta").get("cu_seqlens") is not None)
def test_inductor_keeps_the_private_copy_of_cu_seqlens(case):
    """Without it Inductor clones the graph's input for each launch, and torch 2.11 then aborts."""
    call, tensors = as_function(case, arguments_of(case, "cpu", kernels=True))
    assert [x for x in inductor_copies(call, **tensors) if not x.is_floating_point()] == []


@pytest.mark.parametrize("view", VIEWS)
@for_pool_cases("cpu")
def test_inductor_updates_a_view_taken_inside_the_graph(case, view):
    assert_view_is_updated_in_place(case, view, "cpu")


def test_compile_caches_are_keyed_on_our_source_whatever_the_user_sets(request):
    pool, x, weight = torch.zeros(2, 8, 3), torch.randn(1, 8), torch.randn(8, 4)

    @torch._inductor.config.patch(unsafe_marked_cacheable_functions={"torch.ops.user.op": "1"})
    @torch.compiler.config.patch(cache_key_tag="the user's")
    def is_served_from_cache():
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(gdn_ops.causal_conv1d_update, fullgraph=True)
        compiled(x, pool, torch.tensor([1]), weight)
        return bool(
            counters["aot_autograd"]["autograd_cache_hit"]
            or counters["inductor"]["fxgraph_cache_hit"]
        )

    is_served_from_cache()
    assert is_served_from_cache()
    request.addfinalizer(fingerprint.key_compile_caches_on_source)
    with mock.patch.object(fingerprint, "source_fingerprint", lambda: "edited"):
        fingerprint.key_compile_caches_on_source()
    assert not is_served_from_cache()


def test_that_key_holds_on_every_thread():
    def keyed_on():
        return repr(vars(FxGraphHashDetails(None, [], {}, [])))

    with ThreadPoolExecutor(1) as thread:
        assert fingerprint.source_fingerprint() in thread.submit(keyed_on).result()


@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_tma_is_used_where_inductor_gives_every_program_its_scratch(cpp_wrapper):
    has_scratch = not cpp_wrapper or cpp_wrapper_scales_scratch()
    (case,) = (x for x in all_cases() if x.id == "chunk_gated_delta_rule-packed")
    call, tensors = as_function(case, arguments_of(case, "cpu", kernels=True))
    compiled = torch.compile(call, fullgraph=True, options={"cpp_wrapper": cpp_wrapper})
    launches = [x.kwargs for x in inductor_nodes(compiled, **tensors) if "kernel_idx" in x.kwargs]
    arguments = (
        x["kwargs"] | kernel_side_table.get_constant_args(x["constant_args_idx"]) for x in launches
    )
    (uses_tma,) = (x["TMA"] for x in arguments if "TMA" in x)
    assert has_scratch or not uses_tma
    assert uses_tma or cpp_wrapper
