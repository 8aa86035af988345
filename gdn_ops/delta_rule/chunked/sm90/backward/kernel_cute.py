"""The backward's kernels, and the host function that launches them.

A segment maps its entering state S to `M S + B`, and the gradient of its leaving state to
`M.T dS + B'`. The scan kernel runs three times, with a block for each task and head:

    MAPS        finds M, B and B' of the segments. A sequence's first and last segments start from
                the true state and gradient instead. The chain kernel then applies the maps in turn
    REPLAY      stores the state before each chunk, and u
    GRADIENTS   takes a key head's value heads one after another, and adds up their dq and dk

Maps change the results' bits. A batch-invariant call has none: in its first pass two blocks go
through all of a head's segments *in turn*, one each way.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import ThreadCoords, rematerialize, thread_coords
from gdn_ops._device.cute.tiles import assign, make_accumulator, tensor_map
from gdn_ops.delta_rule.chunked.sm90.backward.copy_cute import Job, Task, load_task, state_at
from gdn_ops.delta_rule.chunked.sm90.backward.scan_cute import (
    begin_backwards,
    begin_forwards,
    scan_backwards,
    scan_forwards,
)
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import (
    SMEM_BYTES,
    THREADS,
    TensorMaps,
    init_barriers,
)
from gdn_ops.delta_rule.chunked.sm90.backward.variant import (
    FIND_D_OFFSET,
    FIND_TRANSITION,
    FINDINGS,
    GRADIENTS,
    MAPS,
    PASSES,
    REPLAY,
    Addresses,
    Call,
    Sizes,
    Strides,
    Variant,
)
from gdn_ops.delta_rule.chunked.sm90.forward import states_cute as states
from gdn_ops.delta_rule.chunked.sm90.forward.chain_cute import (
    Chain,
    chain_prologue,
    launch_chain,
    run_chain,
)
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM, STATE_BYTES


@cute.jit
def _load_state(
    call: Call,
    thread: ThreadCoords,
    job: Job,
    record: Int32,
    is_reversed: Boolean,
    is_transition: Boolean,
    state: cute.Tensor,
) -> None:
    at, task = call.at, job.task
    is_outermost = task.place == select(is_reversed, task.number - 1, 0)
    given = select(is_reversed, at.d_final, at.initial_state)
    if is_outermost & (given != 0):
        assign(state, states.load_dense(thread, state_at(call, given, task.sequence, job.head)))
    elif is_outermost | (job.is_state_only & (call.sizes.in_turn == 0)):
        assign(state, states.identity_times(thread, select(is_transition, Float32(1.0), 0.0)))
    else:
        chained = select(is_reversed, at.d_leaving, at.entering)
        assign(state, states.load_scratch(thread, state_at(call, chained, record, job.head)))


@cute.jit
def _store_state(
    call: Call,
    thread: ThreadCoords,
    job: Job,
    record: Int32,
    is_reversed: Boolean,
    is_transition: Boolean,
    state: cute.Tensor,
) -> None:
    at, task = call.at, job.task
    if job.is_state_only:
        target = select(is_reversed, at.d_leaving, select(is_transition, at.snapshots, at.entering))
        index = record + select(is_reversed, Int32(-1), select(is_transition, Int32(0), 1))
        states.store_scratch(thread, state_at(call, target, index, job.head), state)
    elif is_reversed & (task.place == 0) & (at.d_initial != 0):
        states.store_dense(thread, state_at(call, at.d_initial, task.sequence, job.head), state)


def _segments_to_scan(
    call: Call, task: Task, is_reversed: Boolean, is_transition: Boolean
) -> Int32:
    """How many segments a block of the first pass takes, from this one on."""
    is_first, is_last = task.place == 0, task.place == task.number - 1
    is_outermost = select(is_reversed, is_last, is_first)
    leads_nowhere = (is_first & (is_reversed | is_transition)) | (is_last & ~is_reversed)
    in_turn = select(is_outermost, task.number - 1, 0)
    return select(leads_nowhere, Int32(0), select(call.sizes.in_turn != 0, in_turn, 1))


@cute.kernel
def _scan_kernel(variant: Constexpr, call: Call, maps: TensorMaps, which: Int32) -> None:
    block, sizes = Uint32(cute.arch.block_idx()[0]), call.sizes
    thread, tidx, _ = thread_coords()
    if tidx == 0:
        init_barriers(thread.smem)
    cute.arch.sync_threads()

    is_state_only, group = which == MAPS, Uint32(sizes.value_heads) // Uint32(sizes.key_heads)
    heads = Uint32(select(which == GRADIENTS, sizes.key_heads, sizes.value_heads))
    value_heads = select(which == GRADIENTS, ptx.uniform(group), 1)
    head, item = ptx.uniform(block % heads) * value_heads, block // heads
    key_head = ptx.uniform(Uint32(head) // group)
    record = select(is_state_only, ptx.uniform(item // FINDINGS), ptx.uniform(item))
    finding = select(is_state_only, ptx.uniform(item % FINDINGS), -1)
    is_reversed = (which == GRADIENTS) | (finding == FIND_D_OFFSET)
    is_transition = finding == FIND_TRANSITION
    ptx.wait_for_previous_grid()
    first, iteration = load_task(call, record), Int32(0)
    segments = _segments_to_scan(call, first, is_reversed, is_transition)
    jobs = select(is_state_only, segments, value_heads)

    for index in cutlass.range(select(first.number > 0, jobs, 0), unroll=1):
        task, state = load_task(call, record), make_accumulator(DIM)
        value_head = select(is_transition, sizes.value_heads, head)
        job = Job(task, head, key_head, value_head, is_state_only)
        if is_reversed:
            begin_backwards(call, maps, thread, job, iteration)
        else:
            begin_forwards(call, maps, thread, job, iteration)
        _load_state(call, rematerialize(thread), job, record, is_reversed, is_transition, state)
        if is_reversed:
            scan_backwards(variant, call, maps, thread, job, iteration, index > 0, state)
        else:
            scan_forwards(variant, call, maps, thread, job, iteration, state)
        _store_state(call, rematerialize(thread), job, record, is_reversed, is_transition, state)
        iteration += chunks_of(task.tokens)
        head += select(is_state_only, Int32(0), 1)
        record += select(is_state_only, select(is_reversed, Int32(-1), 1), 0)


@cute.kernel
def _chain_kernel(call: Call) -> None:
    """Even blocks along z chain a sequence's states, and odd ones their gradients."""
    block, head, item = cute.arch.block_idx()
    smem, at, first = chain_prologue(), call.at, Int32(0)
    for _ in cutlass.range(item >> 1, unroll=1):
        first += load_task(call, first).number
    steps, stride = load_task(call, first).number - 2, Int64(call.sizes.value_heads) * STATE_BYTES
    if steps > 0:
        if (item & 1) == 0:
            states = state_at(call, at.entering, first + 1, head)
            chain = Chain(states, state_at(call, at.snapshots, first, head), stride, steps)
            run_chain(smem, chain, block, False)
        else:
            d_states = state_at(call, at.d_leaving, first + steps, head)
            last = state_at(call, at.snapshots, first + steps + 1, head)
            run_chain(smem, Chain(d_states, last, -stride, steps), block, True)


def _tensor_maps(variant: Variant, call: Call) -> TensorMaps:
    at, sizes, strides = call.at, call.sizes, call.strides
    heads, rows = sizes.value_heads, sizes.slots * DIM

    def of(address: Int64, shape: tuple[Any, Any], strides: Any, **options: bool) -> Any:
        return tensor_map(variant.dtype, address, (*shape, DIM), strides, **options)

    keys, values = (sizes.tokens, sizes.key_heads), (sizes.tokens, heads)
    snapshots = (at.snapshots, (rows, heads), (DIM, Int64(rows) * DIM))
    d_v = (at.d_v, values, (heads * DIM, DIM))
    d_q, d_k = ((address, keys, (sizes.key_heads * DIM, DIM)) for address in (at.d_q, at.d_k))
    return TensorMaps(
        of(at.q, keys, strides.q),
        of(at.k, keys, strides.k),
        of(at.v, values, strides.v),
        of(at.d_output, values, strides.d_output),
        of(at.triangles, values, (DIM, Int64(sizes.tokens) * DIM)),
        of(*d_v),
        of(*snapshots),
        *(of(*written, store=True) for written in (snapshots, d_v, d_q, d_k)),
        *(of(*summed, add=True) for summed in (d_q, d_k)),
    )


@cute.jit
def _launch(
    variant: Constexpr, at: Addresses, sizes: Sizes, strides: Strides, scale: Float32, stream: Any
) -> None:
    call = Call(at, sizes, strides, scale)
    maps = _tensor_maps(variant, call)
    # A loop, because a second mention of the kernel would compile it twice.
    for which in cutlass.range(select(sizes.segments > 0, Int32(MAPS), REPLAY), PASSES, unroll=1):
        if (which == REPLAY) & (sizes.chains > 0):
            launch_chain(_chain_kernel(call), sizes.value_heads, 2 * sizes.chains, stream)
        items = select(which == MAPS, FINDINGS * sizes.segments, sizes.tasks)
        heads = select(which == GRADIENTS, sizes.key_heads, sizes.value_heads)
        _scan_kernel(variant, call, maps, which).launch(
            grid=(items * heads, 1, 1),
            block=(THREADS, 1, 1),
            smem=SMEM_BYTES,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=True,
        )


def compile_backward(variant: Variant, options: str) -> Any:
    """Return a function of the fields of `Call` and a stream, all as plain numbers."""
    wide = Int64(0)
    call = Call(
        Addresses(*[wide] * len(Addresses._fields)),
        Sizes(*[Int32(0)] * len(Sizes._fields)),
        Strides(*[(wide, wide)] * len(Strides._fields)),
        Float32(0.0),
    )
    return cute.compile(_launch, variant, *call, make_fake_stream(), options=options)
