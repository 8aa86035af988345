"""Keeps compiled CuTe DSL kernels in memory and on disk.

An entry is an object file followed by its SHA-256, since the loader aborts the process on a damaged
object. Entries appear by rename, so processes need no lock: at worst two of them compile the same
kernel. A cache that cannot be read or written costs a compilation and nothing else.
"""

import atexit
import contextlib
import hashlib
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import torch

from gdn_ops._runtime.fingerprint import source_fingerprint
from gdn_ops._runtime.notice import announced

Kernel = Callable[..., object]
Variant = TypeVar("Variant", bound=Hashable)
Entry = tuple[Callable[[Any, str], Any], Any, int]  # the arguments of `cached_kernel`

_SYMBOL = "gdn_ops_kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size
_kernels: dict[Entry, Kernel] = {}
_compiling = threading.Lock()  # the DSL keeps its compiler's state in globals
# In a rehearsal, `cached_kernel` only lists here the kernels that are not in memory.
wanted: ContextVar[list[Entry] | None] = ContextVar("wanted", default=None)
_processes: dict[Entry, subprocess.Popen[bytes]] = {}
# Not `multiprocessing`, which would fork a CUDA context or else run the caller's `__main__` again.
# Collecting garbage would take a tenth of the process's short life.
_PROGRAM = """
import gc, os, pickle, sys
gc.disable()
sys.path[:] = sys.argv[2:]
from gdn_ops._runtime.cute_cache import _compile_to_disk
_compile_to_disk(pickle.loads(bytes.fromhex(sys.argv[1])))
os._exit(0)
"""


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
    if (listed := wanted.get()) is not None:
        if key not in _kernels and key not in listed:
            listed.append(key)
        return lambda *arguments: None
    with _compiling:
        if key not in _kernels:
            with announced():
                _kernels[key] = _load_or_compile(key)
        return _kernels[key]


def is_stored(entry: Entry) -> bool:
    return os.path.exists(_entry_path(entry))


def is_at_hand(entry: Entry) -> bool:
    """Whether it is on disk, or on its way there."""
    return entry in _processes or is_stored(entry)


def compile_elsewhere(entry: Entry) -> None:
    """Start a process on it, since the DSL compiles one kernel at a time and holds the GIL.

    `cached_kernel` waits for the process, and compiles the kernel itself if that stored nothing.
    """
    with _compiling:
        if entry in _kernels or is_at_hand(entry):
            return
        _processes[entry] = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, pickle.dumps(entry).hex(), *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        )
    atexit.register(process.wait)
    atexit.register(process.kill)  # which runs first


def _compile_to_disk(entry: Entry) -> Any:
    build, variant, arch = entry
    _store(compiled := build(variant, compile_options(arch)), _entry_path(entry))
    return compiled


def _load_or_compile(entry: Entry) -> Kernel:
    if (process := _processes.pop(entry, None)) is not None:
        process.wait()
    if (kernel := _load(path := _entry_path(entry))) is not None:
        return kernel
    compiled = _compile_to_disk(entry)
    return _load(path) or compiled  # the loaded function has no Python wrapper


def _has_baseline_cpu() -> bool:
    return platform.machine() == "x86_64"


def _target_baseline_cpu(kernel: Any) -> None:
    """So that an image's cache serves other hosts than the one that built it.

    The DSL's `--host-target` excludes TVM FFI, but each function may name its own target.
    """
    from cutlass._mlir import ir

    with (module := kernel.ir_module).context:
        for function in (x.operation for x in module.body.operations):
            if function.name == "llvm.func":
                function.attributes["target_cpu"] = ir.StringAttr.get("x86-64")
                features = ir.Attribute.parse('#llvm.target_features<["+sse2"]>')
                function.attributes["target_features"] = features


def _entry_path(entry: Entry) -> Path:
    import cutlass
    import tvm_ffi

    build, variant, arch = entry
    cpu = [platform.machine()]
    if not _has_baseline_cpu():  # the host code then uses every instruction that this one has
        cpu += sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    description = f"{build.__module__}.{build.__qualname__} {variant!r} {arch}"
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
    if _has_baseline_cpu():
        _target_baseline_cpu(kernel)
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
