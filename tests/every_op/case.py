"""Sample calls of every registered op. A family's `*cases.py` lists its own in `CASES`.

The generic tests run each one through opcheck, the snapshots, tracing, offline compilation and, on
a GPU, Inductor and CUDA graphs. An op without a case fails the suite.
"""

import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Case:
    op: str  # its name under torch.ops.gdn
    label: str
    # device -> the op's arguments by name. Must also work for "meta" and fake "cuda" tensors.
    make: Callable[[str], dict]
    devices: tuple[str, ...] = ("cpu", "cuda")  # a private op may serve one backend only
    differentiable: tuple[str, ...] = ()  # arguments that take gradients
    launches: int = 1  # Triton launches in the traced CUDA graph

    @property
    def id(self):
        return f"{self.op}-{self.label}"


def portable(device):
    """Keeps a case on the Triton kernels where "auto" would choose CuTe DSL."""
    return {"backend": "auto" if device == "cpu" else "triton"}


def on_hopper(op, make, label="hopper"):
    """A case of the op's CuTe DSL kernel, which a traced graph holds as the op's opaque twin."""
    return Case(op, label, lambda device: make(device) | {"backend": "cute"}, ("cuda",), launches=0)


def into(case):
    """The case for the op's form that takes its output."""

    def make(device):
        arguments = case.make(device)
        return {"out": arguments["v"].new_zeros(arguments["v"].shape)} | arguments

    return dataclasses.replace(case, op=f"{case.op}_into", make=make)


def all_cases():
    paths = sorted(Path(__file__).parents[1].glob("*/*cases.py"))
    modules = [importlib.import_module(f"tests.{path.parent.name}.{path.stem}") for path in paths]
    return [case for module in modules for case in module.CASES]
