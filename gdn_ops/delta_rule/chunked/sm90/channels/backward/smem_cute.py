"""The scan kernel's smem: two rings, and room for each consumer's state on its way out.

The *main* ring has what both directions read. A stage of the *side* ring has a record's queries and
scores, which only the reverse scan reads, or a split chunk's low parts, which have the same shape.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords
from gdn_ops._device.cute.tiles import TILE_BYTES
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.scan_cute import Stage
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import CONSUMERS

MAIN_RECORD_BYTES = record.IS_SPLIT + 16
VALUES = record.QUERIES  # a tile of v or do for each consumer, which its result replaces
SIDE_QUERIES, SIDE_SCORES = record.LOW_WRITES, record.LOW_SCORES
SIDE_BYTES = record.LOW_BYTES
_STATE_BYTES = 2 * TILE_BYTES


class Ring(NamedTuple):
    first: int
    stages: int
    stage_bytes: int
    barriers: int  # two for each stage

    @property
    def end(self) -> int:
        return self.first + self.stages * self.stage_bytes

    def stage(self, thread: ThreadCoords, iteration: Int32) -> Stage:
        lap = Int32(Uint32(iteration) // self.stages)
        index = iteration - lap * self.stages
        address = thread.smem + self.first + index * self.stage_bytes
        full = thread.smem + self.barriers + 16 * index
        return Stage(address, full, full + 8, lap & 1)


# The tiles fill smem, so the barriers lie in the padding after the first stage's gains.
MAIN = Ring(0, 3, VALUES + CONSUMERS * TILE_BYTES, record.QUERIES - 256)
SIDE_RING = Ring(MAIN.end, 2, SIDE_BYTES, record.QUERIES - 128)
SMEM_BYTES = SIDE_RING.end + CONSUMERS * _STATE_BYTES


def staged_state(thread: ThreadCoords) -> Int32:
    return thread.smem + SIDE_RING.end + thread.warp_group * _STATE_BYTES


def init_barriers(thread: ThreadCoords) -> None:
    for ring in (MAIN, SIDE_RING):
        for index in range(ring.stages):
            stage = ring.stage(thread, Int32(index))
            cute.arch.mbarrier_init(ptx.mbarrier(stage.full), 1)
            cute.arch.mbarrier_init(ptx.mbarrier(stage.empty), CONSUMERS * WARP_GROUP)
    cute.arch.mbarrier_init_fence()
