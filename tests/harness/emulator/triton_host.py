"""Compiles Triton launches for sm_90 and emulates their PTX."""

import contextlib
import math
import struct
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from tests.harness.emulator.cute_host import ptx_directory
from tests.harness.emulator.formats import LANES
from tests.harness.emulator.global_races import History
from tests.harness.emulator.launch import Launch
from tests.harness.emulator.program import Program
from tests.harness.emulator.ptx import parse
from tests.harness.offline import compile_only

_FLOAT_FORMATS = {"fp32": "f", "fp64": "d"}
_programs = {}


def _program(compiled):
    if compiled.hash not in _programs:
        origin = ptx_directory() / f"{compiled.name}-{compiled.hash[:16]}.ptx"
        origin.write_text(compiled.asm["ptx"])
        (kernel,) = parse(compiled.asm["ptx"], str(origin)).values()
        _programs[compiled.hash] = Program(kernel)
    return _programs[compiled.hash]


def _flatten(kinds, values):
    """The arguments that reach the kernel: tuples are spread out, and constants left off."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value)
        elif kind in _FLOAT_FORMATS:
            yield struct.pack(_FLOAT_FORMATS[kind], value)
        elif kind != "constexpr":
            yield struct.pack("q", value.data_ptr() if kind[0] == "*" else value)


@contextlib.contextmanager
def divert_triton(submit):
    with compile_only(90):
        compile_kernel, history = JITFunction.run, History()

        def run(self, *args, grid, warmup, **kwargs):
            compiled = compile_kernel(self, *args, grid=grid, warmup=warmup, **kwargs)
            named = {p.name: p.default for p in self.params}
            named |= dict(zip(self.arg_names, args, strict=False)) | kwargs
            grid = (*(grid(named) if callable(grid) else grid), 1, 1)[:3]
            if warmup or not math.prod(grid):
                return compiled
            program, metadata = _program(compiled), compiled.metadata
            scratch = torch.empty(math.prod(grid) * metadata.global_scratch_size, dtype=torch.uint8)
            signature = compiled.src.signature
            values = [*_flatten(signature.values(), [named[name] for name in signature])]
            values += _flatten(("*i8", "i64"), (scratch, 0))  # the second is the profiler's scratch
            parameters = zip(values, program.kernel.parameters, strict=True)
            values = [value[: parameter.size] for value, parameter in parameters]
            block = (metadata.num_warps * LANES, 1, 1)
            submit(
                [Launch(program, grid, block, metadata.shared, values, metadata.launch_pdl)],
                history,
            )
            return compiled

        with mock.patch.object(JITFunction, "run", run):
            yield
