"""Lets threads load Triton's kernels side by side.

Triton 3.6 builds a C module for each signature, and gives them all one name. When one is loaded a
second time, Python fills in the module that already has that name. A thread that has just got that
module then takes another kernel's launcher from it.
"""

import functools
import threading
from types import ModuleType

from triton.runtime import build


@functools.cache
def make_loading_thread_safe() -> None:
    """From now on, each load returns a module of its own."""
    load, loading = build._load_module_from_path, threading.Lock()

    def load_a_copy(name: str, path: str) -> ModuleType:
        copy = ModuleType(name)
        with loading:
            vars(copy).update(vars(load(name, path)))
        return copy

    build._load_module_from_path = load_a_copy
