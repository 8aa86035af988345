"""What our kernels cannot serve in any engine, and the log lines that say who serves what."""

import functools
import logging
from collections.abc import Iterable

import torch

from gdn_ops._runtime.checks import FLOAT_DTYPES, MAX_HEAD_DIM

CONV_WIDTHS = (2, 3, 4)
MOST_DRAFTS = 64  # in a chain, with the token before them
OLDEST_GPU = (8, 0)


def unsupported_reason(
    device: torch.device, head_dims: Iterable[int], conv_width: int, dtypes: Iterable[torch.dtype]
) -> str | None:
    if device.type not in ("cuda", "cpu") or torch.version.hip is not None:
        return "its kernels need an NVIDIA GPU"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return "its kernels need a GPU of sm_80 or later"
    for size in head_dims:
        if size % 16 or size > MAX_HEAD_DIM:
            return f"head sizes must be multiples of 16 up to {MAX_HEAD_DIM}, got {size}"
    if conv_width not in CONV_WIDTHS:
        return f"the conv must have {CONV_WIDTHS[0]} to {CONV_WIDTHS[-1]} taps, got {conv_width}"
    for dtype in dtypes:
        if dtype not in FLOAT_DTYPES:
            return f"states must be bf16, fp16 or fp32, got {dtype}"
    return None


@functools.cache
def log_served(engine: str) -> None:
    _logger(engine).info("gdn_ops runs the conv and the delta rule of the GDN layers")


@functools.cache
def log_declined(engine: str, reason: str, path: str = "the GDN layers") -> None:
    """Once in a process, however many layers and steps ask."""
    _logger(engine).warning("gdn_ops leaves %s to the engine: %s", path, reason)


def _logger(engine: str) -> logging.Logger:
    """A child of the engine's, so that its handlers and its level apply."""
    return logging.getLogger(f"{engine}.gdn_ops")
