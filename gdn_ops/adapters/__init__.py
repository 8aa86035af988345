"""Our ops under the names and signatures of other libraries."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Each is imported on first use, since transformers is optional and slow to import."""
    if name not in ("fla", "sglang", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
