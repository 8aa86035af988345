"""Plans the backward on the device: a record for each tile of keys and each tile of queries.

Tiles are aligned to the end of their sequence, as the causal mask is, so the ragged one comes first
and starts at a negative position. Packed sequence n owns the slots from `start // TILE + n`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.sequences import clamp_cu_seqlen
from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import Attention

BLOCK = 128
HEADS_TOGETHER = 8  # so few that a wave of blocks has many tiles of each, which share their reads


class Record(NamedTuple):
    """Its int32 words. The queries leave out those that see no key."""

    q_row: Any
    q_start: Any
    queries: Any  # 0 in an idle slot, like `keys`
    k_row: Any
    k_start: Any
    keys: Any
    reach: Any  # query i sees the keys up to i + reach
    first: Any  # the tile's first position in the sequence


RECORD_WORDS = tl.constexpr(len(Record._fields))


class Plan(NamedTuple):
    records: Tensor  # the keys' slots and then the queries'; a sequence's longest work comes first
    key_slots: int
    query_slots: int


@triton.jit
def load_bound(bounds: tl.tensor, n: tl.tensor, size: tl.tensor) -> tl.tensor:
    return clamp_cu_seqlen(tl.load(bounds + n), 0, size).to(tl.int32)


@triton.jit
def owner_of_slot(
    cu_seqlens: tl.tensor,
    slot: tl.tensor,
    sequences: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence, and the slot's number in it. Unless packed, TOGETHER sequences take turns."""
    if cu_seqlens is None:
        tiles = tl.cdiv(size, TILE)
        leader = slot // (TOGETHER * tiles) * TOGETHER
        rest, width = slot - leader * tiles, tl.minimum(sequences - leader, TOGETHER)
        n, tile = leader + rest % width, rest // width
    else:
        n, width = tl.zeros_like(slot), tl.cast(sequences, tl.int32)
        while width > 1:
            middle = n + width // 2
            n = tl.where(load_bound(cu_seqlens, middle, size) // TILE + middle <= slot, middle, n)
            width -= width // 2
        tile = slot - load_bound(cu_seqlens, n, size) // TILE - n
    return n, tile


@triton.jit(
    do_not_specialize=["sequences", "tokens", "capacity", "key_slots", "query_slots"],
    do_not_specialize_on_alignment=["cu_seqlens", "cu_seqlens_k", "key_starts", "key_lengths"],
)
def plan_backward_kernel(
    cu_seqlens: tl.tensor,
    cu_seqlens_k: tl.tensor,
    key_starts: tl.tensor,
    key_lengths: tl.tensor,
    records: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    key_slots: tl.tensor,
    query_slots: tl.tensor,
    CAUSAL: tl.constexpr,
    KEY_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequences, key_slots = tl.cast(sequences, tl.int32), tl.cast(key_slots, tl.int32)
    tokens, capacity = tl.cast(tokens, tl.int32), tl.cast(capacity, tl.int32)
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_slot, of_keys = slot < key_slots + query_slots, slot < key_slots
    key_slot = tl.where(of_keys, slot, 0)
    query_slot = tl.where(is_slot & (slot >= key_slots), slot - key_slots, 0)
    by_keys = owner_of_slot(cu_seqlens_k, key_slot, sequences, capacity, KEY_TILE, TOGETHER)
    by_queries = owner_of_slot(cu_seqlens, query_slot, sequences, tokens, QUERY_TILE, TOGETHER)
    n = tl.where(of_keys, by_keys[0], by_queries[0])
    tile, zero = tl.where(of_keys, by_keys[1], by_queries[1]), tl.zeros_like(slot)

    q_row, q_start, q_end = n, zero, zero + tokens
    if cu_seqlens is not None:
        q_row, q_start = zero, load_bound(cu_seqlens, n, tokens)
        q_end = load_bound(cu_seqlens, n + 1, tokens)
    k_row, k_start, k_end = n, zero, zero + capacity
    if cu_seqlens_k is not None:
        k_row, k_start = zero, load_bound(cu_seqlens_k, n, capacity)
        k_end = load_bound(cu_seqlens_k, n + 1, capacity)
    if key_starts is not None:
        k_start = load_bound(key_starts, n, capacity)
    if key_lengths is not None:
        k_end = load_bound(key_lengths, n, capacity)

    keys, queries = tl.maximum(k_end - k_start, 0), tl.maximum(q_end - q_start, 0)
    queries = tl.minimum(queries, keys) if CAUSAL else tl.where(keys > 0, queries, 0)
    first_key = keys - (tl.cdiv(keys, KEY_TILE) - tile) * KEY_TILE
    is_busy = (tile >= 0) & tl.where(of_keys, first_key < keys, tile * QUERY_TILE < queries)
    words = (
        q_row,
        q_end - queries,
        tl.where(is_busy, queries, 0),
        k_row,
        k_start,
        tl.where(is_busy, keys, 0),
        keys - queries if CAUSAL else keys,
        tl.where(of_keys, first_key, queries - (tile + 1) * QUERY_TILE),
    )
    for word in tl.static_range(RECORD_WORDS):
        tl.store(records + slot.to(tl.int64) * RECORD_WORDS + word, words[word], is_slot)


def make_plan(call: Attention, key_tile: int, query_tile: int | None, launch: Launch) -> Plan:
    """Tiles are in tokens. Without `query_tile` the queries get no slots."""

    def slots(cu_seqlens: Tensor | None, size: int, tile: int) -> int:
        if cu_seqlens is None:
            return call.sequences * cdiv(size, tile)
        return size // tile + call.sequences

    tokens = call.q.shape[1]
    key_slots = slots(call.key_cu_seqlens, call.capacity, key_tile)
    query_slots = 0 if query_tile is None else slots(call.cu_seqlens, tokens, query_tile)
    records = launch.empty(call.q, (key_slots + query_slots, RECORD_WORDS.value), torch.int32)
    launch.triton(
        plan_backward_kernel,
        (cdiv(key_slots + query_slots, BLOCK),),
        call.cu_seqlens,
        call.key_cu_seqlens,
        call.key_starts,
        call.key_lengths,
        records,
        call.sequences,
        tokens,
        call.capacity,
        key_slots,
        query_slots,
        CAUSAL=call.causal,
        KEY_TILE=key_tile,
        QUERY_TILE=query_tile or key_tile,
        TOGETHER=cdiv(HEADS_TOGETHER, int(call.k.shape[2])),
        BLOCK=BLOCK,
    )
    return Plan(records, key_slots, query_slots)
