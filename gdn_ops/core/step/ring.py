"""What pools and layers do to a ring beside the step ops, in plain PyTorch."""

import torch
from torch import Tensor

from gdn_ops._pools.slots import write_slots
from gdn_ops.core.step.functions import flush_ring
from gdn_ops.core.step.layout import Sizes

# In a pool's `state_dict`, with D the most drafts of any slot. Saved files bind names and layouts.
DRAFT_LAYOUTS = {
    "draft_counts": "P",
    "draft_corrections": "P, D, HV, V",
    "draft_keys": "P, D, H, K",
    "draft_gates": "P, D, HV",
    "draft_inputs": "P, D, C",
}


def _cursors(ring: Tensor, sizes: Sizes) -> Tensor:
    """`[P, 2, HV]`: the counts of pending entries and of drafts."""
    return ring[:, 0, sizes.pending_at : sizes.drafted_at + sizes.HV].unflatten(1, (2, sizes.HV))


def entry_parts(conv_pool: Tensor, pool: Tensor, ring: Tensor) -> dict[str, Tensor]:
    """Views `[P, ring size, ...]`, under the names that saved drafts have."""
    sizes = Sizes.of(conv_pool, pool)
    return {
        "draft_corrections": ring[..., : sizes.keys_at].unflatten(2, (sizes.HV, sizes.V)),
        "draft_keys": ring[..., sizes.keys_at : sizes.gates_at].unflatten(2, (sizes.H, sizes.K)),
        "draft_gates": ring[..., sizes.gates_at : sizes.pending_at],
        "draft_inputs": ring[..., sizes.inputs_at :].view(conv_pool.dtype)[..., : sizes.channels],
    }


def flush_keeping_drafts(conv_pool: Tensor, pool: Tensor, ring: Tensor) -> None:
    """Drafts lie after the pending entries, which therefore stay, as zeros that change no state."""
    sizes = Sizes.of(conv_pool, pool)
    cursors = _cursors(ring, sizes)
    kept = cursors.where(cursors[:, 1:] > 0, 0)
    applied = flush_ring(conv_pool, pool, ring)
    is_applied = torch.arange(ring.shape[1], device=ring.device) < applied[:, None]
    ring[..., : sizes.pending_at].masked_fill_(is_applied[..., None], 0)
    cursors.copy_(kept)


def save_drafts(conv_pool: Tensor, pool: Tensor, ring: Tensor) -> dict[str, Tensor]:
    """Copies of the waiting drafts, or nothing if there are none. It syncs with the host."""
    if ring.is_meta:
        return {}
    pending, counts = _cursors(ring, Sizes.of(conv_pool, pool))[..., 0].long().unbind(1)
    if not counts.any():
        return {}
    drafts = torch.arange(int(counts.max()), device=ring.device)
    slots, draft = (drafts < counts[:, None]).nonzero().unbind(1)
    saved = {"draft_counts": counts.int()}
    for name, part in entry_parts(conv_pool, pool, ring).items():
        saved[name] = part.new_zeros(len(ring), len(drafts), *part.shape[2:])
        saved[name][slots, draft] = part[slots, pending[slots] + draft]
    return saved


def load_drafts(conv_pool: Tensor, pool: Tensor, ring: Tensor, saved: dict[str, Tensor]) -> None:
    """Into an empty ring."""
    for name, part in entry_parts(conv_pool, pool, ring).items():
        part[:, : saved[name].shape[1]] = saved[name]
    _cursors(ring, Sizes.of(conv_pool, pool))[:, 1] = saved["draft_counts"][:, None]


def replace_draft_inputs(
    conv_pool: Tensor, pool: Tensor, ring: Tensor, slots: Tensor, qkv: Tensor
) -> None:
    """Make `[N, T, C]` what `accept_drafts` moves into the conv pool. Nothing may be pending."""
    words = qkv.to(conv_pool.dtype).contiguous().view(torch.float32)
    start = Sizes.of(conv_pool, pool).inputs_at
    write_slots(ring[:, : qkv.shape[1], start : start + words.shape[2]], slots, words)
