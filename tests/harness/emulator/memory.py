"""The state spaces, with their bounds. Global addresses are addresses in this process."""

import bisect
import ctypes
import gc

import numpy as np
import torch

from tests.harness.emulator.errors import BadAccess
from tests.harness.emulator.formats import UNSIGNED

WINDOW_BITS = 56
WINDOWS = {"global": 0, "shared": 1, "local": 2, "param": 3}  # a generic address's top byte


def check_alignment(addresses, alignment, what):
    if misaligned := int(np.bitwise_or.reduce(addresses, axis=None)) % alignment:
        worst = int(np.ravel(addresses)[np.argmax(np.ravel(addresses) & misaligned)])
        raise BadAccess(f"{what} address {worst:#x} is not aligned to {alignment} bytes")


class Region:
    """The addresses from `start` to `end`, held in an array whose first byte is at `origin`."""

    def __init__(self, name, data, origin, start, end):
        self.name, self.data, self.origin, self.start, self.end = name, data, origin, start, end
        self.is_global = origin != 0
        self.views = {size: data.view(UNSIGNED[8 * size]) for size in (1, 2, 4, 8)}

    @classmethod
    def uninitialised(cls, name, start, end):
        """All ones, which is NaN in every float format."""
        return cls(name, np.full(-(-end // 16) * 16, 0xFF, np.uint8), 0, start, end)

    @classmethod
    def of_host(cls, name, start, size):
        origin = start // 16 * 16
        memory = (ctypes.c_uint8 * (-(-(start + size - origin) // 16) * 16)).from_address(origin)
        return cls(name, np.frombuffer(memory, np.uint8), origin, start, start + size)

    def check(self, addresses, size, alignment=None):
        low, high = int(addresses.min()), int(addresses.max())
        if low < self.start or high + size > self.end:
            offset = (low if low < self.start else high) - self.start
            raise BadAccess(
                f"{size} bytes at offset {offset} lie outside {self.name}, "
                f"which has {self.end - self.start} bytes"
            )
        check_alignment(addresses, alignment or size, self.name)

    def indices(self, addresses, size, count):
        """Where `count` elements from each address lie in `views[size]`: (count, addresses)."""
        self.check(addresses, size * count)
        return (addresses - self.origin) // size + np.arange(count)[:, None]

    def span(self, address, size, alignment):
        self.check(np.array([address]), size, alignment)
        return self.data[address - self.origin : address - self.origin + size]


def live_storages():
    """The size of every CPU tensor's storage, by address."""
    kinds, sizes = (torch.Tensor, torch.nn.Parameter), {}
    for tensor in [x for x in gc.get_objects() if type(x) in kinds]:
        if tensor.is_cpu and tensor.layout == torch.strided:
            try:
                storage = tensor.untyped_storage()
                start = storage.data_ptr()
            except RuntimeError:  # a tracer's wrapper, which has no memory
                continue
            sizes[start] = max(sizes.get(start, 0), storage.nbytes())
    return {start: size for start, size in sizes.items() if start and size}


class GlobalMemory:
    """The storages that a kernel's parameters point into. TMA may reach any live storage."""

    def __init__(self, storages, pointers):
        self.storages, self.starts, self.regions = storages, sorted(storages), {}
        self.handed_in = {self._storage_at(pointer, slack=1) for pointer in pointers}

    def _storage_at(self, address, slack=0):
        start = self.starts[max(bisect.bisect(self.starts, address) - 1, 0)] if self.starts else 0
        return start if 0 <= address - start < self.storages.get(start, 0) + slack else None

    def region_at(self, address, any_live=False):
        start = self._storage_at(address)
        if start is None or not (any_live or start in self.handed_in):
            raise BadAccess(f"global address {address:#x} is in no tensor{self._nearest(address)}")
        if start not in self.regions:
            name = f"the tensor at {start:#x}"
            self.regions[start] = Region.of_host(name, start, self.storages[start])
        return self.regions[start]

    def _nearest(self, address):
        if not (starts := self.handed_in - {None}):
            return ""
        start = min(starts, key=lambda x: max(x - address, address - x - self.storages[x]))
        return (
            f" of this launch; it is at offset {address - start} "
            f"from the nearest, which has {self.storages[start]} bytes"
        )
