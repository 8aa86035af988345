"""What the step kernels compile to, without a GPU."""

import re

import pytest
import triton
from packaging.version import Version

from tests.core.step_support import launching_with_pdl, make_round, run_round
from tests.harness.offline import compile_only, disassemble, instructions, resources

MODEL = {"heads": (16, 32), "dims": (128, 128), "batch": 1, "slots": 1}
# Triton 3.9 assembles with ptxas 13.4 and --regAllocOptLevel=2. The kernels with a register cap
# spill more with that option, and nothing without it. A launch should not override it, since it is
# Triton's workaround for a bug in that ptxas.
SPILLS_MORE = Version(triton.__version__).release >= (3, 9)


def compile_round(**options):
    with launching_with_pdl(), compile_only(90) as kernels:
        run_round(**make_round("cpu", **options), backend="triton")
    return kernels


@pytest.mark.parametrize("layout", ["K", "V"])
def test_tiles_move_in_whole_vectors_and_several_fit_on_an_sm(layout):
    _, verify, _, _, deferred, _, flush, step, _ = compile_round(layout=layout, **MODEL)
    narrow = 4 if layout == "K" else 16
    for kernel, vectors, registers, spilled_bytes in [
        (step, narrow, 96 if layout == "K" else 168, 16),
        (deferred, 16, 128, 24 if SPILLS_MORE else 16),
        (verify, 16, 168, 56 if SPILLS_MORE else 16),
        (flush, 16, 255, 16),
    ]:
        opcodes, usage = instructions(kernel), resources(kernel)
        for access in ("LDG", "STG"):
            assert (
                sum(n for op, n in opcodes.items() if op.startswith(f"{access}.E.128")) >= vectors
            )
        # A cap on the registers may cost a few spilled ones.
        assert usage.registers <= registers and usage.stack <= spilled_bytes, kernel.name
    for kernel in (step, deferred):
        # More would mean that threads repeat each other's conv.
        assert instructions(kernel)["LDG.E.U16"] * kernel.metadata.num_warps <= 128
    for kernel, vectors in [(step, narrow), (deferred, 16), (verify, 16)]:
        before_any_barrier = disassemble(kernel.asm["cubin"]).split("BAR.SYNC")[0]
        assert before_any_barrier.count("LDG.E.128") == vectors, kernel.name


def test_before_its_wait_a_kernel_reads_past_l1_and_writes_nothing():
    early = [kernel for kernel in compile_round(layout="K", **MODEL) if kernel.metadata.launch_pdl]
    assert len(early) == 8
    for kernel in early:
        before, _ = kernel.asm["ptx"].rsplit("griddepcontrol.wait", 1)  # padding has its own
        assert not re.search(r"st\.global|ld\.global(?!\.cg)", before), kernel.name


def test_one_compilation_serves_every_batch_pool_size_and_draft_count():
    sizes = [{}, {"batch": 16, "slots": 17, "drafts": 1}, {"batch": 3, "slots": 2, "drafts": 8}]
    rounds = [compile_round(layout="K", **MODEL | size) for size in sizes]
    assert len({tuple(kernel.hash for kernel in kernels) for kernels in rounds}) == 1
