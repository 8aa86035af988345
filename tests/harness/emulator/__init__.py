"""Runs sm_90a kernels on the CPU by interpreting their PTX, and checks them as it goes.

It models results and ordering, not time. Approximate functions are computed exactly, and tensor
cores round to nearest. Blocks run one after another, so one that waits for a later one deadlocks.
The lanes of a warp run together, so races among them go unseen.
"""

import contextlib

from gdn_ops._runtime.device import simulate
from tests.harness.emulator.cute_host import divert_cute
from tests.harness.emulator.errors import BadAccess, Deadlock, KernelError, Race, Unsupported
from tests.harness.emulator.launch import run_launches
from tests.harness.emulator.memory import live_storages
from tests.harness.emulator.triton_host import divert_triton

__all__ = ["BadAccess", "Deadlock", "KernelError", "Race", "Unsupported", "emulate"]


@contextlib.contextmanager
def emulate(seed=0, triton=False):
    """Run CuTe DSL kernels from `cached_kernel` on CPU tensors, and Triton's too if asked.

    Yields the list of launches so far. `Schedule` says what the seed chooses.
    """
    launches = []

    def submit(batch, history=None):
        launches.extend(batch)
        run_launches(batch, live_storages(), seed, history)

    with (
        simulate(90),
        divert_cute(submit),
        divert_triton(submit) if triton else contextlib.nullcontext(),
    ):
        yield launches
