"""What the kernel is compiled for and what it is called with. Needs no DSL to import."""

import dataclasses
from typing import Any, NamedTuple

from gdn_ops.core.step.layout import Sizes

DIM = 128  # K and V
WARPS = 8  # also the most value heads of a key head, and the most tokens
THREADS = 32 * WARPS


class Addresses(NamedTuple):
    qkv: Any
    z: Any
    a: Any
    b: Any
    conv_weight: Any
    A_log: Any
    dt_bias: Any
    norm_weight: Any
    conv_bias: Any
    conv_pool: Any
    pool: Any
    ring: Any
    indices: Any
    y: Any


class Geometry(NamedTuple):
    """Strides are in bytes."""

    sequences: Any
    tokens: Any  # of each sequence
    slots: Any
    qkv: Any  # by sequence and token, like z
    z: Any
    a: Any  # by sequence, token and head, like b
    b: Any
    conv_pool: Any  # all three
    pool: Any  # by slot and head
    ring: Any  # by slot
    is_one_wave: Any  # 1 if every block has an SM to itself


class Scalars(NamedTuple):
    scale: Any
    beta_scale: Any
    norm_eps: Any


class Call(NamedTuple):
    at: Addresses
    by: Geometry
    scalars: Scalars


@dataclasses.dataclass(frozen=True)
class Variant:
    sizes: Sizes
    dtypes: Addresses  # None for a tensor that is absent
    layout: str  # the pool's contiguous dimension: "K" or "V"
    width: int  # of the conv
    columns: int  # of its window
    ring_size: int  # 0 without a ring
    drafts: bool
    tokens: int  # the most of a sequence
    gate_activation: str

    @property
    def group(self) -> int:
        """The value heads of a key head."""
        return self.sizes.HV // self.sizes.H

    @property
    def vectors(self) -> int:
        """Number 2 t is token t's key, and number 2 t + 1 its query."""
        return 2 * self.tokens
