"""Decides whether the Hopper kernel can take a call, plans its tiles and splits, and launches."""

import functools
import math

import torch
from torch import Tensor

from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.replay import Address, Launch
from gdn_ops.attention.arguments import Attention
from gdn_ops.attention.layout import kernel_layout, without_zero_strides
from gdn_ops.attention.merge_triton import launch_merge
from gdn_ops.attention.sm90.variant import GROUP_ROWS, SMALLEST_BOX, Sizes, Variant, padded_dim

# The keys of a tile and the stages, by consumers and padded head size.
TILINGS = {
    (1, 64): (128, 4),
    (1, 128): (128, 3),
    (1, 256): (64, 3),
    (2, 64): (128, 3),
    (2, 128): (128, 2),
    (2, 256): (80, 2),
}
L2_SHARE = 32 << 20  # bytes of keys and values that blocks can count on finding there
# In the time of one tile of keys: to start and end a block, and to merge splits.
BLOCK_COST, MERGE_COST = 3, 2


def _spans_pages(page_table: Tensor | None) -> bool:
    """A sequence with one page is read as a row of a contiguous cache."""
    return page_table is not None and page_table.shape[1] != 1


def unsupported_reason(k: Tensor, page_table: Tensor | None, gpu: Gpu) -> str | None:
    if gpu.arch != 90:
        return f"it needs a Hopper GPU (sm_90), got sm_{gpu.arch}"
    if _spans_pages(page_table) and int(k.shape[1]) % SMALLEST_BOX:
        return f"it needs a page size that is a multiple of {SMALLEST_BOX}, got {k.shape[1]}"
    return None


def choose_variant(call: Attention) -> Variant:
    batch, tokens, _, dim = call.q.shape
    consumers = 1 if batch * tokens * call.group <= call.sequences * GROUP_ROWS else 2
    keys, stages = TILINGS[consumers, padded_dim(dim)]
    page_box = 0
    if _spans_pages(call.page_table):
        keys = 1 << keys.bit_length() - 1  # so that a large page takes few copies
        page_box = math.gcd(keys, call.k.shape[1])
    return Variant(call.q.dtype, dim, call.group, consumers, keys, stages, page_box)


@functools.lru_cache(maxsize=1024)
def choose_splits(blocks: int, key_tiles: int, sm_count: int) -> int:
    """Among how many blocks to share the keys of each of `blocks` tiles of rows."""

    def cost(splits: int) -> int:
        waves = cdiv(blocks * splits, sm_count)
        return waves * (cdiv(key_tiles, splits) + BLOCK_COST) + MERGE_COST * (splits > 1)

    return min(range(1, max(min(key_tiles, 4 * sm_count // blocks), 1) + 1), key=cost)


def _readable(call: Attention) -> Attention:
    call = kernel_layout(call)
    return call._replace(k=without_zero_strides(call.k), v=without_zero_strides(call.v))


def _indices(call: Attention) -> tuple[Address, ...]:
    """In the order of `Addresses`. Packed keys end where the next sequence's start."""
    if (packed := call.key_cu_seqlens) is None:
        return call.cu_seqlens, call.key_starts, call.key_lengths, call.page_table
    return call.cu_seqlens, packed, (packed, packed.itemsize), call.page_table


def _sizes(call: Attention, variant: Variant, gpu: Gpu) -> Sizes:
    (batch, tokens), (key_rows, key_tokens, kv_heads, dim) = call.q.shape[:2], call.k.shape
    tiles = busy_tiles = cdiv(tokens * call.group, variant.rows)
    if call.cu_seqlens is not None:
        busy_tiles = max(tiles, call.sequences)
        tiles = tokens * call.group // variant.rows + call.sequences + 2
    keys = call.capacity if call.key_cu_seqlens is None else cdiv(call.capacity, call.sequences)
    indices = (x[0] if isinstance(x, tuple) else x for x in _indices(call))
    is_wide = [x is not None and x.dtype == torch.int64 for x in indices]
    return Sizes(
        sequences=call.sequences,
        batch=batch,
        tokens=tokens,
        kv_heads=kv_heads,
        key_rows=key_rows,
        key_tokens=key_tokens,
        pages=call.capacity // key_tokens,
        packed_keys=int(call.key_cu_seqlens is not None),
        causal=int(call.causal),
        wide_indices=sum(flag << i for i, flag in enumerate(is_wide)),
        tiles=tiles,
        together=min(max(L2_SHARE // (4 * dim * keys), 1), batch * kv_heads),
        splits=choose_splits(batch * kv_heads * busy_tiles, cdiv(keys, variant.keys), gpu.sm_count),
    )


def launch_hopper_forward(call: Attention, gpu: Gpu, launch: Launch) -> tuple[Tensor, Tensor]:
    from gdn_ops.attention.sm90.kernel_cute import compile_forward

    call = _readable(call)
    q, k, v, gate, variant = call.q, call.k, call.v, call.gate, choose_variant(call)
    sizes, outputs = _sizes(call, variant, gpu), call.new_outputs(launch)
    written, is_split = list(outputs), sizes.splits > 1
    if is_split:
        written = [launch.empty(x, (sizes.splits, *x.shape), torch.float32) for x in outputs]
    launch.cute(
        cached_kernel(compile_forward, variant, 90),
        (q, k, v, None if is_split else gate, *_indices(call), *written),
        sizes,
        [(0, 0, 0) if x is None else x.stride()[:3] for x in (q, k, v, gate)],
        call.score_scale * math.log2(math.e),
    )
    partials = written if is_split else [outputs[1]] * 2  # any fp32, for one compiled kernel
    launch_merge(call, partials, sizes.splits, outputs, gpu, launch)
    return outputs
