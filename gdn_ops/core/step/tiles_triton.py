"""A block of a state's columns in registers: where it lies, its pending entries and its rounding.

A tile is `[runs, columns, keys of a run]`. In a K-contiguous pool a run is one cache line, which a
few threads share, so that most of a sum over K stays within a thread.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._pools.layout import state_layout
from gdn_ops._pools.rounding_triton import dither
from gdn_ops._runtime.launch import STRIDE_UNIT, is_traced, next_power_of_2
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.core.step.layout import Sizes
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY, pool_arguments

RING_GEOMETRY = ["ring_offset", "ring_slot_stride"]


class Tiling(NamedTuple):
    columns: int
    warps: int
    run_bytes: int | None  # of a K-contiguous pool; None for one run, where no thread sums over K
    registers: int | None = None  # a cap that fits one more program on an SM; Inductor takes none


# For K up to 128. A plain step must fill the card with one sequence of 32 heads. A ring pays at
# larger batches, where wider blocks repeat less of the conv.
TILINGS = {
    "step": Tiling(32, 2, 128),
    "K-contiguous step": Tiling(16, 4, 128),
    "deferred": Tiling(64, 4, 128, 128),
    "verify": Tiling(64, 4, None, 168),
    "flush": Tiling(64, 4, None),
}


def state_arguments(pool: Tensor, sizes: Sizes, job: str) -> dict[str, Any]:
    """What a kernel needs to find its tile, and its launch options."""
    view = PoolView.of(pool)
    layout, block_k = state_layout(view), next_power_of_2(sizes.K)
    tiling = TILINGS.get(f"{layout}-contiguous {job}", TILINGS[job])
    geometry, addressing = pool_arguments(view)
    run = tiling.run_bytes // pool.itemsize if layout == "K" and tiling.run_bytes else block_k
    is_capped = tiling.registers and block_k <= 128 and not is_traced(pool)
    return ({"maxnreg": tiling.registers} if is_capped else {}) | {
        "pool": view.base,
        "slots": view.shape[0],
        **dict(zip(STATE_GEOMETRY, geometry, strict=True)),
        **addressing,
        "BLOCK_K": block_k,
        "RUN": min(run, block_k),
        "BLOCK_V": min(tiling.columns, next_power_of_2(sizes.V)),
        "num_warps": tiling.warps * max(1, block_k // 128),
    }


def ring_arguments(ring: Tensor | None, sizes: Sizes) -> dict[str, Any]:
    base, offset, slot_stride, size = None, 0, 0, 0
    if ring is not None:
        base, offset, _, (slot_stride, _, _) = PoolView.of(ring)
        size = int(ring.shape[1])
    return {
        "ring": base,
        "ring_offset": offset // STRIDE_UNIT.value,
        "ring_slot_stride": slot_stride // STRIDE_UNIT.value,
        "RING_SIZE": size,
        "ENTRY": sizes.entry_width,
        "H": sizes.H,
        "HV": sizes.HV,
        "K": sizes.K,
        "V": sizes.V,
    }


@triton.jit
def clamp_cursor(cursor: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A cursor that holds garbage may give wrong numbers, but never a stray access."""
    return tl.minimum(tl.where(cursor > 0, tl.minimum(cursor, 255.0), 0.0).to(tl.int32), most)


@triton.jit
def in_bounds(indices: tl.tensor, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Which indices of a block exist. It is a constant if whole blocks make up LIMIT."""
    return (indices < LIMIT) | (LIMIT % BLOCK == 0)


@triton.jit
def tile_elements(
    block: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """Offsets in memory, positions in a K x V matrix as two terms, and which elements exist.

    They have runs and columns as one dimension: given three, Triton spreads threads over the runs.
    """
    rows, lanes = tl.arange(0, BLOCK_K // RUN * BLOCK_V)[:, None], tl.arange(0, RUN)[None, :]
    run_starts = 0
    if RUN < BLOCK_K:
        run_starts, rows = rows // BLOCK_V * RUN, rows % BLOCK_V
    keys, columns = run_starts + lanes, block * BLOCK_V + rows
    first = tl.cast(block, tl.int64) * BLOCK_V  # added in 64 bits, it leaves the rest immediate
    if K_CONTIGUOUS:
        offsets = first * K + (keys + rows * K)
    elif STATE_UNIT > 1:
        offsets = first + (keys * V + rows)
    else:
        offsets = keys.to(tl.int64) * key_stride + columns.to(tl.int64) * value_stride
    positions = (run_starts * V + columns, lanes * V)
    return offsets, positions, in_bounds(keys, K, BLOCK_K) & in_bounds(columns, V, BLOCK_V)


@triton.jit
def broadcast_row(rows: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One of the rows that make up a vector, for every thread that needs it.

    A gather goes through shared memory. Without it Triton repeats the vector's loads and
    arithmetic in each of those threads, or moves the whole tile into the vector's layout.
    """
    return tl.gather(rows, row * WIDTH + tl.arange(0, WIDTH), 0)


@triton.jit
def along_keys(rows: tl.tensor, row: tl.tensor, tile: tl.tensor) -> tl.tensor:
    RUNS: tl.constexpr = tile.shape[0]
    RUN: tl.constexpr = tile.shape[2]
    return broadcast_row(rows, row, RUNS * RUN).reshape(RUNS, RUN)[:, None, :]


@triton.jit
def load_pending(
    keys: tl.tensor,
    corrections: tl.tensor,
    gates: tl.tensor,
    pending: tl.tensor,
    has_key: tl.tensor,
    has_column: tl.tensor,
    ENTRIES: tl.constexpr,
    ENTRY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """All at once, given pointers into the first entry, so that their latencies overlap."""
    starts = tl.arange(0, ENTRIES) * ENTRY
    is_pending = starts < pending * ENTRY
    has_key, has_column = is_pending[:, None] & has_key, is_pending[:, None] & has_column
    return (
        tl.load(keys + starts[:, None], has_key, 0.0, cache_modifier=".cg"),
        tl.load(corrections + starts[:, None], has_column, 0.0, cache_modifier=".cg"),
        tl.load(gates + starts, is_pending, 0.0, cache_modifier=".cg"),
    )


@triton.jit
def decay_corrections(corrections: tl.tensor, gates: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The state's decay over all the entries, and each correction after those that follow it.

    Gates are only ever added: a difference of cumsums would lose small ones behind a huge one.
    """
    order = tl.arange(0, gates.shape[0])
    later = tl.sum(tl.where(order[None, :] > order[:, None], gates[None, :], 0.0), 1)
    return tl.exp(tl.sum(gates)), corrections * tl.exp(later)[:, None]


@triton.jit
def apply_pending(state: tl.tensor, entries: tl.tuple, pending: tl.tensor) -> tl.tensor:
    """The tile after the pending entries, at one fp32 FMA an element and entry."""
    decay, corrections = decay_corrections(entries[1], entries[2])
    keys, corrections = entries[0].reshape(entries[0].numel), corrections.reshape(corrections.numel)
    state *= decay
    for entry in range(pending):
        correction = broadcast_row(corrections, entry, state.shape[1])
        state += along_keys(keys, entry, state) * correction[None, :, None]
    return state


@triton.jit
def rounded(
    state: tl.tensor,
    DTYPE: tl.constexpr,
    seed: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    positions: tl.tuple,
) -> tl.tensor:
    """What to store in a pool of DTYPE: dithered, or with a seed rounded to bf16 at random.

    That noise is Dietzfelbinger's multiply-add-shift hash of the position, keyed by a Philox draw.
    Any two elements round independently, so a sum over them has the variance it would have with a
    draw for each, at a tenth of the arithmetic.
    """
    row_positions, lane_positions = positions
    state = state.reshape(row_positions.shape[0], lane_positions.shape[1])
    if seed is not None:
        seed = tl.load(seed, cache_modifier=".cg")
        factor, shift, _, _ = tl.philox(seed, head, slot.to(tl.int32), 0, 0)
        noise = (
            factor * row_positions.to(tl.uint32) + (factor * lane_positions.to(tl.uint32) + shift)
        ) >> 16
        bits = state.to(tl.uint32, bitcast=True)
        bits = tl.where(state == state, bits + noise, 0x7FFF0000)  # noise may carry out of a NaN
        state = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        state = dither(state, DTYPE)
    return state
