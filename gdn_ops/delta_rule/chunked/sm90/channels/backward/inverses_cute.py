"""How the prepare kernel keeps each chunk's inverse for the gradients."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops.delta_rule.chunked.sm90.channels.backward.variant import INVERSE_SHAPE
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, Chunk
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call

_BLOCK_BYTES = 4 * BLOCK * BLOCK


class Inverses(NamedTuple):
    """As `launch_gradients` takes them. A lane stores its part of a block's row at once."""

    first: Int64
    max_chunks: Int32

    def of_chunk(self, call: Call, place: Int32, chunk: Chunk) -> "Inverses":
        """Only in a packed batch is a record's place its chunk index."""
        length = call.sizes.length
        sequence = chunk.top // length
        dense = sequence * chunks_of(length) + (chunk.top - sequence * length) // CHUNK
        index = Int64(chunk.head) * self.max_chunks + select(call.at.cu_seqlens != 0, place, dense)
        return self._replace(first=self.first + index * (INVERSE_SHAPE[0] * _BLOCK_BYTES))

    def store(self, thread: ThreadCoords, row: int, column: int, block: list[Float32]) -> None:
        number = row * (row + 1) // 2 + column
        first = self.first + Int64(16 * thread.lane) + number * _BLOCK_BYTES
        for half in range(2):
            entries = block[2 * half :][:2] + block[4 + 2 * half :][:2]
            ptx.store_global(first + half * _BLOCK_BYTES // 2, entries)
