"""The backward kernel's smem. A block scans one way only, so both ways' pipelines share the room.

A block's iterations count its chunks, from 0 and across heads or segments.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import TILE_BYTES, TensorMap
from gdn_ops.delta_rule.chunked import prepare_triton as prepare
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

WARP_GROUPS = 2
THREADS = WARP_GROUPS * WARP_GROUP  # of the consumers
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

STAGES, GRADIENT_STAGES = 3, 2
FORWARD_STAGE_BYTES = 2 * ROWS_BYTES + TILE_BYTES
REVERSE_STAGE_BYTES = 3 * ROWS_BYTES + 2 * TILE_BYTES

_LEAVING = STAGES * FORWARD_STAGE_BYTES  # twice a snapshot and its corrections
_LEAVING_BYTES = SNAPSHOT_BYTES + ROWS_BYTES
_SNAPSHOT = GRADIENT_STAGES * REVERSE_STAGE_BYTES
_D_SNAPSHOT = _SNAPSHOT + SNAPSHOT_BYTES
_CORRECTIONS = _D_SNAPSHOT + SNAPSHOT_BYTES
_D_VALUES = _CORRECTIONS + ROWS_BYTES
_GAINS = _D_VALUES + ROWS_BYTES
_FACTORS = _GAINS + GRADIENT_STAGES * GAINS_BYTES
_STAGE_FULL = _FACTORS + FACTORS_BYTES
_STAGE_EMPTY = _STAGE_FULL + 8 * STAGES
_STAGED = _STAGE_EMPTY + 8 * STAGES  # two for each consumer, like the next
_DRAINED = _STAGED + 16 * WARP_GROUPS
_REPLAY_FULL = _DRAINED + 16 * WARP_GROUPS
_REPLAY_EMPTY, _D_VALUES_STAGED, _D_VALUES_DRAINED, SMEM_BYTES = (
    _REPLAY_FULL + 8 * i for i in range(1, 5)
)
_CONSUMERS = 3  # a named barrier, after those of the warp groups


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

    full: Int32  # an mbarrier, like the next
    empty: Int32
    phase: Int32
    gains: Int32
    keys: Int32
    values: Int32  # or the output's gradient
    inverse: Int32
    scores: Int32
    queries: Int32

    @property
    def d_queries(self) -> Int32:
        """Where dq waits for TMA."""
        return self.values

    @property
    def d_keys(self) -> Int32:
        return self.inverse


def _laps(iteration: Int32, stages: int) -> tuple[Int32, Int32]:
    return Int32(Uint32(iteration) // stages), Int32(Uint32(iteration) % stages)


def _stage(thread: ThreadCoords, laps: Int32, index: Int32, size: int) -> Stage:
    keys, triangles = thread.smem + index * size, 2 * ROWS_BYTES
    return Stage(
        thread.smem + _STAGE_FULL + 8 * index,
        thread.smem + _STAGE_EMPTY + 8 * index,
        laps & 1,
        thread.smem + _GAINS + index * GAINS_BYTES,
        keys,
        keys + ROWS_BYTES,
        *(keys + triangles + tiles * TILE_BYTES for tiles in range(3)),
    )


def forward_stage(thread: ThreadCoords, iteration: Int32) -> Stage:
    return _stage(thread, *_laps(iteration, STAGES), FORWARD_STAGE_BYTES)


def reverse_stage(
    thread: ThreadCoords, iteration: Int32, is_state_only: Boolean | None = None
) -> Stage:
    """A state-only scan has a third one, in the room of the snapshots and the factors."""
    laps, index = _laps(iteration, GRADIENT_STAGES)
    if is_state_only is not None:
        pairs = zip(_laps(iteration, STAGES), (laps, index), strict=True)
        laps, index = (select(is_state_only, *pair) for pair in pairs)
    return _stage(thread, laps, index, REVERSE_STAGE_BYTES)


def leaving_snapshot(thread: ThreadCoords, iteration: Int32) -> Int32:
    return thread.smem + _LEAVING + (iteration & 1) * _LEAVING_BYTES


def leaving_corrections(thread: ThreadCoords, iteration: Int32) -> Int32:
    return leaving_snapshot(thread, iteration) + SNAPSHOT_BYTES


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
    """A split chunk's, transposed: the inverse and the scores. They borrow the room of dv.

    A forward scan needs only the first, and has another use for the room of the second.
    """
    return [d_values(thread) + TILE_BYTES, d_values(thread)]


def factors(thread: ThreadCoords) -> Int32:
    return thread.smem + _FACTORS


def staged(thread: ThreadCoords, consumer: Int32, iteration: Int32) -> Int32:
    """The barrier at which a consumer hands over its results for TMA."""
    return thread.smem + _STAGED + 16 * consumer + 8 * (iteration & 1)


def drained(thread: ThreadCoords, consumer: Int32, iteration: Int32) -> Int32:
    """And the one at which a forward scan gets their room back."""
    return staged(thread, consumer, iteration) + (_DRAINED - _STAGED)


def replay_full(thread: ThreadCoords) -> Int32:
    """The full barrier of the snapshot, the corrections and the factors, which have one stage."""
    return thread.smem + _REPLAY_FULL


def replay_empty(thread: ThreadCoords) -> Int32:
    return thread.smem + _REPLAY_EMPTY


def d_values_staged(thread: ThreadCoords) -> Int32:
    """Past this barrier both consumers have finished their step, but for its last MMA."""
    return thread.smem + _D_VALUES_STAGED


def d_values_drained(thread: ThreadCoords) -> Int32:
    return thread.smem + _D_VALUES_DRAINED


def wait_for(barrier: Int32, phase: Int32) -> None:
    cute.arch.mbarrier_wait(ptx.mbarrier(barrier), phase)


def arrive(barrier: Int32) -> None:
    """Once for the warp."""
    ptx.arrive_as_warp(ptx.mbarrier(barrier))


def fence_and_arrive(barrier: Int32) -> None:
    ptx.fence_proxy_async()
    arrive(barrier)


def sync_consumers() -> None:
    ptx.named_barrier_sync(_CONSUMERS, THREADS)


def fence_and_sync() -> None:
    """The consumers' barrier, after which TMA and wgmma may follow what their threads did."""
    ptx.fence_proxy_async()
    sync_consumers()


def init_barriers(smem: Int32, takes_gradients: Boolean) -> None:
    """With gradients, a stage is released by the two warps that store dq and dk from it."""
    warps = WARP_GROUPS * WARPS
    counts = [1] * STAGES + [select(takes_gradients, Int32(WARP_GROUPS), warps)] * STAGES
    counts += [WARPS] * (2 * WARP_GROUPS) + [1] * (2 * WARP_GROUPS) + [1, warps, warps, 1]
    for address, count in zip(range(_STAGE_FULL, SMEM_BYTES, 8), counts, strict=True):
        cute.arch.mbarrier_init(ptx.mbarrier(smem + address), count)
    cute.arch.mbarrier_init_fence()
