"""Every case's kernels, compiled without a GPU as eager mode, Inductor and export would."""

import contextvars
import importlib.util
import re
from unittest import mock

import pytest
import torch
import triton
from torch._inductor.codegen.wrapper import (
    user_defined_triton_kernel_transitive_closure_source_code,
)
from triton.compiler import ASTSource
from triton.runtime import _allocation

from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.delta_rule.chunked import plan
from tests.every_op.calls import (
    arguments_of,
    as_function,
    for_cases,
    launches_in,
    op_of,
    trace_kernel_path,
)
from tests.harness.offline import compile_only

for_kernel_cases = for_cases("cuda", lambda case: case.launches > 0)


def compiled_kernels(case, arch):
    arguments = arguments_of(case, "cpu", kernels=True)
    with compile_only(arch) as kernels:
        op_of(case)(**arguments)
    assert kernels
    return kernels


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@for_kernel_cases
def test_kernels_fit_in_shared_memory(case, arch):
    for kernel in compiled_kernels(case, arch):
        assert kernel.metadata.shared <= KNOWN_GPUS[arch].shared_memory, kernel.name


@for_kernel_cases
def test_descriptors_have_an_allocator_on_any_thread_and_are_off_without_scratch(case):
    """Backward runs on a thread of its own. AOTInductor 2.11 gives one block its scratch."""
    new_thread = contextvars.Context()
    kernels = new_thread.run(compiled_kernels, case, 90)
    if any(kernel.metadata.global_scratch_size for kernel in kernels):
        allocator = new_thread.run(_allocation._allocator.get)
        assert not isinstance(allocator, _allocation.NullAllocator)
    with mock.patch.object(plan, "_lacks_scratch", lambda _: True):
        assert not any(kernel.metadata.global_scratch_size for kernel in compiled_kernels(case, 90))


@for_kernel_cases
def test_dynamic_shapes_keep_wide_accesses_and_fp32(case):
    """Inductor has no divisibility hint for a symbolic integer, and declares floats fp64."""
    graph = trace_kernel_path(*as_function(case, arguments_of(case, "meta")))
    kernels = [x for x in compiled_kernels(case, 90) if x.name != "copy_cu_seqlens_kernel"]
    for launch, eager in zip(launches_in(graph), kernels, strict=True):
        ptx = as_inductor_compiles(eager, launch.kwargs["kwargs"]).asm["ptx"]
        assert wide_accesses(ptx) >= wide_accesses(eager.asm["ptx"]), eager.name
        assert not re.search(r"\b(add|sub|mul|fma|div)(\.\w+)*\.f64", ptx), eager.name


@pytest.mark.slow
@for_kernel_cases
def test_the_source_that_inductor_gathers_is_the_whole_kernel(case, tmp_path):
    """It copies the globals that a body names into one file, and so misses a default's."""
    for kernel in compiled_kernels(case, 90):
        source, path = kernel.src, tmp_path / f"{kernel.name}.py"
        text = user_defined_triton_kernel_transitive_closure_source_code(source.fn)
        path.write_text(f"import triton\nimport triton.language as tl\n@triton.jit\n{text}")
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("m", path))
        module.__loader__.exec_module(module)
        gathered = getattr(module, source.fn.__name__)
        source = ASTSource(gathered, source.signature, source.constants, source.attrs)
        options = {x: getattr(kernel.metadata, x) for x in ("num_warps", "num_stages")}
        options |= {"debug": True, "sanitize_overflow": False}
        again = triton.compile(source, kernel.metadata.target, options)
        for operation in ("tt.load", "tt.store", "tt.assert", "tt.dot"):
            assert again.asm["ttir"].count(operation) == kernel.asm["ttir"].count(operation)


def as_inductor_compiles(kernel, traced_arguments):
    source = kernel.src
    values = {n: x.meta["val"] for n, x in traced_arguments.items() if isinstance(x, torch.fx.Node)}
    unhinted = {
        (source.fn.arg_names.index(name),)
        for name, x in values.items()
        if isinstance(x, torch.SymInt) and x.node.expr % 16 != 0
    }
    hints = {path: [] if path in unhinted else hint for path, hint in source.attrs.items()}
    signature = {name: "fp64" if t == "fp32" else t for name, t in source.signature.items()}
    if (hints, signature) == (source.attrs, source.signature):
        return kernel
    options = {name: getattr(kernel.metadata, name) for name in ("num_warps", "num_stages")}
    source = ASTSource(source.fn, signature, source.constants, hints)
    return triton.compile(source, kernel.metadata.target, options)


def wide_accesses(ptx):
    """The kinds of 16-byte global access that a kernel has."""
    kinds = {
        "load": r"ld\.global[\w.:]*\.(v4\.[bf]32|v2\.b64)",
        "store": r"st\.global[\w.:]*\.(v4\.[bf]32|v2\.b64)",
        "async copy": r"cp\.async\.cg",
    }
    return {kind for kind, pattern in kinds.items() if re.search(pattern, ptx)}
