"""What a block works on, where that lies, and its warps' reductions."""

import dataclasses
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.gates import inverse_norm
from gdn_ops._device.cute.ptx import WARP, select
from gdn_ops.core.step.sm90.variant import DIM, Call, Variant

ROW_BYTES = 4 * DIM
WHOLE_WARP = (16, 8, 4, 2, 1)


def regions(variant: Variant) -> dict[str, int]:
    """The bytes of each part of smem, which holds fp32 only."""
    rows, group = variant.vectors + variant.ring_size, variant.group
    return {
        "rows": rows * ROW_BYTES,  # the tokens' vectors before the l2norm, then the pending keys
        "corrections": variant.ring_size * group * ROW_BYTES,  # by entry and head
        "values": group * variant.tokens * ROW_BYTES,  # by head and token; outputs replace them
        "norm_gates": group * variant.tokens * ROW_BYTES,
        "gram": rows * variant.vectors * 4,  # the dot product of each row with each vector
        "gates": group * variant.tokens * 8,  # the decay and beta
        "decays": group * (variant.ring_size + 1) * 4,  # the decay from each pending entry on
    }


@dataclasses.dataclass(frozen=True)
class Block:
    """Plain Python that unrolls as it is traced. A `head` counts within the key head's group."""

    variant: Variant
    call: Call
    smem: Int32
    tidx: Int32
    warp: Int32
    sequence: Int64
    key_head: Int32
    slot: Int64

    @property
    def lane(self) -> Int32:
        return self.tidx & (WARP - 1)

    @property
    def count(self) -> Int32:
        return Int32(self.call.by.tokens if self.variant.drafts else 1)

    def value_head(self, head: Int32 | int) -> Int32:
        return self.key_head * self.variant.group + head

    def at(self, region: str, index: Int32 | int = 0) -> Int32:
        """The address of a number in smem."""
        sizes = regions(self.variant)
        before = list(sizes.values())[: list(sizes).index(region)]
        return self.smem + sum(before) + 4 * index

    def at_token(self, region: str, head: Int32, token: Int32 | int, column: Int32) -> Int32:
        return self.at(region, (head * self.variant.tokens + token) * DIM + column)

    def in_ring(self, entry: Int32 | int, index: Int32 | int) -> Int64:
        first = self.call.at.ring + self.slot * self.call.by.ring
        return first + 4 * Int64(entry * self.variant.sizes.entry_width + index)

    def in_tokens(self, name: str, token: Int32 | int) -> Int64:
        """Tokens past the sequence's last repeat it, and their results go nowhere."""
        by_sequence, by_token = getattr(self.call.by, name)[:2]
        first = getattr(self.call.at, name) + self.sequence * by_sequence
        if not self.variant.drafts:
            return first
        return first + Int64(cutlass.min(Int32(token), self.count - 1)) * by_token

    def in_pool(self, head: Int32 | int) -> Int64:
        by_slot, by_head = self.call.by.pool
        return self.call.at.pool + self.slot * by_slot + Int64(self.value_head(head)) * by_head

    def is_live(self) -> Boolean:
        return (self.slot >= 0) & (self.slot < self.call.by.slots)

    def gram(self, row: Int32 | int) -> list[Float32]:
        vectors = self.variant.vectors
        return [
            x
            for first in range(0, vectors, 4)
            for x in ptx.load_shared(
                self.at("gram", row * vectors + first), Float32, min(vectors, 4)
            )
        ]

    def l2norm_factor(self, vector: Int32 | int) -> Float32:
        (square,) = ptx.load_shared(self.at("gram", vector * (self.variant.vectors + 1)), Float32)
        return inverse_norm(square)


def reduce_scatter(
    values: list[Float32], lane: Int32, distances: tuple[int, ...], kept: int = 1
) -> tuple[list[Float32], Any]:
    """Sum over the lanes at these distances, which share out the results in runs of `kept`.

    Return the lane's run and its number.
    """
    run: Any = 0
    for distance in distances:
        sent = values
        if len(values) > kept:
            is_upper, half = (lane & distance) != 0, len(values) // 2
            pairs = list(zip(values[:half], values[half:], strict=True))
            values = [select(is_upper, high, low) for low, high in pairs]
            sent = [select(is_upper, low, high) for low, high in pairs]
            run = 2 * run + select(is_upper, Int32(1), 0)
        others = [cute.arch.shuffle_sync_bfly(x, distance) for x in sent]
        values = [x + other for x, other in zip(values, others, strict=True)]
    return values, run
