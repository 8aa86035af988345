"""The loop of the serial pass: runs of plain chunks and runs of split ones, in turn.

One loop with a branch for both kinds could not be pipelined.
"""

import triton
import triton.language as tl

from gdn_ops.chunk.steps_triton import backward_step, forward_step
from gdn_ops.chunk.tiles_triton import store_tile

# What a scan does:            it reads   and writes
FORWARD = tl.constexpr(0)  #   v          o
REPLAY = tl.constexpr(1)  #    v          u, and a snapshot of the state before each chunk
BACKWARD = tl.constexpr(2)  #  do         dv, and a snapshot of the gradient after each chunk


@triton.jit
def chunk_at(step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return chunks - 1 - step if MODE == BACKWARD else step


@triton.jit
def end_of_run(
    summary: tl.tensor, step: tl.tensor, chunks: tl.tensor, MODE: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """The first step from `step` on whose chunk is not of the kind SPLIT, or else `chunks`."""
    end = chunks
    while step < end:
        steps = step + tl.arange(0, 512)
        split = tl.load(summary + chunk_at(steps, chunks, MODE) * 2 + 1, steps < chunks, 0.0)
        end = tl.min(tl.where((split != 0) != SPLIT, tl.minimum(steps, chunks), chunks), 0)
        step += 512
    return end


@triton.jit
def scan_run(
    state: tl.tensor,
    steps: tl.tensor,
    windows: tl.tensor,
    summary: tl.tensor,
    DTYPE: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    first, end, chunks = steps
    sources, results, snapshots = windows
    next_decay = tl.load(summary + chunk_at(first, chunks, MODE) * 2, first < end, 0.0)
    for step in tl.range(first, end, num_stages=STAGES, disable_licm=SPLIT):
        # Triton pipelines no scalar load, so this one is issued a chunk early.
        decay = next_decay
        next_decay = tl.load(summary + chunk_at(step + 1, chunks, MODE) * 2, step + 1 < end, 0.0)
        chunk = chunk_at(step, chunks, MODE)
        if MODE != FORWARD:
            store_tile(snapshots, chunk * STATE_ROWS, state.to(DTYPE), TMA)
        if MODE == BACKWARD:
            state, result = backward_step(state, sources, chunk, decay, CHUNK, TMA, SPLIT)
        else:
            state, result = forward_step(
                state, sources, chunk, decay, CHUNK, TMA, SPLIT, MODE == FORWARD
            )
        store_tile(results, chunk * CHUNK, tl.trans(result.to(DTYPE)), TMA)
    return state


@triton.jit
def scan_chunks(
    state: tl.tensor,
    chunks: tl.tensor,
    windows: tl.tensor,
    summary: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    if DTYPE == tl.float32:  # its tiles are wide enough as they are
        run = (0, chunks, chunks)
        state = scan_run(state, run, windows, summary, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES, False)
    else:
        step = 0
        # What is hoisted out of the split loop would take registers from the plain one.
        while tl.condition(step < chunks, disable_licm=True):
            middle = end_of_run(summary, step, chunks, MODE, False)
            run = (step, middle, chunks)
            state = scan_run(
                state, run, windows, summary, DTYPE, ROWS, CHUNK, MODE, TMA, STAGES, False
            )
            step = end_of_run(summary, middle, chunks, MODE, True)
            run = (middle, step, chunks)
            state = scan_run(state, run, windows, summary, DTYPE, ROWS, CHUNK, MODE, TMA, 1, True)
    return state
