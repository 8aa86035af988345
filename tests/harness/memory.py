"""For GPU tests of 64-bit offsets, whose tensors take gigabytes."""

import contextlib
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock


@contextlib.contextmanager
def needs_gpu_memory(gib):
    """As a decorator: skip on a smaller card, and take turns with parallel tests of this kind."""
    if torch.cuda.mem_get_info()[1] < gib * 2**30:
        pytest.skip(f"needs a GPU with {gib} GiB")
    with FileLock(Path(tempfile.gettempdir(), "gdn_ops-large-test.lock")):
        try:
            yield
        finally:
            torch.cuda.empty_cache()
