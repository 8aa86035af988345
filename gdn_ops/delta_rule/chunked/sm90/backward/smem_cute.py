"""The backward kernel's smem. A block scans one way only, so both ways' pipelines share the room.

A block's iterations count its chunks, from 0 and across heads or segments.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords
from gdn_ops._device.cute.tiles import TILE_BYTES, TensorMap
from gdn_ops.delta_rule.chunked import prepare_triton as prepare
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

WARP_GROUPS = 2
THREADS = WARP_GROUPS * WARP_GROUP
ROWS_BYTES = 2 * TILE_BYTES  # a chunk of q, k, v or their like
SNAPSHOT_BYTES = 4 * TILE_BYTES  # a transposed state, by halves of V
VECTOR_BYTES = 4 * CHUNK

KEY_GAIN, QUERY_GAIN, CARRY_GAIN, STATE_GAIN = (
    VECTOR_BYTES * row.value
    for row in (prepare.KEY_GAIN, prepare.QUERY_GAIN, prepare.CARRY_GAIN, prepare.STATE_GAIN)
)
G_CUMSUM, BETA, KEY_FACTOR, QUERY_FACTOR = (
    VECTOR_BYTES * row.value
    for row in (prepare.G_CUMSUM, prepare.BETA, prepare.KEY_FACTOR, prepare.QUERY_FACTOR)
)
GAINS_PITCH = VECTOR_BYTES * prepare.GAINS.value
GAINS_BYTES = STATE_GAIN + 16  # that row repeats one number
FACTORS_BYTES = VECTOR_BYTES * prepare.FACTORS.value

FORWARD_STAGES, REVERSE_STAGES = 3, 2
FORWARD_STAGE_BYTES = 2 * ROWS_BYTES + TILE_BYTES
REVERSE_STAGE_BYTES = 3 * ROWS_BYTES + 2 * TILE_BYTES

_LEAVING_SNAPSHOTS = FORWARD_STAGES * FORWARD_STAGE_BYTES  # two of them
_SNAPSHOT = REVERSE_STAGES * REVERSE_STAGE_BYTES
_D_SNAPSHOT = _SNAPSHOT + SNAPSHOT_BYTES
_CORRECTIONS = _D_SNAPSHOT + SNAPSHOT_BYTES
_D_VALUES = _CORRECTIONS + ROWS_BYTES
_GAINS = _D_VALUES + ROWS_BYTES
_FACTORS = _GAINS + REVERSE_STAGES * GAINS_BYTES
_STAGE_FULL = _FACTORS + FACTORS_BYTES
_REPLAY_FULL = _STAGE_FULL + 8 * FORWARD_STAGES
SMEM_BYTES = _REPLAY_FULL + 8


class TensorMaps(NamedTuple):
    q: TensorMap
    k: TensorMap
    v: TensorMap
    d_output: TensorMap
    triangles: TensorMap
    corrections: TensorMap
    snapshots: TensorMap
    new_snapshots: TensorMap  # this and the next three are written
    d_v: TensorMap
    d_q: TensorMap
    d_k: TensorMap
    add_d_q: TensorMap
    add_d_k: TensorMap


class Stage(NamedTuple):
    """A pipeline stage: the addresses of one chunk's loads. A forward scan lacks the last two."""

    full: Int32  # the mbarrier
    phase: Int32
    gains: Int32
    keys: Int32
    values: Int32  # or the output's gradient
    inverse: Int32
    scores: Int32
    queries: Int32


def is_tma_warp(thread: ThreadCoords) -> Boolean:
    """It is in the warp group that has the less to do."""
    return (thread.warp_group == 0) & (thread.warp == 0)


def _stage(thread: ThreadCoords, iteration: Int32, stages: int, size: int) -> Stage:
    laps, index = Int32(Uint32(iteration) // stages), Int32(Uint32(iteration) % stages)
    keys, triangles = thread.smem + index * size, 2 * ROWS_BYTES
    return Stage(
        thread.smem + _STAGE_FULL + 8 * index,
        laps & 1,
        thread.smem + _GAINS + index * GAINS_BYTES,
        keys,
        keys + ROWS_BYTES,
        *(keys + triangles + tiles * TILE_BYTES for tiles in range(3)),
    )


def forward_stage(thread: ThreadCoords, iteration: Int32) -> Stage:
    return _stage(thread, iteration, FORWARD_STAGES, FORWARD_STAGE_BYTES)


def reverse_stage(thread: ThreadCoords, iteration: Int32) -> Stage:
    return _stage(thread, iteration, REVERSE_STAGES, REVERSE_STAGE_BYTES)


def leaving_snapshot(thread: ThreadCoords, iteration: Int32) -> Int32:
    return thread.smem + _LEAVING_SNAPSHOTS + (iteration & 1) * SNAPSHOT_BYTES


def snapshot(thread: ThreadCoords) -> Int32:
    """The state before the chunk."""
    return thread.smem + _SNAPSHOT


def d_snapshot(thread: ThreadCoords) -> Int32:
    """The gradient of the state after the chunk."""
    return thread.smem + _D_SNAPSHOT


def corrections(thread: ThreadCoords) -> Int32:
    return thread.smem + _CORRECTIONS


def d_values(thread: ThreadCoords) -> Int32:
    return thread.smem + _D_VALUES


def low_triangles(thread: ThreadCoords) -> list[Int32]:
    """A split chunk's, transposed: the inverse and the scores. They borrow the room of dv."""
    return [d_values(thread), d_values(thread) + TILE_BYTES]


def factors(thread: ThreadCoords) -> Int32:
    return thread.smem + _FACTORS


def replay_full(thread: ThreadCoords) -> Int32:
    """The full barrier of the snapshot and the corrections, which have one stage."""
    return thread.smem + _REPLAY_FULL


def wait_for(barrier: Int32, phase: Int32) -> None:
    cute.arch.mbarrier_wait(ptx.mbarrier(barrier), phase)


def fence_and_sync() -> None:
    """The block's barrier, after which TMA and wgmma may follow what its threads did."""
    ptx.fence_proxy_async()
    cute.arch.sync_threads()


def init_barriers(smem: Int32) -> None:
    for address in range(_STAGE_FULL, SMEM_BYTES, 8):
        cute.arch.mbarrier_init(ptx.mbarrier(smem + address), 1)
    cute.arch.mbarrier_init_fence()
