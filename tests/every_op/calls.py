"""What the generic tests do with a case: call it, trace it and describe its results."""

from unittest import mock

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import compile_fx
from torch._inductor.codegen.common import TritonScratchWorkspace
from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides
from torch.utils._pytree import tree_leaves

from tests.every_op.case import all_cases
from tests.harness.offline import compile_only


def registered_ops(twins=False):
    """The ops that have cases, or else their opaque twins, which tracing those cases reaches."""
    import gdn_ops  # noqa: F401

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gdn::")]
    return sorted(name[5:] for name in names if name.startswith("gdn::_opaque_") == twins)


def op_of(case):
    return getattr(torch.ops.gdn, case.op).default


def for_cases(device=None, where=lambda case: True):
    cases = [case for case in all_cases() if device in (None, *case.devices) and where(case)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def arguments_of(case, device, gradients=False, kernels=False):
    """The same values on every call. `kernels` is for CPU tensors under a simulated GPU."""
    torch.manual_seed(0)
    arguments = case.make(device)
    if kernels and "backend" in arguments:
        arguments["backend"] = "triton"
    for name in case.differentiable if gradients else ():
        arguments[name] = arguments[name].detach().requires_grad_()
    return arguments


def mutated_names(case):
    arguments = op_of(case)._schema.arguments
    return [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]


def tensors_in(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def layouts(result):
    """Shape, dtype and strides, less those that no element depends on."""
    return [
        (tuple(x.shape), x.dtype, [x.stride(d) for d in range(x.dim()) if x.shape[d] > 1])
        for x in tensors_in(result)
    ]


def as_function(case, arguments):
    """The op as a function of its tensors alone; tracing would make other numbers symbolic."""
    op = op_of(case)
    tensors = {name: x for name, x in arguments.items() if tensors_in(x)}
    constants = {name: x for name, x in arguments.items() if name not in tensors}

    def call(**tensors):
        return op(**tensors, **constants)

    return call, tensors


def trace_kernel_path(function, tensors):
    """The AOT graph that a GPU would compile with dynamic shapes, from meta tensors."""
    backend = AotEagerAndRecordGraphs()
    with compile_only(90):
        torch.compile(function, backend=backend, fullgraph=True, dynamic=True)(**tensors)
    return backend.fw_graphs[0].graph


def launches_in(graph):
    """The Triton launches, but for the copies of cu_seqlens, of which traced code makes more."""
    target = torch.ops.higher_order.triton_kernel_wrapper_functional
    nodes = graph.find_nodes(op="call_function", target=target)
    kernels = (kernel_side_table.get_kernel(node.kwargs["kernel_idx"]) for node in nodes)
    return [
        n for n, k in zip(nodes, kernels, strict=True) if k.fn.__name__ != "copy_cu_seqlens_kernel"
    ]


class _PassesDone(Exception):
    pass


def inductor_nodes(compiled, *args, **kwargs):
    """The graph of the kernel path after Inductor's own passes.

    Those need no GPU, unlike what follows them. They skip meta tensors, so pass CPU ones.
    """
    run_passes, nodes = compile_fx._recursive_post_grad_passes, []

    def run_passes_and_stop(module, *args, **kwargs):
        run_passes(module, *args, **kwargs)
        nodes.extend(module.graph.nodes)
        raise _PassesDone

    with (
        compile_only(90),
        mock.patch.object(compile_fx, "_recursive_post_grad_passes", run_passes_and_stop),
        pytest.raises(Exception, match="_PassesDone"),
    ):
        compiled(*args, **kwargs)
    return nodes


def packaged_nodes(program):
    """What AOTInductor is given to build a program on the kernel path, from CPU tensors."""
    return inductor_nodes(torch._inductor.aoti_compile_and_package, program)


def python_ops_in(nodes):
    """A mutating op is the first argument of a node that makes it functional."""
    names = (str(x) for node in nodes for x in (node.target, *node.args[:1]))
    return sorted(name.split(".")[1] for name in names if name.startswith("gdn."))


def cpp_wrapper_scales_scratch():
    """Whether this torch's gives each program of a kernel's grid its own."""
    workspace = TritonScratchWorkspace(128, lambda: "uint8")
    lines, _ = CUDADeviceOpOverrides().cpp_scratch(0, workspace)
    return "grid_0" in lines[0]


def inductor_copies(function, *args, **kwargs):
    """The copies left in such a graph with dynamic shapes."""
    nodes = inductor_nodes(torch.compile(function, fullgraph=True, dynamic=True), *args, **kwargs)
    aten = torch.ops.aten
    return [
        node.meta["val"]
        for node in nodes
        if node.target is aten.clone.default
        or (node.target is aten.copy_.default and node.args[0] is not node.args[1])
    ]
