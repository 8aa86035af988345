"""Branches, exits, printf, and the instructions that change nothing that is modelled."""

import re
import struct

import numpy as np

from tests.harness import assertions
from tests.harness.emulator.errors import KernelError, Unsupported
from tests.harness.emulator.formats import LANES
from tests.harness.emulator.memory import WINDOW_BITS
from tests.harness.emulator.program import translates


def nothing(warp, r):
    pass


@translates("prefetch", "prefetchu", "nanosleep", "pmevent")
def hint(op):
    return nothing


@translates("bra")
def branch(op):
    target = op.program.target(op.pc)
    return lambda warp, r: warp.branch(target)


@translates("ret", "exit")
def leave(op):
    return lambda warp, r: warp.exit(warp.mask)


@translates("trap", "brkpt")
def trap(op):
    def run(warp, r):
        raise KernelError("the kernel trapped")

    return run


@translates("setmaxnreg")
def set_register_limit(op):
    wanted = int(op.operands[0], 0)
    if not {"minnctapersm", "maxnreg"} & op.program.kernel.directives.keys():
        raise KernelError("ptxas ignores setmaxnreg unless the launch sets min_blocks_per_mp")

    def run(warp, r):
        block, growth = warp.block, (wanted - warp.register_limit) * LANES
        warp.require_converged()
        if wanted % 8 or not 24 <= wanted <= 256 or (growth < 0 if "inc" in op else growth > 0):
            raise KernelError(f"this cannot take a thread from {warp.register_limit} registers")
        if growth > block.spare_registers:
            return warp.wait(
                lambda: growth <= block.spare_registers,
                lambda: f"{growth} registers, while the block has {block.spare_registers} spare",
            )
        block.spare_registers -= growth
        warp.register_limit = wanted
        return True

    return run


@translates("call")
def call(op):
    if "__assertfail" in op.operands:
        return _fail_assertion(op)
    if "vprintf" not in op.operands:
        raise Unsupported("the only functions that the emulator can call are printf and assert")
    template, arguments = (op.bits(x, "b64") for x in op.elements(op.operands[-1]))

    def run(warp, r):
        for lane in warp.lanes:
            text = _string_at(warp, int(template(r)[lane]))
            offset = lane * warp.local_bytes + int(arguments(r)[lane]) % (1 << WINDOW_BITS)
            print(_format(text, np.asarray(warp.local.data[offset:]).tobytes()), end="")

    return run


def _string_at(warp, address):
    region = warp.block.memory.region_at(address)
    return bytes(region.span(address, region.end - address, 1)).split(b"\0")[0].decode()


def _fail_assertion(op):
    message = op.bits(op.elements(op.operands[-1])[0], "b64")

    def run(warp, r):
        assertions.fail(_string_at(warp, int(message(r)[warp.lanes[0]])))
        warp.exit(warp.mask)  # the rest of the grid, and later kernels, run on

    return run


def _format(template, arguments):
    offset = 0

    def substitute(match):
        nonlocal offset
        flags, long, conversion = match.groups()
        if conversion == "%":
            return "%"
        code = "d" if conversion in "feg" else "q" if long or conversion == "p" else "i"
        code = code.upper() if conversion in "uxp" else code
        size = struct.calcsize(code)
        offset = -(-offset // size) * size + size
        (value,) = struct.unpack_from(code, arguments, offset - size)
        return f"%{flags}{conversion.replace('p', 'x')}" % value

    return re.sub(r"%([-+ #\d.]*)(l*)h*([diuxpfeg%])", substitute, template)
