"""The portable forward pass: flash attention over rows that pack a KV head's query heads.

A program takes a tile of such rows and a share of the keys that they see. Among packed queries,
the rows before the first sequence and after the last count as two more sequences, with no keys.
Sequence n of those N + 2 owns the tiles from `start * GROUP // ROWS + n`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.library import wrap_triton

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2
from gdn_ops.attention.arguments import Attention
from gdn_ops.attention.layout import kernel_layout
from gdn_ops.attention.merge_triton import gated, launch_merge, unit_strides

SHORTEST_SPLIT = 256  # keys
_NUMBERS = ["sequences", "batch", "tokens", "key_rows", "key_tokens", "pages", "tiles", "splits"]
_STRIDES = [f"{x}_{dim}" for x in ("q", "k", "v", "gate") for dim in ("batch", "token", "head")]


@triton.jit
def clamped(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), high).to(tl.int32)


@triton.jit
def padded_edge(
    cu_seqlens: tl.tensor, n: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """Entry n of `[0, *cu_seqlens, tokens]`."""
    edge = tl.load(cu_seqlens + n - 1, (n > 0) & (n <= sequences + 1), other=0)
    return tl.where(n > sequences + 1, tokens, clamped(edge, tokens))


@triton.jit
def locate_packed_tile(
    cu_seqlens: tl.tensor,
    slot: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence (from -1 to N), its first token, its queries and the tile's number in it."""
    n, beyond = 0, tl.cast(sequences + 2, tl.int32)
    while beyond - n > 1:
        middle = (n + beyond) // 2
        edge = padded_edge(cu_seqlens, middle, sequences, tokens)
        reached = edge * GROUP // ROWS + middle <= slot
        n, beyond = tl.where(reached, middle, n), tl.where(reached, beyond, middle)
    start = padded_edge(cu_seqlens, n, sequences, tokens)
    end = padded_edge(cu_seqlens, n + 1, sequences, tokens)
    return n - 1, start, end - start, slot - start * GROUP // ROWS - n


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
    q_batch: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.tensor,
    k_batch: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    v_batch: tl.tensor,
    v_token: tl.tensor,
    v_head: tl.tensor,
    gate_batch: tl.tensor,
    gate_token: tl.tensor,
    gate_head: tl.tensor,
    CAUSAL: tl.constexpr,
    PACKED_KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest tiles first
    kv_head, split = (program % KV_HEADS).to(tl.int64), program // KV_HEADS % splits
    tile, entry = program // KV_HEADS // splits % tiles, program // KV_HEADS // splits // tiles
    if cu_seqlens is None:
        sequence, start, queries = entry, 0, tokens
    else:
        sequence, start, queries, tile = locate_packed_tile(
            cu_seqlens, tile, sequences, tokens, GROUP, ROWS
        )
    if tile * ROWS >= queries * GROUP:
        return

    is_real = (sequence >= 0) & (sequence < sequences)
    first_key, end_key = 0, tl.cast(key_tokens * pages, tl.int32)
    if key_starts is not None:
        first_key = clamped(tl.load(key_starts + sequence, is_real, other=0), end_key)
    if key_ends is not None:
        end_key = clamped(tl.load(key_ends + sequence + PACKED_KEYS, is_real, other=0), end_key)
    length = tl.where(is_real, tl.maximum(end_key - first_key, 0), 0)
    reach = length - queries + 1 if CAUSAL else length  # how many keys the first query sees

    rows = tile * ROWS + tl.arange(0, ROWS)
    seen = clamped(rows // GROUP + reach, length)
    seen_by_any = clamped((tile * ROWS + ROWS - 1) // GROUP + reach, length)
    seen_by_all = clamped(tile * ROWS // GROUP + reach, length)
    share = (seen_by_any + splits * KEYS - 1) // (splits * KEYS) * KEYS
    end = tl.minimum(split * share + share, seen_by_any)

    columns = tl.arange(0, COLUMNS)
    is_row = rows < queries * GROUP
    inside = is_row[:, None] & (columns < DIM)
    entry, token = tl.cast(entry, tl.int64), (start + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    units = entry * q_batch + token * q_token + head * q_head
    query = tl.load(q + units[:, None] * STRIDE_UNIT + columns, inside, other=0.0)

    scale = tl.cast(scale, tl.float32) * LOG2_E
    highest = tl.full([ROWS], -float("inf"), tl.float32)
    total, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(split * share, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        is_key = positions < length
        if page_table is not None:
            table = page_table + tl.cast(sequence, tl.int64) * pages
            key_row = clamped(tl.load(table + positions // key_tokens, is_key, 0), key_rows - 1)
            key_row, place = key_row.to(tl.int64), (positions % key_tokens).to(tl.int64)
        else:
            key_row = 0 if PACKED_KEYS else tl.cast(sequence, tl.int64)
            place = (first_key + positions).to(tl.int64)
        present = is_key[:, None] & (columns < DIM)
        k_units = key_row * k_batch + place * k_token + kv_head * k_head
        keys = tl.load(k + k_units[:, None] * STRIDE_UNIT + columns, present, other=0.0)
        scores = tl.dot(query, keys.T)
        if first + KEYS > seen_by_all:
            scores = tl.where(positions < seen[:, None], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1) * scale)
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        weights, decay = tl.exp2(scores * scale - shift[:, None]), tl.exp2(highest - shift)
        highest, total = higher, total * decay + tl.sum(weights, 1)
        v_units = key_row * v_batch + place * v_token + kv_head * v_head
        values = tl.load(v + v_units[:, None] * STRIDE_UNIT + columns, present, other=0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])

    total, is_blind = tl.where(total == 0, 1.0, total), total == 0
    mixed = tl.where(is_blind[:, None], 0.0, mixed * (1.0 / total)[:, None])
    row_lse = (highest + tl.log2(total)) / LOG2_E
    entry_of_split = split * batch + entry
    places = ((entry_of_split * tokens + token) * (KV_HEADS * GROUP) + head)[
        :, None
    ] * DIM + columns
    lse_places = (entry_of_split * (KV_HEADS * GROUP) + head) * tokens + token
    # torch looks for a kernel's writes with its integers as constants. The cast keeps both arms.
    if tl.cast(splits, tl.int32) > 1:
        tl.store(partial_outputs + places, mixed, inside)
        tl.store(partial_lse + lse_places, row_lse, is_row)
    else:
        if gate is not None:
            units = entry * gate_batch + token * gate_token + head * gate_head
            gates = tl.load(gate + units[:, None] * STRIDE_UNIT + columns, inside, other=0.0)
            mixed = gated(mixed, gates, row_lse[:, None])
        tl.store(output + places, mixed, inside)
        tl.store(lse + lse_places, row_lse, is_row)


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


def launch_forward(call: Attention, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """No step depends on a token count, so one traced graph serves prefill and decode alike."""
    if call.is_empty:
        return call.outputs_without_keys()
    call, tiling, outputs = kernel_layout(call), choose_tiling(call, gpu), call.new_outputs()
    q, k, v, gate = call[:4]
    (batch, tokens), kv_heads, dim = q.shape[:2], int(k.shape[2]), int(q.shape[3])
    if call.cu_seqlens is None:
        tiles = cdiv(tokens * call.group, tiling.rows)
    else:
        tiles = tokens * call.group // tiling.rows + call.sequences + 2
    programs, room = batch * tiles * kv_heads, 2 * gpu.sm_count
    splits = torch.sym_max(torch.sym_min(room // programs, call.capacity // SHORTEST_SPLIT), 1)
    partial_lse = q.new_empty(room * tiling.rows, dtype=torch.float32)
    partials = partial_lse.new_empty(room * tiling.rows * dim), partial_lse
    edges = call.key_edges
    wrap_triton(attention_kernel)[(programs * splits,)](
        q,
        k,
        v,
        gate,
        Sequences.of(q, call.cu_seqlens).cu_seqlens,
        call.key_starts if edges is None else edges,
        call.key_lengths if edges is None else edges,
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
        PACKED_KEYS=int(edges is not None),
        KV_HEADS=kv_heads,
        GROUP=call.group,
        DIM=dim,
        COLUMNS=next_power_of_2(dim),
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if not statically_known_true(splits == 1):
        launch_merge(partials, splits, gate, outputs, gpu)
    return outputs
