"""The cumsum of the gates within each chunk, and its gradient."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.gates import LOWEST_GATE
from gdn_ops._device.triton.sequences import Sequences, unowned_rows
from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops.delta_rule.wy.arguments import (
    GateCumsum,
)
from gdn_ops.delta_rule.wy.layout import has_no_tokens
from gdn_ops.delta_rule.wy.tiles_triton import find_chunk


@triton.jit(
    do_not_specialize=["sequences", "length"],
    do_not_specialize_on_alignment=["g", "d_sums", "cu_seqlens"],
)
def gate_cumsum_kernel(
    g: tl.tensor,
    d_sums: tl.tensor,
    result: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Writes the sums, or the gradient of g if given `d_sums`."""
    blocks: tl.constexpr = (HEADS + BLOCK - 1) // BLOCK
    batch, token, block, count = find_chunk(cu_seqlens, sequences, length, blocks, CHUNK)
    heads = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    if cu_seqlens is not None:
        chunk_index = tl.program_id(0) // blocks
        rows, unowned, _ = unowned_rows(cu_seqlens, chunk_index, sequences, length, CHUNK)
        tl.store(result + rows[:, None] * HEADS + heads, 0.0, unowned[:, None] & (heads < HEADS))

    steps = tl.arange(0, CHUNK)[:, None]
    offsets = (batch * length + token + steps) * HEADS + heads
    valid = (steps < count) & (heads < HEADS)
    gates = tl.load(g + offsets, valid, 0.0).to(tl.float32)
    if d_sums is None:
        value = tl.cumsum(tl.where(gates < LOWEST_GATE, LOWEST_GATE, gates), 0)
    else:
        later = tl.cumsum(tl.load(d_sums + offsets, valid, 0.0), 0, reverse=True)
        value = tl.where(gates < LOWEST_GATE, 0.0, later)
    tl.store(result + offsets, value, valid)


def launch_gate_cumsum(call: GateCumsum, d_sums: Tensor | None, result: Tensor) -> Tensor:
    """Fill `result` with the sums, or with the gradient of g if given `d_sums`."""
    g, chunk_size = call.g, int(call.chunk_size)
    sequences, heads = Sequences.of(g, call.cu_seqlens, asserts=d_sums is None), int(g.shape[2])
    if has_no_tokens(sequences) or heads == 0:
        return result.zero_()
    block = min(next_power_of_2(heads), 16)
    wrap_triton(gate_cumsum_kernel)[(sequences.max_chunks(chunk_size) * cdiv(heads, block),)](
        g.contiguous(),
        None if d_sums is None else d_sums.contiguous(),
        result,
        *sequences,
        HEADS=heads,
        BLOCK=block,
        CHUNK=chunk_size,
    )
    return result
