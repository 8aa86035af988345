"""Resolves the `backend` argument that every op takes."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from typing import Literal, get_args

import torch

from gdn_ops._runtime.checks import check_choice
from gdn_ops._runtime.device import gpu_of, runs_kernels

Backend = Literal["auto", "triton", "cute", "reference"]
BACKENDS = get_args(Backend)
OLDEST_CUTE = (4, 8)
_packages_may_call_python = False


@contextlib.contextmanager
def cute_in_packages() -> Iterator[None]:
    """Give the AOTInductor packages that are built inside the kernels of `torch.compile`.

    Elsewhere `backend="auto"` builds a package of Triton kernels, which needs no Python. Here it
    calls into gdn_ops wherever a CuTe DSL kernel is faster, so import gdn_ops before loading it.
    An exported program is the same either way: only `aoti_compile_and_package` need be inside.
    """
    global _packages_may_call_python
    previous, _packages_may_call_python = _packages_may_call_python, True
    try:
        yield
    finally:
        _packages_may_call_python = previous


@functools.cache
def cute_is_installed() -> bool:
    """Other packages bring older releases, on which our kernels cannot be imported."""
    found = importlib.metadata.distributions(name="nvidia-cutlass-dsl")
    version = next((tuple(map(int, re.findall(r"\d+", x.version))) for x in found), ())
    return version >= OLDEST_CUTE and all(map(importlib.util.find_spec, ("cutlass", "tvm_ffi")))


@functools.cache
def _cute_compiles_for(arch: int) -> bool:
    import cutlass

    return f"sm_{arch}" in cutlass.Arch.__members__


def choose_backend(
    backend: str,
    device: torch.device,
    unsupported_reason: str | None = "this op has no CuTe DSL kernel",
    prefer_cute: bool = False,
) -> str:
    """Return "triton", "cute" or "reference", or say why the one asked for cannot run.

    `unsupported_reason` says why the op's CuTe DSL kernel cannot take this call, if it cannot.
    """
    check_choice("backend", backend, BACKENDS)
    on_gpu = runs_kernels(device)
    if backend == "reference" or (backend == "auto" and not on_gpu):
        return "reference"
    if not on_gpu:
        raise ValueError(f"backend {backend!r} needs CUDA tensors, got tensors on {device}")
    if (arch := gpu_of(device).arch) < 80:
        raise ValueError(
            f"backend {backend!r} needs a GPU of sm_80 or later, got sm_{arch}; "
            "pass backend='reference'"
        )
    # AOTInductor builds Triton kernels into a package, but would call Python for CuTe DSL.
    prefer_cute = prefer_cute and (_packages_may_call_python or not torch.compiler.is_exporting())
    if backend == "triton" or (backend == "auto" and not prefer_cute):
        return "triton"
    if unsupported_reason is None and not cute_is_installed():
        unsupported_reason = "it needs CuTe DSL 4.8 or later, which comes with our 'cute' extra"
    elif unsupported_reason is None and not _cute_compiles_for(arch):
        unsupported_reason = f"the installed CuTe DSL cannot compile for sm_{arch}"
    if backend == "cute" and unsupported_reason is not None:
        raise ValueError(f"backend 'cute' cannot run: {unsupported_reason}")
    return "cute" if unsupported_reason is None else "triton"
