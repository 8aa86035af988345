"""One head's state in a block's registers, and the recurrence on its products with the vectors.

A warp has 16 columns. Eight lanes share four of them, and each of these holds four runs of four
keys. New tokens enter through the Gram matrix, and so do pending entries unless they are being
written. Once the lanes have summed, each column goes on in one of them.
"""

from itertools import islice
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops._pools.rounding_cute import dither_words
from gdn_ops.core.step.sm90.block_cute import Block, reduce_scatter
from gdn_ops.core.step.sm90.operands_cute import Cursor, decay_address
from gdn_ops.core.step.sm90.variant import DIM

RUNS = 4
ELEMENTS = 16 * RUNS  # of a thread, by run, and then in the order of memory
MOST_AT_ONCE = 8  # vectors whose sums fit in the registers


def _distances(block: Block) -> tuple[int, ...]:
    """Between the lanes that share columns. Neighbours lie along the pool's contiguous axis."""
    return (1, 2, 4) if block.variant.layout == "K" else (4, 8, 16)


def _first_coord(block: Block) -> tuple[Int32, Int32]:
    """The thread's first key and first column."""
    lane = block.lane
    key, column = (lane & 7, lane >> 3) if block.variant.layout == "K" else (lane >> 2, lane & 3)
    return 4 * key, 16 * block.warp + 4 * column


def _place(block: Block, element: int) -> tuple[int, int]:
    """Which of its run's keys and which of the thread's columns."""
    outer, inner = element // 4 % 4, element % 4
    return (inner, outer) if block.variant.layout == "K" else (outer, inner)


def _addresses(block: Block, head: Int32 | int) -> list[Int64]:
    """Of each four elements."""
    by_key, by_column = (1, DIM) if block.variant.layout == "K" else (DIM, 1)
    (key, column), size = _first_coord(block), block.variant.dtypes.pool.itemsize
    first = block.in_pool(head) + Int64(size * (key * by_key + column * by_column))
    return [first + size * (32 * run * by_key + i * DIM) for run in range(RUNS) for i in range(4)]


def fetch_state(block: Block, head: Int32 | int) -> list[Int32]:
    words = block.variant.dtypes.pool.itemsize
    return [
        x for address in _addresses(block, head) for x in ptx.load_global(address, Int32, words)
    ]


def _store_state(block: Block, head: Int32, state: list[Float32]) -> None:
    dtype = block.variant.dtypes.pool
    words = dither_words(state, dtype)
    for address in _addresses(block, head):
        ptx.store_global(address, list(islice(words, dtype.itemsize)))  # four elements


def _own_keys(block: Block, row: Int32 | int, run: int) -> list[Float32]:
    address = block.at("rows", row * DIM + 32 * run + _first_coord(block)[0])
    return ptx.load_shared(address, Float32, 4)


def _multiply(block: Block, state: list[Float32]) -> tuple[list[Float32], Int32]:
    """The products of every vector with one column, and that column."""
    products, count = [], min(block.variant.vectors, MOST_AT_ONCE)
    for first in range(0, block.variant.vectors, count):
        sums: list[Any] = [None] * (4 * count)
        for run in range(RUNS):
            for vector in range(count):
                keys = _own_keys(block, first + vector, run)
                for element in range(16 * run, 16 * run + 16):
                    key, column = _place(block, element)
                    term, index = state[element] * keys[key], column * count + vector
                    sums[index] = term if sums[index] is None else sums[index] + term
        totals, own = reduce_scatter(sums, block.lane, _distances(block), count)
        products += totals
    return products, _first_coord(block)[1] + own


def _add_outer(
    block: Block, state: list[Float32], row: Any, columns: list[Float32]
) -> list[Float32]:
    keys = [_own_keys(block, row, run) for run in range(RUNS)]
    places = [_place(block, element) for element in range(ELEMENTS)]
    return [state[i] + keys[i // 16][key] * columns[c] for i, (key, c) in enumerate(places)]


def _scaled(values: list[Float32], factor: Float32) -> list[Float32]:
    return [x * factor for x in values]


def _decay_since(block: Block, head: Int32, entry: Int32 | int) -> Float32:
    return ptx.load_shared(decay_address(block, head, entry), Float32)[0]


def _decayed(block: Block, head: Int32, entry: Int32, column: Int32, count: int) -> list[Float32]:
    """A pending entry's corrections, after the gates that follow it."""
    address = block.at("corrections", (entry * block.variant.group + head) * DIM + column)
    return _scaled(ptx.load_shared(address, Float32, count), _decay_since(block, head, entry + 1))


def _plus(products: list[Float32], gram: list[Float32], correction: Float32) -> list[Float32]:
    return [x + dot * correction for x, dot in zip(products, gram, strict=True)]


@cute.jit
def _write_pending(block: Constexpr, head: Int32, state: cute.Tensor, pending: Int32) -> None:
    assign(state, _scaled(elements(state), _decay_since(block, head, 0)))
    for entry in cutlass.range(pending, unroll=1):
        columns = _decayed(block, head, entry, _first_coord(block)[1], 4)
        assign(state, _add_outer(block, elements(state), block.variant.vectors + entry, columns))
    _store_state(block, head, elements(state))


@cute.jit
def _after_pending(
    block: Constexpr, head: Int32, column: Int32, stored: list[Float32], cursor: Cursor
) -> list[Float32]:
    products = cute.make_rmem_tensor(len(stored), Float32)
    applied = cursor.pending - cursor.first
    assign(products, _scaled(stored, _decay_since(block, head, applied)))
    for entry in cutlass.range(applied, cursor.pending, unroll=2):
        gram = block.gram(block.variant.vectors + entry)
        assign(products, _plus(elements(products), gram, *_decayed(block, head, entry, column, 1)))
    return elements(products)


def _recur(
    block: Block, head: Int32, column: Int32, products: list[Float32], cursor: Cursor
) -> tuple[Float32, Float32]:
    """Leave the column's outputs in place of its values, and its corrections in any ring.

    Return the last token's decay, and the correction that goes with its key before the l2norm.
    """
    variant, is_first = block.variant, (block.lane & _distances(block)[-1]) == 0
    for token in range(variant.tokens):
        place = block.at_token("values", head, token, column)
        gates = block.at("gates", 2 * (head * variant.tokens + token))
        decay, beta = ptx.load_shared(gates, Float32, 2)
        key_factor, query_factor = (block.l2norm_factor(2 * token + i) for i in range(2))
        k_state, *products = _scaled(products, decay)
        correction = beta * (ptx.load_shared(place, Float32)[0] - key_factor * k_state)
        gram = block.gram(2 * token)[2 * token + 1 :]
        q_state, *products = _plus(products, gram, correction * key_factor)
        cute.arch.sync_warp()  # a second lane has the same column
        ptx.store_shared(place, [q_state * (query_factor * block.call.scalars.scale)], is_first)
        if variant.ring_size:
            entry = block.in_ring(cursor.first + token, block.value_head(head) * DIM + column)
            ptx.store_global(entry, [correction], is_first & (token < block.count))
    return decay, correction * key_factor


def _write_token(
    block: Block, head: Int32, state: list[Float32], decay: Float32, correction: Float32
) -> None:
    high, low, _ = _distances(block)
    first = block.lane & ~(high | low)
    owners = [first + i // 2 * high + i % 2 * low for i in range(4)]
    columns = [Float32(cute.arch.shuffle_sync(correction, lane)) for lane in owners]
    _store_state(block, head, _add_outer(block, _scaled(state, decay), 0, columns))


@cute.jit
def advance_head(block: Constexpr, head: Int32, fetched: cute.Tensor, cursor: Cursor) -> None:
    """`fetched` holds this head's state, and then the next one's."""
    state = cute.make_rmem_tensor(ELEMENTS, Float32)
    assign(state, ptx.widen_words(elements(fetched), block.variant.dtypes.pool))
    if cutlass.const_expr(block.variant.ring_size > 0):
        if cursor.is_full:
            _write_pending(block, head, state, cursor.pending)
    products, column = _multiply(block, elements(state))
    if cutlass.const_expr(block.variant.ring_size == 0):
        _write_token(block, head, elements(state), *_recur(block, head, column, products, cursor))
    if head + 1 < block.variant.group:
        assign(fetched, fetch_state(block, head + 1))
    else:
        fetched.fill(0)  # or the old state would keep its registers through the writes above
    if cutlass.const_expr(block.variant.ring_size > 0):
        products = _after_pending(block, head, column, products, cursor)
        _recur(block, head, column, products, cursor)
