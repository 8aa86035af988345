"""Splits the sums of dk and dv among blocks, and completes them.

The parts are added in a fixed order, and the keys of no sequence get zeros.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gdn_ops._device.triton.sequences import clamp_cu_seqlen
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import Attention, Gradients
from gdn_ops.attention.backward.prepare_triton import BLOCK_ELEMENTS

SHORTEST_SPLIT = 512  # packed rows


@triton.jit(
    do_not_specialize=["sequences", "key_rows", "capacity", "splits"],
    do_not_specialize_on_alignment=["starts", "ends"],
)
def finish_keys_kernel(
    starts: tl.tensor,
    ends: tl.tensor,
    partials: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    sequences: tl.tensor,
    key_rows: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    PACKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(capacity * KV_HEADS, ROWS)
    entry = (tl.program_id(0) // blocks).to(tl.int64)
    rows, columns = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_D)
    start, end = 0, capacity
    if starts is not None:
        start = tl.load(starts + entry)
    if ends is not None:
        end = clamp_cu_seqlen(tl.load(ends + (sequences if PACKED else entry)), 0, capacity)
    token = (rows // KV_HEADS)[:, None]
    inside, is_unused = (token < capacity) & (columns < HEAD_DIM), (token < start) | (token >= end)
    dense = (entry * capacity * KV_HEADS + rows)[:, None] * HEAD_DIM + columns
    k_sum, v_sum = tl.zeros([ROWS, BLOCK_D], tl.float32), tl.zeros([ROWS, BLOCK_D], tl.float32)
    if tl.cast(splits, tl.int32) == 1:
        inside &= is_unused
    else:
        size = tl.cast(key_rows, tl.int64) * capacity * (KV_HEADS * HEAD_DIM)
        for split in range(splits):
            k_sum += tl.load(partials + size * split + dense, inside & ~is_unused, 0.0)
            v_sum += tl.load(partials + size * (splits + split) + dense, inside & ~is_unused, 0.0)
    tl.store(d_k + dense, k_sum, inside)
    tl.store(d_v + dense, v_sum, inside)


def choose_splits(call: Attention, block_keys: int, has_query_blocks: bool, gpu: Gpu) -> Any:
    """So many that the longest block of keys takes little more than an SM's share of all work."""
    (key_rows, capacity, kv_heads, _), (batch, tokens) = call.k.shape, call.q.shape[:2]
    blocks = kv_heads * cdiv(key_rows * capacity, block_keys)
    # In eighths of the longest block. It has four MMAs, and a block of queries three.
    work = blocks * (7 if has_query_blocks else 4) * (1 if call.causal else 2)
    wanted = (40 * gpu.sm_count // work + 4) // 5  # rounded up from a fifth on
    most = batch * tokens * call.group // (call.sequences * SHORTEST_SPLIT)
    return torch.sym_max(torch.sym_min(wanted, most), 1)


def new_partials(k: Tensor, splits: Any, launch: Launch) -> Tensor:
    """Room for fp32 `[2, splits, *k.shape]`, of dk and of dv. One split needs none."""
    copies = torch.sym_min(splits, 2 * (splits - 1))
    return launch.empty(k, (2 * copies * k.numel() + 2,), torch.float32)


def finish_keys(
    call: Attention, gradients: Gradients, partials: Tensor, splits: Any, launch: Launch
) -> None:
    packed = call.key_cu_seqlens
    if statically_known_true(splits == 1) and packed is None and not call.has_cache:
        return
    key_rows, capacity, kv_heads, dim = call.k.shape
    rows = BLOCK_ELEMENTS // next_power_of_2(dim)
    launch.triton(
        finish_keys_kernel,
        (key_rows * cdiv(capacity * int(kv_heads), rows),),
        call.key_starts if packed is None else packed,
        call.key_lengths if packed is None else packed,
        partials,
        gradients.k,
        gradients.v,
        call.sequences,
        key_rows,
        capacity,
        splits,
        PACKED=packed is not None,
        KV_HEADS=int(kv_heads),
        HEAD_DIM=int(dim),
        BLOCK_D=next_power_of_2(dim),
        ROWS=rows,
    )
