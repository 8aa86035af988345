"""Where a value test runs: the CPU reference, the kernels interpreted, or the kernels on a GPU."""

import contextlib
import dataclasses

import pytest

from tests.support.interpreter import interpreted


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    device: str
    backend: str

    def activate(self):
        return interpreted() if self.name == "interpreter" else contextlib.nullcontext()


REFERENCE = pytest.param(Target("reference", "cpu", "reference"), id="reference")
INTERPRETER = pytest.param(Target("interpreter", "cpu", "triton"), id="interpreter")
TRITON = pytest.param(Target("triton", "cuda", "triton"), id="triton", marks=pytest.mark.gpu)
CUTE = pytest.param(Target("cute", "cuda", "cute"), id="cute", marks=pytest.mark.gpu)


def on(*targets):
    """Replace the `target` fixture's usual three."""
    return pytest.mark.parametrize("target", targets, indirect=True)
