"""The portable forward pass: flash attention over rows that pack a KV head's query heads.

A program takes a tile of such rows and one split of the keys that they see. Among packed queries,
the rows before the first sequence and after the last count as two more sequences, with no keys.
Sequence n of those N + 2 owns the tiles from `start * GROUP // BLOCK_M + n`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._device.triton.sequences import Sequences, clamp_cu_seqlen
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import Attention
from gdn_ops.attention.layout import kernel_layout
from gdn_ops.attention.merge_triton import apply_gate, launch_merge, unit_strides

SHORTEST_SPLIT = 256  # keys
_NUMBERS = ["sequences", "batch", "tokens", "key_rows", "key_tokens", "pages", "tiles", "splits"]
_STRIDES = [f"{x}_{dim}_stride" for x in (*"qkv", "gate") for dim in ("batch", "token", "head")]


@triton.jit
def clamped(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return clamp_cu_seqlen(x, 0, high).to(tl.int32)


@triton.jit
def padded_cu_seqlen(
    cu_seqlens: tl.tensor, n: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """Entry n of `[0, *cu_seqlens, tokens]`."""
    offset = tl.load(cu_seqlens + n - 1, (n > 0) & (n <= sequences + 1), other=0)
    return tl.where(n > sequences + 1, tokens, clamped(offset, tokens))


@triton.jit
def locate_packed_tile(
    cu_seqlens: tl.tensor,
    tile: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence (from -1 to N), its first token, its queries and the tile's number in it."""
    n, beyond = 0, tl.cast(sequences + 2, tl.int32)
    while beyond - n > 1:
        middle = (n + beyond) // 2
        offset = padded_cu_seqlen(cu_seqlens, middle, sequences, tokens)
        reached = offset * GROUP // BLOCK_M + middle <= tile
        n, beyond = tl.where(reached, middle, n), tl.where(reached, beyond, middle)
    start = padded_cu_seqlen(cu_seqlens, n, sequences, tokens)
    end = padded_cu_seqlen(cu_seqlens, n + 1, sequences, tokens)
    return n - 1, start, end - start, tile - start * GROUP // BLOCK_M - n


@triton.jit(
    do_not_specialize=_NUMBERS + _STRIDES,
    do_not_specialize_on_alignment=["cu_seqlens", "key_starts", "key_ends", "page_table"],
)
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gate: tl.tensor,
    cu_seqlens: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    page_table: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    key_rows: tl.tensor,
    key_tokens: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    q_batch_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    gate_batch_stride: tl.tensor,
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    CAUSAL: tl.constexpr,
    PACKED_KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest tiles first
    kv_head, split = (program % KV_HEADS).to(tl.int64), program // KV_HEADS % splits
    tile, entry = program // KV_HEADS // splits % tiles, program // KV_HEADS // splits // tiles
    if cu_seqlens is None:
        sequence, start, seqlen_q = entry, 0, tokens
    else:
        sequence, start, seqlen_q, tile = locate_packed_tile(
            cu_seqlens, tile, sequences, tokens, GROUP, BLOCK_M
        )
    if tile * BLOCK_M >= seqlen_q * GROUP:
        return

    is_real = (sequence >= 0) & (sequence < sequences)
    first_key, end_key = 0, tl.cast(key_tokens * pages, tl.int32)
    if key_starts is not None:
        first_key = clamped(tl.load(key_starts + sequence, is_real, other=0), end_key)
    if key_ends is not None:
        end_key = clamped(tl.load(key_ends + sequence + PACKED_KEYS, is_real, other=0), end_key)
    seqlen_k = tl.where(is_real, tl.maximum(end_key - first_key, 0), 0)
    reach = seqlen_k - seqlen_q + 1 if CAUSAL else seqlen_k  # how many keys the first query sees

    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    seen = clamped(rows // GROUP + reach, seqlen_k)
    seen_by_any = clamped((tile * BLOCK_M + BLOCK_M - 1) // GROUP + reach, seqlen_k)
    seen_by_all = clamped(tile * BLOCK_M // GROUP + reach, seqlen_k)
    split_keys = (seen_by_any + splits * BLOCK_N - 1) // (splits * BLOCK_N) * BLOCK_N
    end = tl.minimum(split * split_keys + split_keys, seen_by_any)

    columns = tl.arange(0, BLOCK_D)
    is_row = rows < seqlen_q * GROUP
    inside = is_row[:, None] & (columns < HEAD_DIM)
    entry, token = tl.cast(entry, tl.int64), (start + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    units = entry * q_batch_stride + token * q_token_stride + head * q_head_stride
    query = tl.load(q + units[:, None] * STRIDE_UNIT + columns, inside, other=0.0)

    scale = tl.cast(scale, tl.float32) * LOG2_E
    row_max = tl.full([BLOCK_M], -float("inf"), tl.float32)
    row_sum, acc = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for first in range(split * split_keys, end, BLOCK_N):
        positions = first + tl.arange(0, BLOCK_N)
        is_key = positions < seqlen_k
        if page_table is not None:
            table = page_table + tl.cast(sequence, tl.int64) * pages
            key_row = clamped(tl.load(table + positions // key_tokens, is_key, 0), key_rows - 1)
            key_row, key_token = key_row.to(tl.int64), (positions % key_tokens).to(tl.int64)
        else:
            key_row = 0 if PACKED_KEYS else tl.cast(sequence, tl.int64)
            key_token = (first_key + positions).to(tl.int64)
        present = is_key[:, None] & (columns < HEAD_DIM)
        k_units = key_row * k_batch_stride + key_token * k_token_stride + kv_head * k_head_stride
        keys = tl.load(k + k_units[:, None] * STRIDE_UNIT + columns, present, other=0.0)
        scores = tl.dot(query, keys.T)
        if first + BLOCK_N > seen_by_all:
            scores = tl.where(positions < seen[:, None], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        safe_max = tl.where(new_max == -float("inf"), 0.0, new_max)
        probs, rescale = tl.exp2(scores * scale - safe_max[:, None]), tl.exp2(row_max - safe_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        v_units = key_row * v_batch_stride + key_token * v_token_stride + kv_head * v_head_stride
        values = tl.load(v + v_units[:, None] * STRIDE_UNIT + columns, present, other=0.0)
        acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None])

    row_sum, has_no_keys = tl.where(row_sum == 0, 1.0, row_sum), row_sum == 0
    acc = tl.where(has_no_keys[:, None], 0.0, acc * (1.0 / row_sum)[:, None])
    row_lse = (row_max + tl.log2(row_sum)) / LOG2_E
    entry_of_split = split * batch + entry
    output_rows = (entry_of_split * tokens + token) * (KV_HEADS * GROUP) + head
    offsets = output_rows[:, None] * HEAD_DIM + columns
    lse_offsets = (entry_of_split * (KV_HEADS * GROUP) + head) * tokens + token
    # torch looks for a kernel's writes with its integers as constants. The cast keeps both arms.
    if tl.cast(splits, tl.int32) > 1:
        tl.store(partial_outputs + offsets, acc, inside)
        tl.store(partial_lse + lse_offsets, row_lse, is_row)
    else:
        if gate is not None:
            units = entry * gate_batch_stride + token * gate_token_stride + head * gate_head_stride
            gates = tl.load(gate + units[:, None] * STRIDE_UNIT + columns, inside, other=0.0)
            acc = apply_gate(acc, gates, row_lse[:, None])
        tl.store(output + offsets, acc, inside)
        tl.store(lse + lse_offsets, row_lse, is_row)


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def choose_tiling(call: Attention, gpu: Gpu) -> Tiling:
    is_wide, is_roomy = int(call.q.shape[3]) > 128, gpu.shared_memory > 200 * 1024
    if call.cu_seqlens is None and statically_known_true(call.q.shape[1] == 1):
        return Tiling(16, 32 if is_wide else 64, 4, 3 if is_roomy else 2)
    if gpu.arch == 90:
        return Tiling(128, 64, 8, 2 if is_wide else 3)
    return Tiling(64, 32 if is_wide else 64, 4, 2)


def launch_forward(call: Attention, gpu: Gpu, launch: Launch) -> tuple[Tensor, Tensor]:
    """No step depends on a token count, so one traced graph serves prefill and decode alike."""
    call, tiling, outputs = kernel_layout(call), choose_tiling(call, gpu), call.new_outputs(launch)
    q, k, v, gate = call.q, call.k, call.v, call.gate
    (batch, tokens), kv_heads, dim = q.shape[:2], int(k.shape[2]), int(q.shape[3])
    if call.cu_seqlens is None:
        tiles = cdiv(tokens * call.group, tiling.rows)
    else:
        tiles = tokens * call.group // tiling.rows + call.sequences + 2
    programs, room = batch * tiles * kv_heads, 2 * gpu.sm_count
    splits = torch.sym_max(torch.sym_min(room // programs, call.capacity // SHORTEST_SPLIT), 1)
    partials = [launch.empty(q, (room * tiling.rows * n,), torch.float32) for n in (dim, 1)]
    cu_seqlens_k = call.key_cu_seqlens
    launch.triton(
        attention_kernel,
        (programs * splits,),
        q,
        k,
        v,
        gate,
        Sequences.of(q, call.cu_seqlens).cu_seqlens,
        call.key_starts if cu_seqlens_k is None else cu_seqlens_k,
        call.key_lengths if cu_seqlens_k is None else cu_seqlens_k,
        call.page_table,
        *outputs,
        *partials,
        float(call.score_scale),
        call.sequences,
        batch,
        tokens,
        *k.shape[:2],
        1 if call.page_table is None else call.page_table.shape[1],
        tiles,
        splits,
        *(stride for x in (q, k, v, gate) for stride in unit_strides(x)),
        CAUSAL=call.causal,
        PACKED_KEYS=int(cu_seqlens_k is not None),
        KV_HEADS=kv_heads,
        GROUP=call.group,
        HEAD_DIM=dim,
        BLOCK_D=next_power_of_2(dim),
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    launch_merge(call, partials, splits, outputs, gpu, launch)
    return outputs
