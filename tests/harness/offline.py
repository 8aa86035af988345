"""Compiles Triton kernels for any architecture without a GPU, and reads what came out."""

import collections
import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from gdn_ops._runtime.device import simulate


@contextlib.contextmanager
def compile_only(arch):
    """Every launch inside compiles for `sm_<arch>`, joins the yielded list and runs nothing."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: f"sm{arch}",  # keys each kernel's cache
        get_current_stream=lambda device: 0,
    )
    kernels, run = [], JITFunction.run

    def compile_kernel(self, *args, grid, warmup, **kwargs):
        kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))
        return kernels[-1]

    with (
        simulate(arch),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_kernel),
    ):
        yield kernels


@contextlib.contextmanager
def wanted_kernels():
    """Yields the set of the specialisations that launches inside ask Triton to compile."""
    wanted = set()

    def record(kernel, key, *_):
        wanted.add((kernel.fn.__name__, key))

    with (
        compile_only(90),
        mock.patch.object(JITFunction, "_do_compile", record),
        # Each device has a cache of its own, and other tests have filled the usual one.
        mock.patch.object(triton.runtime.driver.active, "get_current_device", lambda: "unused"),
    ):
        yield wanted


def disassemble(cubin, flag="-sass"):
    """`kernel.asm["sass"]` silently stops after 4096 instructions."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True)


def resources(kernel):
    usage = disassemble(kernel.asm["cubin"], "-res-usage")
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return SimpleNamespace(registers=registers, stack=stack, shared=kernel.metadata.shared)


def wgmma_swizzles(kernel):
    """The widths in bytes of the tiles that wgmma reads from shared memory."""
    text = kernel.asm["ttgir"]
    widths = dict(re.findall(r"(#\w+) = #ttg.nvmma_shared<{swizzlingByteWidth = (\d+)", text))
    products = "".join(re.findall(r"warp_group_dot .*", text))
    return {int(widths[name]) for name in re.findall(r"#shared\d*", products)}


def constant_wgmma_operands(cubin):
    """The wgmmas with a register in their A operand that was last set to a constant."""
    constant, found = set(), []
    pattern = r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+) R(\d+), (.*?) ;"
    for opcode, target, sources in re.findall(pattern, disassemble(cubin)):
        read = {int(x) for x in re.findall(r"\bR(\d+)", sources)}
        if opcode.startswith("HGMMA"):
            first = re.match(r"R(\d+)", sources)
            if first and constant & {int(first[1]) + n for n in range(4)}:
                found.append(f"{opcode} R{target}, {sources}")
            width = int(re.search(r"64x(\d+)", opcode)[1]) // 2
        else:
            is_quad = opcode.endswith((".128", ".4")) or opcode.startswith("HMMA")
            width = 4 if is_quad else 2 if re.search(r"\.64|\.2$|WIDE|CS2R", opcode) else 1
        is_move = re.match(r"MOV|IMAD\.MOV|CS2R", opcode) and not re.search(r"UR\d|c\[", sources)
        written = set(range(int(target), int(target) + width))
        constant = constant | written if is_move and read <= constant else constant - written
    return found


def instructions(kernel):
    """How often each SASS opcode occurs, with its modifiers: `LDG.E.128`, `HGMMA...`."""
    sass = disassemble(kernel.asm["cubin"])
    return collections.Counter(re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+)", sass))
