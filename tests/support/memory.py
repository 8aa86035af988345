"""For GPU tests of 64-bit offsets, whose tensors take gigabytes."""

import contextlib

import pytest
import torch


@contextlib.contextmanager
def needs_gpu_memory(gib):
    """As a decorator: skip on a smaller card, and hand the memory back to parallel tests after."""
    if torch.cuda.mem_get_info()[1] < gib * 2**30:
        pytest.skip(f"needs a GPU with {gib} GiB")
    try:
        yield
    finally:
        torch.cuda.empty_cache()
