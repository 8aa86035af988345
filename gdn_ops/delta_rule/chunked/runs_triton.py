"""The loop of the serial pass: runs of plain chunks and runs of split ones, in turn.

One loop with a branch for both kinds could not be pipelined.
"""

import triton
import triton.language as tl

from gdn_ops._device.triton.mma import mma
from gdn_ops.delta_rule.chunked.steps_triton import backward_step, forward_step
from gdn_ops.delta_rule.chunked.tiles_triton import load_tile, store_tile

# What a scan does:            it reads   and writes
FORWARD = tl.constexpr(0)  #   v          o
REPLAY = tl.constexpr(1)  #    v          u, and a snapshot of the state before each chunk
BACKWARD = tl.constexpr(2)  #  do         dv, and a snapshot of the gradient after each chunk


@triton.jit
def chunk_at(step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return chunks - 1 - step if MODE == BACKWARD else step


@triton.jit
def end_of_run(
    is_split: tl.tensor, step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """The first step from `step` on whose chunk is not of the kind SPLIT, or else `chunks`."""
    end = chunks
    while step < end:
        steps = step + tl.arange(0, 512)
        split = tl.load(is_split + chunk_at(steps, chunks, MODE), steps < chunks, 0)
        end = tl.min(tl.where((split != 0) != SPLIT, tl.minimum(steps, chunks), chunks), 0)
        step += 512
    return end


@triton.jit
def scan_run(
    state: tl.tensor,
    steps: tl.tensor,
    windows: tl.tensor,
    DTYPE: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    first, end, chunks = steps
    keys, sources, results, snapshots = windows
    for step in tl.range(first, end, num_stages=STAGES, disable_licm=SPLIT):
        chunk = chunk_at(step, chunks, MODE)
        if MODE != FORWARD:
            store_tile(snapshots, chunk * STATE_ROWS, state.to(DTYPE), TMA)
        key = load_tile(keys, chunk * CHUNK, TMA)
        recalled = mma(state, tl.trans(key), None, DTYPE, SPLIT)
        if MODE == BACKWARD:
            state, result = backward_step(state, key, recalled, sources, chunk, TMA, SPLIT)
        else:
            state, result = forward_step(
                state, key, recalled, sources, chunk, TMA, SPLIT, MODE == FORWARD
            )
        store_tile(results, chunk * CHUNK, tl.trans(result.to(DTYPE)), TMA)
    return state


@triton.jit
def scan_chunks(
    state: tl.tensor,
    chunks: tl.tensor,
    windows: tl.tensor,
    is_split: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    if DTYPE == tl.float32:  # its tiles are wide enough as they are
        run = (0, chunks, chunks)
        state = scan_run(state, run, windows, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES, False)
    else:
        step = 0
        # What is hoisted out of the split loop would take registers from the plain one.
        while tl.condition(step < chunks, disable_licm=True):
            middle = end_of_run(is_split, step, chunks, MODE, False)
            run = (step, middle, chunks)
            state = scan_run(state, run, windows, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES, False)
            step = end_of_run(is_split, middle, chunks, MODE, True)
            run = (middle, step, chunks)
            state = scan_run(state, run, windows, DTYPE, ROWS, CHUNK, MODE, TMA, 1, True)
    return state
