"""Where a value test runs: the CPU reference, the kernels interpreted, or the kernels on a GPU."""

import contextlib
import dataclasses
from unittest import mock

import pytest

from gdn_ops._runtime import replay
from gdn_ops._runtime.device import KNOWN_GPUS, simulate
from gdn_ops.delta_rule import pool_ops
from tests.harness.emulator import emulate
from tests.harness.interpreter import interpreted


@contextlib.contextmanager
def card_of(sm_count):
    """A few SMs bring out, on small input, the schedules of a large one."""
    card = KNOWN_GPUS[90]._replace(sm_count=sm_count)
    with mock.patch.dict(KNOWN_GPUS, {90: card}), simulate(90):
        replay.forget()  # what is recorded was planned for another card
        yield
        replay.forget()


def _no_reason(pool):
    """The CuTe DSL update refuses CPU tensors."""


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    device: str
    backend: str

    @contextlib.contextmanager
    def activate(self):
        with contextlib.ExitStack() as stack:
            if self.name in ("interpreter", "emulator"):
                stack.enter_context(interpreted())
            if self.name == "emulator":
                stack.enter_context(emulate())
                stack.enter_context(mock.patch.object(replay, "DEVICE_TYPES", ("cpu",)))
                stack.enter_context(mock.patch.object(pool_ops, "unsupported_reason", _no_reason))
                stack.enter_context(card_of(8))  # even an idle block takes time
            yield


REFERENCE = pytest.param(Target("reference", "cpu", "reference"), id="reference")
INTERPRETER = pytest.param(Target("interpreter", "cpu", "triton"), id="interpreter")
TRITON = pytest.param(Target("triton", "cuda", "triton"), id="triton", marks=pytest.mark.gpu)
CUTE = pytest.param(Target("cute", "cuda", "cute"), id="cute", marks=pytest.mark.gpu)
EMULATED = pytest.param(Target("emulator", "cpu", "cute"), id="emulator")
SLOWLY_INTERPRETED = pytest.param(*INTERPRETER.values, id="interpreter", marks=pytest.mark.slow)
SLOWLY_EMULATED = pytest.param(*EMULATED.values, id="emulator", marks=pytest.mark.slow)


def on(*targets):
    """Replace the `target` fixture's usual three."""
    return pytest.mark.parametrize("target", targets, indirect=True)
