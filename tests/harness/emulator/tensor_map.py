"""The 128 bytes of a TMA descriptor, and the addresses of the boxes that it describes.

The format is not published. These fields are those that CuTe DSL's host code writes.
"""

import numpy as np

from tests.harness.emulator.errors import BadAccess, Unsupported

SIZE = 128
ELEMENT_TYPES = "u8 u16 u32 s32 u64 s64 f16 f32 f32 f64 bf16 f32 f32".split()
# The first bit, the width in bits and the distance to the next dimension's field.
_FIELDS = {
    "global_address": (0, 64, 0),
    "rank": (68, 3, 0),
    "elemtype": (71, 4, 0),
    "interleave_layout": (75, 2, 0),
    "swizzle_mode": (77, 2, 0),
    "fill_mode": (79, 1, 0),
    "stride_low": (96, 32, 32),
    "stride_high": (224, 4, 4),
    "global_dim": (256, 32, 32),
    "element_stride": (416, 3, 3),
    "box_dim": (440, 8, 8),
}
_LESS_ONE = ("global_dim", "element_stride", "box_dim")


def swizzle(addresses, span):
    """Shared addresses after the swizzle of rows of `span` bytes; 16 stands for none."""
    return addresses ^ (addresses >> 3 & span - 16)


def replace_field(data, name, dimension, value):
    """`tensormap.replace`, on an array of bytes."""
    if name == "global_stride":
        if value % 16 or value >> 40:
            raise BadAccess(f"a tensor map cannot have a stride of {value} bytes")
        replace_field(data, "stride_low", dimension, value >> 4 & 0xFFFFFFFF)
        name, value = "stride_high", value >> 36
    first, width, step = _FIELDS[name]
    first, mask = first + dimension * step, (1 << width) - 1
    field = (value - (name in _LESS_ONE)) % 2 ** max(width, 32)
    if field > mask:
        raise BadAccess(f"a tensor map cannot have {name} {value}")
    bits = int.from_bytes(data, "little") & ~(mask << first) | field << first
    data[:] = np.frombuffer(bits.to_bytes(SIZE, "little"), np.uint8)


class TensorMap:
    def __init__(self, data):
        self._bits = int.from_bytes(data, "little")
        rank, element = self._field("rank") + 1, self._field("elemtype")
        if rank > 5 or element >= len(ELEMENT_TYPES):
            raise BadAccess("these bytes are not a tensor map")
        self.address, self.kind = self._field("global_address"), ELEMENT_TYPES[element]
        self.element_size = int(self.kind.lstrip("usbf")) // 8
        self.span, self.fills_with_nan = 16 << self._field("swizzle_mode"), self._field("fill_mode")
        self.shape = [self._field("global_dim", i) for i in range(rank)]
        self.box = [self._field("box_dim", i) for i in range(rank)]
        self.strides = [self.element_size] + [
            self._field("stride_low", i) << 4 | self._field("stride_high", i) << 36
            for i in range(rank - 1)
        ]
        row = self.box[0] * self.element_size
        if self.address % 16 or row % 16 or row > self.span > 16:
            raise BadAccess(f"{self} is invalid")
        steps = {self._field("element_stride", i) for i in range(rank)}
        if self._field("interleave_layout") or steps != {1} or 16 < self.span != row:
            raise Unsupported(f"{self} is interleaved, skips elements or underfills its swizzle")

    def __str__(self):
        return (
            f"the {self.kind} tensor map at {self.address:#x} (shape {self.shape}, byte strides "
            f"{self.strides}, box {self.box}, swizzle span {self.span})"
        )

    def _field(self, name, dimension=0):
        first, width, step = _FIELDS[name]
        return (self._bits >> first + dimension * step & (1 << width) - 1) + (name in _LESS_ONE)

    def locate_box(self, corner):
        """For each element, in shared memory's order: its address, and whether it is in bounds."""
        if len(corner) != len(self.shape) or corner[0] * self.element_size % 16:
            raise BadAccess(f"a box of {self} cannot start at {corner}")
        addresses, inside = np.array([self.address]), np.array([True])
        for start, length, size, stride in zip(
            corner, self.box, self.shape, self.strides, strict=True
        ):
            coordinates = np.arange(start, start + length)[:, None]
            addresses = (coordinates * stride + addresses).ravel()
            inside = ((coordinates >= 0) & (coordinates < size) & inside).ravel()
        return addresses, inside
