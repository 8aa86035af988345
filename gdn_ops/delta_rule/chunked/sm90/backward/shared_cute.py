"""The backward kernel's shared memory. A block scans one way only, so both ways share the room.

A block counts its chunks in *turns*, from 0 and across heads or segments.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gdn_ops._device.cute.ptx import mbarrier, publish_to_async_proxy
from gdn_ops._device.cute.threads import WARP_GROUP, Seat
from gdn_ops._device.cute.tiles import TILE_BYTES, TensorMap
from gdn_ops.delta_rule.chunked import prepare_triton as prepare
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

GROUPS = 2
THREADS = GROUPS * WARP_GROUP
ROWS_BYTES = 2 * TILE_BYTES  # a chunk of q, k, v or their like
SNAPSHOT_BYTES = 4 * TILE_BYTES  # a transposed state, by halves of V
VECTOR_BYTES = 4 * CHUNK

KEY_GAIN, QUERY_GAIN, CARRY_GAIN, STATE_GAIN = (
    VECTOR_BYTES * row.value
    for row in (prepare.KEY_GAIN, prepare.QUERY_GAIN, prepare.CARRY_GAIN, prepare.STATE_GAIN)
)
RUNNING, STRENGTH, KEY_FACTOR, QUERY_FACTOR = (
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
_STAGE_LOADED = _FACTORS + FACTORS_BYTES
_REPLAY_LOADED = _STAGE_LOADED + 8 * FORWARD_STAGES
SHARED_BYTES = _REPLAY_LOADED + 8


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
    more_d_q: TensorMap  # these two add
    more_d_k: TensorMap


class Stage(NamedTuple):
    """The addresses of what TMA brings for one chunk. A forward scan lacks the last two."""

    loaded: Int32  # the barrier
    phase: Int32
    gains: Int32
    keys: Int32
    values: Int32  # or the output's gradient
    inverse: Int32
    scores: Int32
    queries: Int32


def is_mover(seat: Seat) -> Boolean:
    """Whether this is the warp that drives TMA. Its group has the less to do."""
    return (seat.group == 0) & (seat.warp == 0)


def _stage(seat: Seat, turn: Int32, stages: int, size: int) -> Stage:
    rounds, index = Int32(Uint32(turn) // stages), Int32(Uint32(turn) % stages)
    keys, triangles = seat.shared + index * size, 2 * ROWS_BYTES
    return Stage(
        seat.shared + _STAGE_LOADED + 8 * index,
        rounds & 1,
        seat.shared + _GAINS + index * GAINS_BYTES,
        keys,
        keys + ROWS_BYTES,
        *(keys + triangles + tiles * TILE_BYTES for tiles in range(3)),
    )


def forward_stage(seat: Seat, turn: Int32) -> Stage:
    return _stage(seat, turn, FORWARD_STAGES, FORWARD_STAGE_BYTES)


def reverse_stage(seat: Seat, turn: Int32) -> Stage:
    return _stage(seat, turn, REVERSE_STAGES, REVERSE_STAGE_BYTES)


def leaving_snapshot(seat: Seat, turn: Int32) -> Int32:
    return seat.shared + _LEAVING_SNAPSHOTS + (turn & 1) * SNAPSHOT_BYTES


def snapshot(seat: Seat) -> Int32:
    """The state before the chunk."""
    return seat.shared + _SNAPSHOT


def d_snapshot(seat: Seat) -> Int32:
    """The gradient of the state after the chunk."""
    return seat.shared + _D_SNAPSHOT


def corrections(seat: Seat) -> Int32:
    return seat.shared + _CORRECTIONS


def d_values(seat: Seat) -> Int32:
    return seat.shared + _D_VALUES


def low_triangles(seat: Seat) -> list[Int32]:
    """A split chunk's, transposed: the inverse and the scores. They borrow the room of dv."""
    return [d_values(seat), d_values(seat) + TILE_BYTES]


def factors(seat: Seat) -> Int32:
    return seat.shared + _FACTORS


def replay_loaded(seat: Seat) -> Int32:
    """The barrier of the snapshot and the corrections, which have one stage."""
    return seat.shared + _REPLAY_LOADED


def wait_for(barrier: Int32, phase: Int32) -> None:
    cute.arch.mbarrier_wait(mbarrier(barrier), phase)


def hand_over() -> None:
    """The block's barrier, after which TMA and wgmma may follow what its threads did."""
    publish_to_async_proxy()
    cute.arch.sync_threads()


def initialise_barriers(shared: Int32) -> None:
    for address in range(_STAGE_LOADED, SHARED_BYTES, 8):
        cute.arch.mbarrier_init(mbarrier(shared + address), 1)
    cute.arch.mbarrier_init_fence()
