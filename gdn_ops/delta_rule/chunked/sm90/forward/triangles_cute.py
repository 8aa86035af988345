"""A chunk's `inverse` and `scores`, as `gdn_ops.delta_rule.chunked.prepare_triton` defines them."""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float16, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row
from gdn_ops._device.cute.ptx import Parts, asm, pack, select, split, unpack
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import elements, make_accumulator, swizzled_offset, wgmma
from gdn_ops.delta_rule.chunked import prepare_triton
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.inverse_cute import block_address, substitute
from gdn_ops.delta_rule.chunked.sm90.forward.variant import Variant

_BOTH_SIGNS = -0x7FFF8000  # of a word


def mma_with_keys(
    variant: Variant, thread: ThreadCoords, iteration: Int32, a: Int32
) -> cute.Tensor:
    """Issue `a @ k.T`; the caller waits. A producer has registers for one accumulator."""
    acc, dtype = make_accumulator(), ptx.ELEMENT_TYPES[variant.dtype]
    warpgroup.fence()
    wgmma(acc, ptx.opaque(a), ptx.opaque(smem.keys(thread, iteration)), dtype, columns=variant.K)
    warpgroup.commit_group()
    return acc


class Triangle:
    """Waits for an MMA, and decays and masks it. One part serves only where no beta is negative."""

    def __init__(
        self, thread: ThreadCoords, iteration: Int32, acc: cute.Tensor, rows: int, parts: int
    ) -> None:
        self.thread, self.acc, self.parts = thread, acc, parts
        self.vector = functools.cache(functools.partial(smem.load_vector, thread, iteration))
        own = smem.token_offset(first_row(thread)) + smem.vectors(thread, iteration)
        self.rows = [ptx.load_shared(own + rows + 8 * half, Float32)[0] for half in range(2)]
        # With tensor cores at work a load takes 100 cycles. Two parts have no room to load ahead.
        for block in range(4 if parts == 1 else 0):
            self.vector(smem.COLUMN_EXPONENT, block)
        warpgroup.wait_group(0)

    def words(self, block: int, dtype: Any, signs: Int32) -> Parts:
        """`signs` has the bits to flip in each word."""
        columns = self.vector(smem.COLUMN_EXPONENT, block)
        weights = [ptx.exp2(self.rows[i // 2 % 2] - columns[i // 4 * 2 + i % 2]) for i in range(8)]
        if self.parts > 1:
            gains = self.vector(smem.CARRY_GAIN, block)
            weights = [_with_sign(x, gains[i // 4 * 2 + i % 2]) for i, x in enumerate(weights)]
        products = elements(self.acc, 8 * block, 8)
        entries = [x * weight for x, weight in zip(products, weights, strict=True)]
        masks = [_causal_mask(self.thread, 2 * block + i // 2 - i % 2) for i in range(4)]
        return [
            [(word ^ signs) & mask for word, mask in zip(part, masks, strict=True)]
            for part in split(entries, dtype, self.parts)
        ]


def _with_sign(x: Float32, sign: Float32) -> Float32:
    return asm("copysign.f32 $0, $1, $2;", [Float32], sign, x, pure=True)[0]


def _causal_mask(thread: ThreadCoords, eights: int) -> Int32:
    """For the word that lies this many 8 columns right of the thread's first, in its first row."""
    beyond = 16 * (2 * (thread.lane & 3) + 1 - 16 * thread.warp - (thread.lane >> 2))
    shift = cutlass.max(beyond + 16 * 8 * eights, Int32(0))
    return asm("shr.u32 $0, $1, $2;", [Int32], Int32(-1), Int32(shift), pure=True)[0]


def _store_block(thread: ThreadCoords, tiles: list[Int32], block: int, parts: Parts) -> None:
    offset = swizzled_offset(16 * thread.warp + (thread.lane & 15), 2 * block + (thread.lane >> 4))
    for tile, words in zip(tiles, parts, strict=False):
        ptx.stmatrix(tile + offset, words)


def store_lower(thread: ThreadCoords, iteration: Int32, acc: cute.Tensor, parts: int) -> None:
    """Wait for `k k.T` and store the matrix to invert."""
    lower = Triangle(thread, iteration, acc, smem.KEY_EXPONENT, parts)
    for block in reversed(range(4)):
        column = cutlass.min(thread.warp, block)  # the diagonal block overwrites those to its right
        words = lower.words(block, Float16, Int32(_BOTH_SIGNS))
        for triangle, part in zip(smem.lower(thread, iteration), words, strict=False):
            ptx.stmatrix(block_address(thread, triangle, thread.warp, column), part)


def store_scores(
    thread: ThreadCoords, iteration: Int32, acc: cute.Tensor, scale: Float32, dtype: Any, parts: int
) -> None:
    """Wait for `q k.T`, and store it decayed and masked."""
    scores = Triangle(thread, iteration, acc, smem.QUERY_EXPONENT, parts)
    signs = select(scale < 0.0, Int32(_BOTH_SIGNS), 0)
    for block in range(4):
        tiles = smem.scores(thread, iteration)
        _store_block(thread, tiles, block, scores.words(block, dtype, signs))


def _dithered(thread: ThreadCoords, entries: list[Float32]) -> list[Int32]:
    """As `gdn_ops.delta_rule.chunked.prepare_triton.dithered`."""
    step, row = prepare_triton.DITHER_STEP.value, first_row(thread)
    offsets = [((row + 8 * half) * step + 0x8000) & 0xFFFF for half in range(2)]
    text = "{.reg .b32 l, h; mov.b32 l, $1; mov.b32 h, $2; add.s32 l, l, $3; add.s32 h, h, $3; "
    text += "prmt.b32 $0, l, h, 0x7632;}"
    return [
        asm(text, [Int32], *entries[2 * i : 2 * i + 2], offsets[i % 2], pure=True)[0]
        for i in range(len(entries) // 2)
    ]


def _add_up_squares(squares: list[Int32]) -> Int32:
    """Over the warp, in sixteenths: it adds up integers in one instruction."""
    a, b, c, d = unpack(squares, Float16)
    own = Int32(cute.arch.fmin(a + b + c + d, 1e4) * 16.0)
    return asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], own)[0]


def _store_row(thread: ThreadCoords, iteration: Int32, dtype: Any, parts: int, row: int) -> Int32:
    """Return the sum of its squares. The last row's leaves out the corner, not to wait for it."""
    tiles, squares, total = smem.inverse(thread, iteration), [Int32(0)] * 2, Int32(0)
    for block in range(row + 1, 4):
        _store_block(thread, tiles, block, [[Int32(0)] * 4] * parts)
    for block, entries in substitute(thread, smem.lower(thread, iteration)[:parts], row):
        dithers = parts == 1 and dtype is not Float16
        words = [_dithered(thread, entries)] if dithers else split(entries, dtype, parts)
        _store_block(thread, tiles, block, words)
        if parts == 1 and row - block < 3:
            for i, word in enumerate(pack(entries, Float16)):
                text = "fma.rn.f16x2 $0, $1, $1, $2;"
                squares[i % 2] = asm(text, [Int32], word, squares[i % 2], pure=True)[0]
            total = _add_up_squares(squares) if block == max(row - 2, 0) else total
    return total


@cute.jit
def store_inverse(
    thread: ThreadCoords, iteration: Int32, dtype: Constexpr, parts: Constexpr
) -> Boolean:
    """Every warp must have inverted its diagonal block. Return whether its rows are too large.

    Each row has its own code. The first is the shortest, which leaves its warp time to drive TMA.
    """
    squares = Int32(0)
    # Without the votes, ptxas would take the warp's lanes to part here, and spill registers.
    if cute.arch.vote_any_sync(thread.warp == 3):
        squares = _store_row(thread, iteration, dtype, parts, 3)
    elif cute.arch.vote_any_sync(thread.warp == 2):
        squares = _store_row(thread, iteration, dtype, parts, 2)
    elif cute.arch.vote_any_sync(thread.warp == 1):
        squares = _store_row(thread, iteration, dtype, parts, 1)
    else:
        squares = _store_row(thread, iteration, dtype, parts, 0)
    return squares > int(16 * prepare_triton.INVERSE_LIMIT.value)
