"""How a chunk's q and k reach smem, and how their rows are measured."""

from typing import NamedTuple

import cutlass.cute as cute
import torch
from cutlass import BFloat16, Boolean, Float32, Int32, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row
from gdn_ops._device.cute.gates import inverse_norm
from gdn_ops._device.cute.ptx import asm, mma_sync, pack, select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    SIDE,
    TILE_BYTES,
    TensorMap,
    swizzled_offset,
    tensor_map,
    tma_load,
)
from gdn_ops.delta_rule.chunked.channels.spans_triton import TOP_EXPONENT
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, STEPS, Chunk, only_if
from gdn_ops.delta_rule.chunked.sm90.channels.variant import ChannelVariant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

_TWIN_COSINE = 0.985


class RowMaps(NamedTuple):
    q: TensorMap
    k: TensorMap


def row_maps(variant: ChannelVariant, call: Call) -> RowMaps:
    at, strides, shape = call.at, call.strides, (call.sizes.tokens, call.sizes.key_heads, DIM)
    pairs = ((at.q, strides.q), (at.k, strides.k))
    return RowMaps(*(tensor_map(variant.dtype, first, shape, by) for first, by in pairs))


class Measures(NamedTuple):
    """At the thread's two tokens."""

    query_grows: list[Int32]  # bf16 words, with the powers of two that scale the rows
    key_grows: list[Int32]
    query_factors: list[Float32]
    key_factors: list[Float32]
    own: list[Float32]  # the scaled q . k

    def store(self, thread: ThreadCoords) -> None:
        """Beta must be there. Three of the lanes that have a token store one vector each."""
        cute.arch.sync_warp()
        vector, betas = thread.lane & 3, rows.load_by_token(thread, rows.WEIGHTS)
        cute.arch.sync_warp()
        for half, (query, key, beta) in enumerate(zip(*self[2:4], betas, strict=True)):
            entry = select(vector == 0, query, select(vector == 1, key, key * beta))
            offset = 4 * (vector * CHUNK + first_row(thread) + 8 * half)
            ptx.store_shared(thread.smem + rows.QUERY_FACTORS + offset, [entry], vector < 3)


class Inputs(NamedTuple):
    variant: ChannelVariant
    call: Call
    maps: RowMaps
    full: Int32  # the barrier of q and k

    def request(self, thread: ThreadCoords, chunk: Chunk) -> None:
        """One warp calls this."""
        sizes, full = self.call.sizes, ptx.mbarrier(self.full)
        head = Int32(Uint32(chunk.head * sizes.key_heads) // Uint32(sizes.value_heads))
        ptx.arrive_expect_tx(full, Int32(4 * TILE_BYTES))
        for tensor, matrix in zip(self.maps, (rows.QUERIES, rows.KEYS), strict=True):
            for tile in range(2):
                address = thread.smem + matrix + tile * TILE_BYTES
                tma_load(tensor, (chunk.top, head, tile * SIDE), address, full)

    def wait(self, phase: Int32) -> None:
        cute.arch.mbarrier_wait(ptx.mbarrier(self.full), phase)

    def measure(self, thread: ThreadCoords, chunk: Chunk) -> tuple[Measures, Boolean]:
        """With the measures comes whether the block's keys repeat."""
        only_if(chunk.tokens < CHUNK, lambda: _zero_neighbours(thread, chunk))
        variant, call, lane = self.variant, self.call, thread.lane
        offset = swizzled_offset(lane & 7, lane >> 4) + (lane & 8) * (rows.KEYS // 8)
        by_keys, by_queries = ([[Float32(0.0)] * 4] * 2 for _ in range(2))
        for step in range(STEPS):
            address = rows.at_step(thread, offset, thread.warp, step) + rows.QUERIES
            halves = [ptx.ldmatrix(address + 8 * half * ROW_BYTES) for half in range(2)]
            for piece in (0, 2):
                for half, words in enumerate(halves):
                    q, k = words[piece : piece + 2]
                    by_keys[half] = mma_sync([q, k], [k], by_keys[half], BFloat16)
                    by_queries[half] = mma_sync([q, k], [q], by_queries[half], BFloat16)

        measures, repeats = Measures([], [], [], [], []), Boolean(True)
        for half in range(2):
            repeats &= _has_twins(lane, by_keys[half][2:])
            own = _diagonal(lane, by_keys[half][:2])
            for index, pair in enumerate((by_queries[half][:2], by_keys[half][2:])):
                square = _diagonal(lane, pair)
                grow, shrink = _powers(square)
                factor = shrink * inverse_norm(square) if variant.l2norm_qk else shrink
                measures[index].extend(pack([grow, grow], BFloat16))
                measures[2 + index].append(factor if index else factor * call.scale)
                own *= grow
            measures.own.append(own)
        return measures, repeats


def _zero_neighbours(thread: ThreadCoords, chunk: Chunk) -> None:
    first = BLOCK * thread.warp + (thread.lane >> 3)
    for token in (first + more for more in range(0, BLOCK, 4)):
        address = thread.smem + rows.QUERIES + token * ROW_BYTES + 16 * (thread.lane & 7)
        for tile in range(0, 4 * TILE_BYTES, TILE_BYTES):
            ptx.store_shared(address + tile, [Int32(0)] * 4, token >= chunk.tokens)
    cute.arch.sync_warp()


def _diagonal(lane: Int32, pair: list[Float32]) -> Float32:
    own = select((lane & 4) == 0, *pair)
    return Float32(cute.arch.shuffle_sync(own, (lane & 28) + (lane >> 3)))


def _has_twins(lane: Int32, products: list[Float32]) -> Boolean:
    """Whether eight keys with these products repeat, with a period of up to four."""
    square, is_twin = _diagonal(lane, products), Boolean(False)
    for i, product in enumerate(products):
        column = 2 * (lane & 3) + i
        limit = _TWIN_COSINE**2 * square * Float32(cute.arch.shuffle_sync(square, 4 * column))
        is_twin |= (product * product > limit) & (column != lane >> 2)
    return cute.arch.popc(cute.arch.vote_ballot_sync(is_twin)) >= 8


def _powers(square: Float32) -> tuple[Float32, Float32]:
    """The power of two that brings a row's length to about 2^TOP_EXPONENT, and its inverse."""
    bits = asm("mov.b32 $0, $1;", [Int32], square, pure=True)[0]
    exponent = ((((bits >> 23) & 255) - 127) >> 1) - TOP_EXPONENT.value
    grow, shrink = (ptx.widen((127 + x) << 23, torch.float32) for x in (-exponent, exponent))
    return grow, shrink
