"""The backward's kernels, and the host function that launches them.

A segment maps its entering state S to `M S + B`, and the gradient of its leaving state to
`M.T dS + B'`. The scan kernel runs up to three times, with a block for each task and head:

    MAPS        finds M, B and B' of the segments. A sequence's first and last segments start from
                the true state and gradient instead. The chain kernel then applies the maps in turn
    REPLAY      stores the state before each chunk, and u
    GRADIENTS   takes the gradients. A key head's value heads add to dq and dk in order

Without maps, the replay goes through a sequence's segments *in turn*, while a second block carries
the gradient back through them. That gives the bits of a whole sequence, and is the faster way if
there are enough heads.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords, rematerialize, thread_coords
from gdn_ops._device.cute.tiles import assign, make_accumulator, tensor_map
from gdn_ops.delta_rule.chunked.sm90.backward.copy_cute import state_at
from gdn_ops.delta_rule.chunked.sm90.backward.jobs_cute import (
    Job,
    Work,
    blocks_of_pass,
    count_jobs,
    load_job,
    load_task,
    work_of_block,
)
from gdn_ops.delta_rule.chunked.sm90.backward.producer_cute import run_producer
from gdn_ops.delta_rule.chunked.sm90.backward.scan_cute import (
    scan_backwards,
    scan_forwards,
)
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import (
    SMEM_BYTES,
    THREADS,
    WARP_GROUPS,
    TensorMaps,
    init_barriers,
)
from gdn_ops.delta_rule.chunked.sm90.backward.variant import (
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

# The block starts with 168 a thread.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 240, 24


@cute.jit
def _load_state(call: Call, thread: ThreadCoords, work: Work, job: Job, state: cute.Tensor) -> None:
    at, task = call.at, job.task
    is_outermost = task.place == select(work.is_reversed, task.number - 1, 0)
    given = select(work.is_reversed, at.d_final, at.initial_state)
    if is_outermost & (given != 0):
        assign(state, states.load_dense(thread, state_at(call, given, task.sequence, job.head)))
    elif is_outermost | job.is_state_only:
        assign(state, states.identity_times(thread, select(work.is_transition, Float32(1.0), 0.0)))
    else:
        chained = select(work.is_reversed, at.d_leaving, at.entering)
        assign(state, states.load_scratch(thread, state_at(call, chained, job.record, job.head)))


@cute.jit
def _store_state(
    call: Call, thread: ThreadCoords, work: Work, job: Job, state: cute.Tensor
) -> None:
    at, task, is_reversed, is_transition = call.at, job.task, work.is_reversed, work.is_transition
    if job.is_state_only:
        target = select(is_reversed, at.d_leaving, select(is_transition, at.snapshots, at.entering))
        index = job.record + select(is_reversed, Int32(-1), select(is_transition, Int32(0), 1))
        states.store_scratch(thread, state_at(call, target, index, job.head), state)
    elif is_reversed & (task.place == 0) & (at.d_initial != 0):
        states.store_dense(thread, state_at(call, at.d_initial, task.sequence, job.head), state)


@cute.jit
def _run_consumer(variant: Constexpr, call: Call, thread: ThreadCoords, which: Int32) -> None:
    work = work_of_block(call, which)
    iteration, state = Int32(0), make_accumulator(DIM)
    state.fill(0.0)
    for index in cutlass.range(count_jobs(call, work), unroll=1):
        job = load_job(call, work, index)
        if (index == 0) | ~job.is_state_only:  # segments in turn keep their state
            _load_state(call, rematerialize(thread), work, job, state)
        if work.is_reversed:
            scan_backwards(variant, call, thread, job, iteration, state)
        else:
            scan_forwards(variant, call, thread, job, state)
        _store_state(call, rematerialize(thread), work, job, state)
        iteration += chunks_of(job.task.tokens)


@cute.kernel
def _scan_kernel(variant: Constexpr, call: Call, maps: TensorMaps, which: Int32) -> None:
    thread, tidx, _ = thread_coords()
    if tidx == 0:
        init_barriers(thread.smem, which == GRADIENTS)
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    if thread.warp_group < WARP_GROUPS:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        _run_consumer(variant, call, thread, which)
    else:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        run_producer(call, maps, thread, which)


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
    has_maps = (sizes.segments > 0) & (sizes.in_turn == 0)
    # A loop, because a second mention of the kernel would compile it twice.
    for which in cutlass.range(select(has_maps, Int32(MAPS), REPLAY), PASSES, unroll=1):
        if (which == REPLAY) & (sizes.chains > 0):
            launch_chain(_chain_kernel(call), sizes.value_heads, 2 * sizes.chains, stream)
        _scan_kernel(variant, call, maps, which).launch(
            grid=(blocks_of_pass(sizes, which), 1, 1),
            block=(THREADS + WARP_GROUP, 1, 1),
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
