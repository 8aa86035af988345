"""How the prepare kernel keeps each chunk's inverse for the gradients."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, Chunk
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call


class Inverses(NamedTuple):
    """As `Saved.inverses`."""

    first: Int64
    max_chunks: Int32

    def of_chunk(self, call: Call, place: Int32, chunk: Chunk) -> "Inverses":
        """Only in a packed batch is a record's place its chunk index."""
        length = call.sizes.length
        sequence = chunk.top // length
        dense = sequence * chunks_of(length) + (chunk.top - sequence * length) // CHUNK
        index = Int64(chunk.head) * self.max_chunks + select(call.at.cu_seqlens != 0, place, dense)
        return self._replace(first=self.first + index * (4 * CHUNK * CHUNK))

    def store(self, thread: ThreadCoords, row: int, column: int, block: list[Float32]) -> None:
        """One of the first inverse's blocks. With that on the diagonal go the zeros beside it."""
        first = self.first + Int64(4 * (2 * (thread.lane & 3) * CHUNK + (thread.lane >> 2)))
        for i, entry in enumerate(block):
            offset = (
                (BLOCK * column + 8 * (i // 4) + i % 2) * CHUNK + BLOCK * row + 8 * (i // 2 % 2)
            )
            ptx.store_global(first + 4 * offset, [entry])
        first = self.first + Int64(4 * ((thread.lane >> 2) * CHUNK + 4 * (thread.lane & 3)))
        if row == column:
            for top in range(BLOCK * (row + 1), BLOCK * WARPS, 8):
                ptx.store_global(first + 4 * (top * CHUNK + BLOCK * row), [Float32(0.0)] * 4)
