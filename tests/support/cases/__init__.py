"""Sample calls of every registered op. Each module here lists its family's in `CASES`.

The generic tests run each one through opcheck, the snapshots, tracing, offline compilation and, on
a GPU, Inductor and CUDA graphs. An op without a case fails the suite.
"""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable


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


def all_cases():
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [case for name in names for case in importlib.import_module(f"{__name__}.{name}").CASES]
