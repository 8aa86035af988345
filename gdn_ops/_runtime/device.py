"""Facts about a GPU. Ops look them up and hand them to launchers, which never query a device."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    arch: int  # compute capability times ten
    sm_count: int
    shared_memory: int  # bytes that one block may use


KNOWN_GPUS = {
    80: Gpu(80, 108, 163 * 1024),
    89: Gpu(89, 128, 99 * 1024),
    90: Gpu(90, 132, 227 * 1024),
    100: Gpu(100, 148, 227 * 1024),
    120: Gpu(120, 170, 99 * 1024),
}
_simulated: Gpu | None = None


@contextlib.contextmanager
def simulate(arch: int) -> Iterator[None]:
    """Send every tensor, CPU ones too, to the kernels of `sm_<arch>`.

    For interpreting and compiling kernels on a machine without a GPU.
    """
    global _simulated
    previous, _simulated = _simulated, KNOWN_GPUS[arch]
    try:
        yield
    finally:
        _simulated = previous


def runs_kernels(device: torch.device) -> bool:
    # Meta tensors trace the kernels, so that their graphs are those of a GPU.
    return device.type in ("cuda", "meta") or _simulated is not None


def gpu_of(device: torch.device) -> Gpu:
    return _simulated or _query(device)


@functools.cache
def _query(device: torch.device) -> Gpu:
    if device.type != "cuda" or not torch.cuda.is_available():
        return KNOWN_GPUS[90]  # meta or fake tensors: no kernel will run
    card = torch.cuda.get_device_properties(device)
    return Gpu(
        card.major * 10 + card.minor,
        card.multi_processor_count,
        getattr(card, "shared_memory_per_block_optin"),  # noqa: B009 (missing from torch's stubs)
    )
