"""Merges the results of a forward pass whose keys were split among several blocks.

It also asserts the indices, while the forward still runs. The forward cannot, since ptxas
serializes the wgmma of a kernel that has a call.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from triton.language.extra.cuda import gdc_wait

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, pdl_options, unit_stride
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import INDICES, Attention
from gdn_ops.attention.assertions_triton import assert_indices

BLOCK_D = 64
_SIZES = ["sequences", "tokens", "capacity", "page_size", "pages", "width"]
_GATE_STRIDES = ["gate_batch_stride", "gate_token_stride", "gate_head_stride"]


@triton.jit
def apply_gate(output: tl.tensor, gate: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """A row with no keys stays zero, whatever its gate holds."""
    return tl.where(lse == -float("inf"), 0.0, output * tl.sigmoid(gate.to(tl.float32)))


@triton.jit(
    debug=True,
    do_not_specialize=["splits", "rows", *_SIZES, *_GATE_STRIDES],
    do_not_specialize_on_alignment=list(INDICES),
)
def merge_kernel(
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    gate: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    cu_seqlens: tl.tensor,
    cu_seqlens_k: tl.tensor,
    key_lengths: tl.tensor,
    key_starts: tl.tensor,
    page_table: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    page_size: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    gate_batch_stride: tl.tensor,
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
    armed: tl.tensor,
) -> None:
    """The first programs of the grid's second axis assert, and the others merge."""
    block = tl.program_id(1) - 1
    if (block < 0) & is_armed(armed):
        indices = (cu_seqlens, cu_seqlens_k, key_lengths, key_starts, page_table)
        assert_indices(indices, (sequences, tokens, capacity, page_size, pages, width))
    if PDL:
        gdc_wait()
    columns, merges = block * BLOCK_D + tl.arange(0, BLOCK_D), (splits > 1) & (block >= 0)
    for row in range(tl.program_id(0), tl.where(merges, rows, 0), tl.num_programs(0)):
        head, token, batch = row % HEADS, row // HEADS % tokens, row // HEADS // tokens
        lse_index = (batch * HEADS + head) * tokens + token
        row_max, row_sum = -float("inf"), 0.0
        acc = tl.zeros([BLOCK_D], tl.float32)
        for first in range(0, splits, SPLITS):
            split = (first + tl.arange(0, SPLITS)).to(tl.int64)
            lses = tl.load(partial_lse + split * rows + lse_index, split < splits, -float("inf"))
            offsets = (split[:, None] * rows + row) * HEAD_DIM + columns
            inside = (split[:, None] < splits) & (columns < HEAD_DIM)
            outputs = tl.load(partial_outputs + offsets, inside, 0.0)
            new_max = tl.maximum(row_max, tl.max(lses))
            safe_max = tl.where(new_max == -float("inf"), 0.0, new_max)
            probs, rescale = tl.exp(lses - safe_max), tl.exp(row_max - safe_max)
            acc = acc * rescale + tl.sum(outputs * probs[:, None], 0)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs)
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        acc, row_lse = acc / row_sum, row_max + tl.log(row_sum)
        if gate is not None:
            units = tl.cast(batch, tl.int64) * gate_batch_stride
            units += tl.cast(token, tl.int64) * gate_token_stride
            units += tl.cast(head, tl.int64) * gate_head_stride
            gates = tl.load(gate + units * STRIDE_UNIT + columns, columns < HEAD_DIM)
            acc = apply_gate(acc, gates, row_lse)
        tl.store(output + tl.cast(row, tl.int64) * HEAD_DIM + columns, acc, columns < HEAD_DIM)
        tl.store(lse + lse_index, row_lse, block == 0)


def unit_strides(x: Tensor | None) -> list[int]:
    return [0 if x is None else unit_stride(x, dim) for dim in range(3)]


def launch_merge(
    call: Attention,
    partials: Sequence[Tensor],
    splits: int | torch.SymInt,
    outputs: tuple[Tensor, Tensor],
    gpu: Gpu,
    launch: Launch,
) -> None:
    """`partials` hold `splits` fp32 copies of each of `outputs`. One split leaves those alone."""
    batch, tokens, heads, dim = outputs[0].shape
    rows, indices = batch * tokens * heads, [getattr(call, name) for name in INDICES]
    grid = (torch.sym_min(rows, 4 * gpu.sm_count), 1 + cdiv(int(dim), BLOCK_D))
    if statically_known_true(splits == 1):
        if all(x is None for x in indices):
            return
        grid = (torch.sym_min(call.sequences, 4 * gpu.sm_count), 1)
    pages, page_size = call.k.shape[:2]
    width = 1 if call.page_table is None else call.page_table.shape[1]
    launch.triton(
        merge_kernel,
        grid,
        *partials,
        call.gate,
        *outputs,
        *indices,
        splits,
        rows,
        *(call.sequences, tokens, call.capacity, page_size, pages, width),
        *unit_strides(call.gate),
        HEADS=int(heads),
        HEAD_DIM=int(dim),
        SPLITS=32,
        BLOCK_D=BLOCK_D,
        **pdl_options(call.q),
    )
