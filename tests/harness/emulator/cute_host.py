"""Runs a CuTe DSL kernel's real host code, linked to a stand-in for the CUDA runtime."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from gdn_ops._runtime import cute_cache
from tests.harness.emulator.errors import Unsupported
from tests.harness.emulator.launch import Launch
from tests.harness.emulator.program import Program
from tests.harness.emulator.ptx import parse

_RUNTIME = Path(__file__).with_name("cuda_runtime.c")
_CLUSTER_SHAPE, _PROGRAMMATIC_SERIALISATION = 4, 6  # of cudaLaunchAttributeID
_kernels, _linked = {}, {}  # outlive each context, so that a variant compiles once


class _Attribute(ctypes.Structure):
    _fields_ = [("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16)]


class _Config(ctypes.Structure):
    _fields_ = [
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    ]


_LaunchHook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_Config), ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p)
)


def ptx_directory():
    """Errors cite lines of the files kept here."""
    directory = Path(tempfile.gettempdir(), f"gdn_ops-emulator-{os.getuid()}")
    directory.mkdir(exist_ok=True)
    return directory


class HostFunction:
    """Takes the compiled function's arguments, and hands its launches to `submit`."""

    submit = None

    def __init__(self, compiled, name):
        import tvm_ffi

        origin = ptx_directory() / f"{name}.ptx"
        origin.write_text(compiled.__ptx__)
        kernels = parse(compiled.__ptx__, str(origin))
        self.programs = {name.encode(): Program(kernel) for name, kernel in kernels.items()}
        with tempfile.TemporaryDirectory() as scratch:
            code, library = f"{scratch}/host.o", f"{scratch}/{name}.so"
            compiled.export_to_c(code, function_name="host")
            link = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, code, _RUNTIME]
            subprocess.run([*link, tvm_ffi.libinfo.find_libtvm_ffi()], check=True)
            self.library = ctypes.CDLL(library)
        self.hook = _LaunchHook(self._record)
        self.library.set_launch_hook(self.hook)
        entry = ctypes.cast(self.library["__tvm_ffi_host"], ctypes.c_void_p).value
        self.function = tvm_ffi.Function.__from_extern_c__(entry, keep_alive_object=self.library)

    def _record(self, config, name, arguments):
        """Only records, since an exception cannot pass through the host code."""
        config, program = config.contents, self.programs[name]
        sizes = [parameter.size for parameter in program.kernel.parameters]
        parameters = [ctypes.string_at(arguments[i], size) for i, size in enumerate(sizes)]
        attributes = {x.id: x.value for x in config.attributes[: config.attribute_count]}
        self.clustered |= max(attributes.get(_CLUSTER_SHAPE, [1])[:3]) > 1
        overlaps = bool(attributes.get(_PROGRAMMATIC_SERIALISATION, [0])[0])
        shape = tuple(config.grid), tuple(config.block), config.shared_bytes
        self.launches.append(Launch(program, *shape, parameters, overlaps))
        return 0

    def __call__(self, *arguments):
        if HostFunction.submit is None:
            raise RuntimeError("this kernel was compiled for the emulator, which is not active")
        self.launches, self.clustered = [], False
        result = self.function(*arguments)
        if self.clustered:
            raise Unsupported("the emulator has no clusters of several blocks")
        HostFunction.submit(self.launches)
        return result


@contextlib.contextmanager
def divert_cute(submit):
    """`cached_kernel` gives `HostFunction`s, and leaves its caches as they were."""
    product_options = cute_cache.compile_options

    def options(arch):
        return f"{product_options(arch)} --keep-ptx --dump-dir {dumps}"

    def link(compiled, path):
        _linked[path.stem] = HostFunction(compiled, path.stem)

    with (
        tempfile.TemporaryDirectory() as dumps,
        mock.patch.object(HostFunction, "submit", submit),
        # A CPU tensor's device index is -1, and its stream the default one.
        mock.patch.multiple(
            torch._C, create=True, _cuda_getDevice=lambda: -1, _cuda_getCurrentRawStream=lambda _: 0
        ),
        mock.patch.multiple(
            cute_cache,
            compile_options=options,
            _kernels=_kernels,
            _store=link,
            _load=lambda path: _linked.pop(path.stem, None),
        ),
    ):
        yield
