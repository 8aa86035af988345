"""A block of a state's columns in registers: where it lies, its pending entries and its rounding.

A tile is `[runs, columns, keys of a run]`. In a K-contiguous pool a run is one cache line, which a
few threads share, so that most of a sum over K stays within a thread.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import STRIDE_UNIT, is_traced, next_power_of_2
from gdn_ops._runtime.pool import PoolView
from gdn_ops.decode.steps import VECTOR_BYTES, state_layout
from gdn_ops.step.layout import Sizes

STATE_GEOMETRY = ["state_offset", "state_by_slot", "state_by_head", "state_by_k", "state_by_v"]
RING_GEOMETRY = ["ring_offset", "ring_by_slot"]
REPLAY_STAGES = tl.constexpr(8)  # one more than the entries that are in flight at once


class Tiling(NamedTuple):
    columns: int
    warps: int
    run_bytes: int = 128  # of a K-contiguous pool


# For K up to 128, by whether there is a ring. A plain step must fill the card with one sequence of
# 32 heads. A ring pays at large batches, where wider blocks repeat less of the conv.
TILINGS = {False: Tiling(32, 4), True: Tiling(64, 4)}


def state_arguments(pool: Tensor, sizes: Sizes, has_ring: bool) -> dict[str, Any]:
    """What a kernel needs to find its tile, and `num_warps`."""
    view, tiling = PoolView.of(pool), TILINGS[has_ring]
    layout, block_k = state_layout(view), next_power_of_2(sizes.K)
    unit = 1 if layout == "strided" else VECTOR_BYTES // pool.itemsize
    outer = [step // unit for step in (view.offset, *view.strides[:2])]
    return {
        "pool": view.base,
        "slots": view.shape[0],
        **dict(zip(STATE_GEOMETRY, (*outer, *view.strides[2:]), strict=True)),
        "K_CONTIGUOUS": layout == "K",
        "V_CONTIGUOUS": layout == "V",
        "STATE_UNIT": unit,
        "BLOCK_K": block_k,
        "RUN": min(block_k, tiling.run_bytes // pool.itemsize) if layout == "K" else block_k,
        "BLOCK_V": min(tiling.columns, next_power_of_2(sizes.V)),
        "num_warps": tiling.warps * max(1, block_k // 128),
    }


def ring_arguments(ring: Tensor | None, sizes: Sizes) -> dict[str, Any]:
    base, offset, by_slot, size = None, 0, 0, 0
    if ring is not None:
        base, offset, _, (by_slot, _, _) = PoolView.of(ring)
        size = int(ring.shape[1])
    return {
        "ring": base,
        "ring_offset": offset // STRIDE_UNIT.value,
        "ring_by_slot": by_slot // STRIDE_UNIT.value,
        "RING_SIZE": size,
        "ENTRY": sizes.entry_width,
        "H": sizes.H,
        "HV": sizes.HV,
        "K": sizes.K,
        "V": sizes.V,
    }


def early_launch(pool: Tensor) -> dict[str, Any]:
    """Lets a kernel start while the one before it finishes. Inductor has no such launch."""
    if pool.is_cuda and not is_traced(pool) and gpu_of(pool.device).arch >= 90:
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@triton.jit
def clamp_cursor(cursor: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A cursor that holds garbage may give wrong numbers, but never a stray access."""
    return tl.minimum(tl.where(cursor > 0, tl.minimum(cursor, 255.0), 0.0).to(tl.int32), most)


@triton.jit
def tile_keys(BLOCK_K: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, BLOCK_K // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]


@triton.jit
def below(indices: tl.tensor, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Which indices of a block exist. It is a constant if whole blocks make up LIMIT."""
    return (indices < LIMIT) | (LIMIT % BLOCK == 0)


@triton.jit
def tile_offsets(
    keys: tl.tensor,
    columns: tl.tensor,
    state_by_k: tl.tensor,
    state_by_v: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    V_CONTIGUOUS: tl.constexpr,
) -> tl.tensor:
    if K_CONTIGUOUS:
        offsets = keys + columns * K
    elif V_CONTIGUOUS:
        offsets = keys * V + columns
    else:
        offsets = keys.to(tl.int64) * state_by_k + columns.to(tl.int64) * state_by_v
    return offsets


@triton.jit
def replay(
    state: tl.tensor,
    keys: tl.tensor,
    corrections: tl.tensor,
    gates: tl.tensor,
    pending: tl.tensor,
    key_mask: tl.tensor,
    column_mask: tl.tensor,
    RING_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
) -> tl.tensor:
    """The tile after the pending entries, given pointers into the first entry.

    Going from the newest back costs one product an element and entry, and only ever adds gates: a
    difference of running sums would lose small gates behind a huge one.
    """
    entries = tl.arange(0, 16)
    own_gates = tl.load(gates + entries * ENTRY, entries < RING_SIZE)
    state *= tl.exp(tl.sum(tl.where(entries < pending, own_gates, 0.0)))
    later = 0.0
    for age in tl.range(pending, num_stages=REPLAY_STAGES):
        entry = (pending - 1 - age) * ENTRY
        key = tl.load(keys + entry, key_mask, 0.0)
        correction = tl.load(corrections + entry, column_mask, 0.0)
        state += key * (correction * tl.exp(later))
        later += tl.load(gates + entry)
    return state


@triton.jit
def rounded(
    state: tl.tensor, seed: tl.tensor, slot: tl.tensor, head: tl.tensor, positions: tl.tensor
) -> tl.tensor:
    """What to store: with a seed, bf16 rounded up or down with the odds that leave no bias.

    The noise is Dietzfelbinger's multiply-add-shift hash of the position, keyed by one Philox draw.
    Any two elements round independently, so a sum over them has the variance it would have with a
    draw for each, at a tenth of the arithmetic.
    """
    if seed is not None:
        factor, shift, _, _ = tl.philox(tl.load(seed), head, slot.to(tl.int32), 0, 0)
        noise = (factor * positions.to(tl.uint32) + shift) >> 16
        bits = state.to(tl.uint32, bitcast=True)
        bits = tl.where(state == state, bits + noise, 0x7FFF0000)  # noise may carry out of a NaN
        state = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return state
