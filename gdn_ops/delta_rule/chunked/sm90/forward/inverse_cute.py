"""The inverse of I - N, for a strictly lower triangular N of 4 x 4 blocks of 16 rows.

Warp w owns row w of the blocks. It inverts its diagonal block by doubling, as
`_device.triton.triangular` does, and after one barrier finds its row by substitution. That is at
most 24 warp-level MMAs of 16 x 8 x 16, where doubling whole tiles takes 320.

Operands are fp16, as lists of one part or two. In smem a block is its four 8 x 8 matrices, in the
order of an A operand: top left, bottom left, top right, bottom right.
"""

import functools
from collections.abc import Callable, Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Float16, Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import Parts, select, split, unpack
from gdn_ops._device.cute.threads import WARPS, ThreadCoords, run_if
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import BLOCK_BYTES


def block_address(
    thread: ThreadCoords, triangle: Int32, row: Int32 | int, column: Int32 | int
) -> Int32:
    return triangle + (((row * (row + 1)) >> 1) + column) * BLOCK_BYTES + 16 * thread.lane


def _mma(a: Parts, b: Parts, acc: list[Float32]) -> list[Float32]:
    for i, j in ptx.part_pairs(len(a)):
        acc = ptx.mma_sync(a[i], b[j], acc, Float16)
    return acc


def _mma_pairs(a: list[Float32], b: Parts, acc: list[Float32]) -> list[Float32]:
    """Two 8 x 8 products at once, as one MMA with a block-diagonal A operand."""
    zero = Int32(0)
    return _mma([[x, zero, zero, y] for x, y in split(a, Float16, len(b))], b, acc)


def _as_b_operand(pair: list[Float32], parts: int) -> Parts:
    return [[ptx.movmatrix(word) for word in part] for part in split(pair, Float16, parts)]


def _identity(lane: Int32) -> list[Float32]:
    """The thread's two entries of an 8 x 8 one."""
    return [select(lane >> 2 == 2 * (lane & 3) + i, Float32(1.0), 0.0) for i in range(2)]


def invert_diagonal_block(thread: ThreadCoords, triangles: list[Int32]) -> None:
    """Replace the warp's own block of N by that of the inverse. Its diagonal is not read."""
    lane, parts, zeros = thread.lane, len(triangles), [Float32(0.0)] * 4
    addresses = [block_address(thread, x, thread.warp, thread.warp) for x in triangles]
    cute.arch.sync_warp()
    block = [unpack(ptx.ldmatrix(address)[::3], Float16) for address in addresses]
    joins = [ptx.ldmatrix(address, transposed=True) for address in addresses]

    distance = (lane >> 3) ^ (lane & 3)  # of the thread's 2 x 2 block from the diagonal
    one, is_below = _identity(lane), (distance == 0) & ((lane & 4) != 0)
    below = [sum((part[i] for part in block[1:]), block[0][i]) for i in (0, 2)]
    pair = [x for entry in below for x in (select(is_below, entry, one[0]), one[1])]
    for level in range(2):
        chosen = [[select(distance >> level == 1, x, 0) for x in part[::3]] for part in joins]
        step = _mma_pairs(pair, chosen, zeros)
        pair = _mma_pairs(step, _as_b_operand(pair, parts), pair)

    step = _mma_pairs(pair[2:] + zeros[:2], [[part[1], Int32(0)] for part in joins], zeros)
    first = [[word, Int32(0)] for (word,) in _as_b_operand(pair[:2], parts)]
    corner = _mma_pairs(step[:2] + zeros[:2], first, zeros)[:2]
    inverse = split(pair[:2] + corner + zeros[:2] + pair[2:], Float16, parts)
    cute.arch.sync_warp()
    for address, words in zip(addresses, inverse, strict=True):
        ptx.stmatrix(address, words)


def substitute(
    thread: ThreadCoords, triangles: list[Int32], row: int
) -> Iterator[tuple[int, list[Float32]]]:
    """The blocks of a row of the inverse X, with their columns, from the diagonal to the left.

    With D the inverted diagonal blocks, `X[w, j] = (sum over m > j of X[w, m] N[m, j]) D[j]`.
    """

    @functools.cache
    def load(row: int, column: int) -> Parts:
        return [ptx.ldmatrix(block_address(thread, x, row, column), True) for x in triangles]

    def load_column(column: int) -> None:
        if len(triangles) == 1 and column >= 0:  # there are registers to load it ahead
            for below in range(row, column - 1, -1):
                load(below, column)

    def times_block(a: Parts, row: int, column: int, acc: list[Float32]) -> list[Float32]:
        b = load(row, column)
        left = _mma(a, [part[:2] for part in b], acc[:4])
        return left + _mma(a, [part[2:] for part in b], acc[4:])

    zeros = [Float32(0.0)] * 8
    found = {row: [ptx.ldmatrix(block_address(thread, x, row, row)) for x in triangles]}
    load_column(row - 1)
    parts = [unpack(words, Float16) for words in found[row]]
    latest = row, [sum(entries[1:], entries[0]) for entries in zip(*parts, strict=True)]
    for column in reversed(range(row)):
        load_column(column - 1)
        acc = zeros
        for middle, block in found.items():
            acc = times_block(block, middle, column, acc)
        yield latest  # the caller stores it while those MMAs run
        acc = times_block(split(acc, Float16, len(triangles)), column, column, zeros)
        found[column], latest = split(acc, Float16, len(triangles)), (column, acc)
    yield latest


def substitute_in_turn(
    thread: ThreadCoords, triangles: list[Int32], store: Callable[[int, list[Float32], Parts], None]
) -> None:
    """As `substitute`, in less code: all warps run the last row's, and stop at the first column.

    `store` gets a block's distance from the diagonal, its entries, and those as an operand.
    """
    parts, zeros = len(triangles), [Float32(0.0)] * 8

    def load_column(distance: int) -> Callable[[int], Parts]:
        """By the rows below the diagonal. A warp that has no such column loads the first."""
        column = Int32(cutlass.max(thread.warp - distance, Int32(0)))
        first = [block_address(thread, x, column, column) for x in triangles]

        @functools.cache
        def load(below: int) -> Parts:
            offset = (below * column + below * (below + 1) // 2) * BLOCK_BYTES
            return [ptx.ldmatrix(x + offset, True) for x in first]

        for below in range(distance, -1, -1) if parts == 1 else ():  # two parts have no room
            load(below)
        return load

    def times_block(a: Parts, b: Parts, acc: list[Float32]) -> list[Float32]:
        left = _mma(a, [part[:2] for part in b], acc[:4])
        return left + _mma(a, [part[2:] for part in b], acc[4:])

    def store_and_go_on(found: list[Parts], entries: list[Float32]) -> None:
        distance = len(found)
        if distance < WARPS:
            load = load_column(distance)
        store(distance - 1, entries, found[-1])

        def find_next() -> None:
            acc = zeros
            for index, block in enumerate(found):
                acc = times_block(block, load(distance - index), acc)
            acc = times_block(split(acc, Float16, parts), load(0), zeros)
            store_and_go_on([*found, split(acc, Float16, parts)], acc)

        if distance < WARPS:
            run_if(thread.warp >= distance, find_next)

    diagonal = [ptx.ldmatrix(block_address(thread, x, thread.warp, thread.warp)) for x in triangles]
    both = zip(*(unpack(words, Float16) for words in diagonal), strict=True)
    store_and_go_on([diagonal], [sum(entries[1:], entries[0]) for entries in both])
