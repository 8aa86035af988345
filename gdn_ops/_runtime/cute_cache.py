"""Keeps compiled CuTe DSL kernels in memory and on disk.

An entry is an object file followed by its SHA-256, since the loader aborts the process on a damaged
object. Entries appear by rename, so processes need no lock: at worst two of them compile the same
kernel. A cache that cannot be read or written costs a compilation and nothing else.
"""

import contextlib
import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch

from gdn_ops._runtime.fingerprint import source_fingerprint

Kernel = Callable[..., object]
Variant = TypeVar("Variant", bound=Hashable)

_SYMBOL = "gdn_ops_kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size
_kernels: dict[tuple[object, ...], Kernel] = {}
_compiling = threading.Lock()  # the DSL keeps its compiler's state in globals


def cache_directory() -> Path:
    if chosen := os.environ.get("GDN_OPS_CACHE_DIR"):
        return Path(chosen, "cute")
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "gdn_ops", "cute")


def compile_options(arch: int) -> str:
    suffix = "a" if arch == 90 else ""  # for wgmma
    return f"--enable-tvm-ffi --gpu-arch sm_{arch}{suffix}"


def cached_kernel(build: Callable[[Variant, str], Any], variant: Variant, arch: int) -> Kernel:
    """The result of `build(variant, options)`, which calls `cute.compile` with those options.

    `repr(variant)` must tell apart everything that changes the generated code.
    """
    key = (build, variant, arch)
    with _compiling:
        if key not in _kernels:
            path = _entry_path(f"{build.__module__}.{build.__qualname__} {variant!r} {arch}")
            kernel = _load(path)
            if kernel is None:
                compiled = build(variant, compile_options(arch))
                _store(compiled, path)
                kernel = _load(path) or compiled  # the loaded function has no Python wrapper
            _kernels[key] = kernel
        return _kernels[key]


def is_in_memory(build: Callable[[Variant, str], Any], variant: Variant, arch: int) -> bool:
    return (build, variant, arch) in _kernels


def _entry_path(description: str) -> Path:
    import cutlass
    import tvm_ffi

    # The host code uses every instruction that the compiling CPU has, and would crash on others.
    cpu = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    toolchain = (cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__, cpu)
    key = f"{description} {toolchain} {source_fingerprint()}"
    return cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.o"


def _load(path: Path) -> Kernel | None:
    from cutlass.base_dsl.common import DSLRuntimeError
    from cutlass.runtime import load_module

    with contextlib.suppress(OSError, RuntimeError, DSLRuntimeError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]:
            return getattr(load_module(str(path), enable_tvm_ffi=True), _SYMBOL)
    return None


def _store(kernel: Any, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            kernel.export_to_c(str(draft), function_name=_SYMBOL)
            code = draft.read_bytes()
            draft.write_bytes(code + hashlib.sha256(code).digest())
            draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"gdn_ops cannot write its kernel cache in {path.parent} ({error.strerror}), so every "
            "process will compile anew; set GDN_OPS_CACHE_DIR to a writable directory",
            stacklevel=1,
        )
