"""What a transformers cache holds when a call begins."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from gdn_ops.adapters.transformers._masks import Padding, Past
from gdn_ops.adapters.transformers._packing import last_samples
from gdn_ops.adapters.transformers._require import require


def count_past(kinds: list[str], cache: Any, tokens: int, mask: Any) -> Past:
    """How many tokens came before, or None if none did."""
    if cache is None:
        return None
    if not isinstance(cache, Cache):
        raise TypeError(f"the cache must be a transformers.Cache, got {type(cache).__name__}")
    mixers = [index for index, kind in enumerate(kinds) if kind == "linear_attention"]
    others = [index for index, kind in enumerate(kinds) if kind != "linear_attention"]
    has_state = bool(mixers) and cache.has_previous_state(mixers[0], state_idx=0)
    if not others:  # no layer counts them
        columns = mask.shape[-1] if isinstance(mask, Tensor) else tokens
        return max(columns - tokens, 0) if has_state else None
    past = cache.get_seq_length(
        kinds.index("full_attention") if "full_attention" in kinds else others[0]
    )
    if isinstance(past, Tensor):
        return past.clone() if has_state or not mixers else None  # the cache advances it in place
    return past if has_state or past > 0 else None  # prefix tuning's keys come without states


def count_keys(kinds: list[str], cache: Any, past: Past, tokens: int) -> int:
    """How many attention will get. A static cache hands over all its room."""
    if past is None or "full_attention" not in kinds:
        return tokens
    return cache.get_mask_sizes(tokens, kinds.index("full_attention"))[0]


def note_samples(cache: Any, cu_seqlens: Tensor | None, given: Tensor) -> None:
    """A packed call leaves the states of each row's last sample, but the keys of all."""
    if cu_seqlens is not None:
        cache.gdn_sample_starts = last_samples(cu_seqlens, given)[1]
    elif hasattr(cache, "gdn_sample_starts"):
        del cache.gdn_sample_starts


def check_samples_are_hidden(cache: Any, padding: Padding | None) -> None:
    starts = getattr(cache, "gdn_sample_starts", None)
    if starts is None:
        return
    hidden = torch.zeros_like(starts) if padding is None else (padding.keys.cumsum(1) == 0).sum(1)
    # `reorder_cache` may have moved, dropped or repeated the rows since.
    due = starts.sort().values if hidden.shape == starts.shape else starts.min()
    require(
        hidden.sort().values >= due,
        "the cache holds packed samples, so attention_mask must be 0 before each row's last one",
    )
