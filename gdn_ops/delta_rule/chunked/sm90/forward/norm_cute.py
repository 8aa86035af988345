"""The gated RMS norm of a chunk's output, which the two consumers have left in their tiles.

A consumer reads its own tile by rows, so the gate comes from global memory and the result goes
there in whole lines. A thread has 8 columns of 4 rows. The consumers exchange only each row's sum
of squares, and compute the activation meanwhile, so that neither need keep step with the other.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import times
from gdn_ops._device.cute.gates import sigmoid
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, pack, unpack
from gdn_ops._device.cute.threads import WARP_GROUP, ThreadCoords
from gdn_ops._device.cute.tiles import SIDE, assign, elements, swizzled_offset
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import CONSUMERS, PRODUCERS
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM, Norm, NormedVariant

_ROWS = (0, 4, 8, 12)  # a thread's, from its first

# Named barriers, after the block's and the warp groups'. A consumer has one for even iterations and
# one for odd, since it may arrive again before the other has waited.
_SQUARES_FULL = 1 + CONSUMERS + PRODUCERS
_LEG_DONE = _SQUARES_FULL + 2 * CONSUMERS
_BOTH = CONSUMERS * WARP_GROUP


class Epilogue(NamedTuple):
    """What a task's chunks need for the norm."""

    norm: Norm
    output: Int64
    heads: Int32
    applies: Boolean  # only if this block has both halves


class Held(NamedTuple):
    """A thread's registers, from a chunk's last MMAs until its rows are stored."""

    gate: cute.Tensor  # words, like the weight
    weight: cute.Tensor
    output: cute.Tensor
    squares: cute.Tensor  # of this consumer's half of each row


def make_held(variant: NormedVariant) -> Held:
    rows, weight_words = len(_ROWS), 2 * variant.norm_weight.itemsize
    parts = ((4 * rows, Int32), (weight_words, Int32), (8 * rows, Float32), (rows, Float32))
    return Held(*(cute.make_rmem_tensor(count, kind) for count, kind in parts))


def hold_nothing(held: Held) -> None:
    """What one path leaves unset, ptxas keeps alive all around the loop, and spills."""
    for registers in (held.weight, held.output, held.squares):
        registers.fill(0)


def _first_row(thread: ThreadCoords) -> Int32:
    return 16 * thread.warp + (thread.lane >> 3)


def _first_column(thread: ThreadCoords) -> Int32:
    return thread.warp_group * SIDE + 8 * (thread.lane & 7)


def _gate_address(norm: Norm, token: Int32, head: Int32, column: Int32) -> Int64:
    return norm.gate + 2 * (Int64(token) * norm.gate_stride + Int64(head * DIM + column))


def prefetch_gate(epilogue: Epilogue, thread: ThreadCoords, position: Any) -> None:
    """There are no registers for it until the chunk's end, so it waits in L2."""
    row, column = 16 * thread.warp + (thread.lane >> 1), 32 * (thread.lane & 1)
    address = _gate_address(
        epilogue.norm, position.top + row, position.head, thread.warp_group * SIDE + column
    )
    ptx.prefetch_line(address, epilogue.applies & (row < position.tokens))


def request_gate(epilogue: Epilogue, thread: ThreadCoords, position: Any, held: Held) -> None:
    norm, first = epilogue.norm, _first_row(thread)
    address = _gate_address(norm, position.top + first, position.head, _first_column(thread))
    for i, more in enumerate(_ROWS):
        is_read = epilogue.applies & (first + more < position.tokens)
        assign(
            held.gate,
            ptx.load_global_or_zero(address + 2 * more * norm.gate_stride, is_read),
            4 * i,
        )


def _row_squares(row: list[Float32]) -> Float32:
    total = row[0] * row[0]
    for x in row[1:]:
        total += x * x
    for distance in (1, 2, 4):
        total += cute.arch.shuffle_sync_bfly(total, distance)
    return total


def request_weight(norm: Norm, thread: ThreadCoords, held: Held) -> None:
    words = cute.size(held.weight)
    address = norm.weight + Int64(words // 2 * _first_column(thread))
    for first in range(0, words, 4):
        assign(held.weight, ptx.load_global(address + 4 * first, Int32, 4), first)


def _squares_full(iteration: Int32, warp_group: Int32) -> Int32:
    return _SQUARES_FULL + CONSUMERS * (iteration & 1) + warp_group


def share_squares(
    dtype: Any, thread: ThreadCoords, iteration: Int32, tile: Int32, held: Held
) -> None:
    """The warp group must have synchronised since it wrote the tile."""
    places = [tile + swizzled_offset(_first_row(thread) + x, thread.lane & 7) for x in _ROWS]
    rows = [unpack(ptx.load_shared(place, Int32, 4), dtype) for place in places]
    assign(held.output, [x for row in rows for x in row])
    assign(held.squares, [_row_squares(row) for row in rows])
    # Each consumer writes the vector that it read last, which the other is thus done with.
    vector = smem.squares(thread, thread.warp_group + iteration)
    ptx.store_shared(vector, elements(held.squares), only_if=thread.lane & 7 == 0)
    ptx.named_barrier_arrive(_squares_full(iteration, thread.warp_group), _BOTH)


def _apply_gate(variant: NormedVariant, held: Held) -> None:
    gate = unpack(elements(held.gate), ELEMENT_TYPES[variant.dtype])
    activated = [x * sigmoid(x) if variant.silu else sigmoid(x) for x in gate]
    pairs = zip(elements(held.output), activated, strict=True)
    assign(held.output, [ptx.volatile_mul(x, y) for x, y in pairs])


def _scale_and_store(
    variant: NormedVariant,
    epilogue: Epilogue,
    thread: ThreadCoords,
    iteration: Int32,
    position: Any,
    held: Held,
) -> None:
    ptx.fence_proxy_async()  # v is to arrive in the tile
    ptx.named_barrier_sync(_squares_full(iteration, thread.warp_group ^ 1), _BOTH)
    vector = smem.squares(thread, thread.warp_group + iteration + 1)
    others, first = ptx.load_shared(vector, Float32, len(_ROWS)), _first_row(thread)
    weights = ptx.widen_words(elements(held.weight), variant.norm_weight)
    row_bytes = 2 * DIM * epilogue.heads
    address = epilogue.output + Int64(position.top + first) * row_bytes
    address += Int64(2 * (position.head * DIM + _first_column(thread)))
    for i, (more, own) in enumerate(zip(_ROWS, elements(held.squares), strict=True)):
        factor = cute.math.rsqrt((own + others[i]) * (1 / DIM) + epilogue.norm.eps, fastmath=True)
        row = times([x * factor for x in elements(held.output, 8 * i, 8)], weights)
        words, is_owned = pack(row, ELEMENT_TYPES[variant.dtype]), first + more < position.tokens
        ptx.store_global(address + Int64(more * row_bytes), words, only_if=is_owned)


@cute.jit
def store_normed(
    variant: Constexpr,
    epilogue: Epilogue,
    thread: ThreadCoords,
    iteration: Int32,
    position: Any,
    held: Held,
) -> None:
    _apply_gate(variant, held)
    if position.tokens > 0:  # always, but in one basic block ptxas would put the wait first
        _scale_and_store(variant, epilogue, thread, iteration, position, held)


def end_leg() -> None:
    """The turns hold between consecutive iterations, and the next with a norm may be any."""
    ptx.named_barrier_sync(Int32(_LEG_DONE), _BOTH)
