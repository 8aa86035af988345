"""The stack of decoder layers: works out padding and packing once a call, for every layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.utils.import_utils import is_tracing

from gdn_ops._runtime.checks import show_shape
from gdn_ops.adapters.transformers import _packing
from gdn_ops.adapters.transformers._subclass import Patched
from gdn_ops.adapters.transformers._visibility import Padding, Visibility

LEFT_PADDED = "gdn_left_padded"  # in place of a layer type, in a mask from `mask_for_generate`


class TextModel(Patched):
    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        cache = kwargs.get("cache") if past_key_values is None else past_key_values
        if past_key_values is not None:  # later versions call it `cache`, and take both names
            kwargs["past_key_values"] = past_key_values
        given = input_ids if inputs_embeds is None else inputs_embeds
        if given is not None:  # or else the stock forward says what is missing
            attention_mask = _describe_batch(
                self.config, given, attention_mask, position_ids, cache, kwargs
            )
        return super().forward(  # type: ignore[misc]
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )


def _describe_batch(
    config: Any,
    given: Tensor,
    mask: Any,
    position_ids: Tensor | None,
    cache: Cache | None,
    kwargs: dict[str, Any],
) -> Any:
    """Put what our layers need into `kwargs`, and return the mask for the stock forward."""
    if cache is not None and not isinstance(cache, Cache):
        raise TypeError(f"the cache must be a transformers.Cache, got {type(cache).__name__}")
    rows, tokens = given.shape[:2]
    past, keys = _past_and_keys(config, cache, tokens)
    is_left = isinstance(mask, dict) and LEFT_PADDED in mask
    if is_left:
        mask = mask[LEFT_PADDED]
    is_padding_mask = isinstance(mask, Tensor) and mask.dim() == 2
    padding = real = None
    if is_padding_mask:
        if past is not None and "full_attention" not in config.layer_types:
            past = max(mask.shape[1] - tokens, 0)  # no layer counts them
        _check_mask(mask, rows, tokens, past)
        padding = _padding(mask.to(given.device, torch.bool), past, tokens, is_left)
        real = None if padding is None else padding.queries
    elif isinstance(mask, dict):
        real = mask.get("linear_attention")

    cu_seqlens = None
    if (marks := kwargs.get("cu_seq_lens_q")) is not None:
        cu_seqlens = _packing.from_cu_seq_lens(marks, given.device)
    elif (marks := kwargs.get("seq_idx")) is not None:
        cu_seqlens = _packing.from_seq_idx(marks, rows, tokens)
    elif position_ids is not None and tokens > 1 and past is None:
        cu_seqlens = _packing.from_positions(position_ids, rows, mask is not None, real)
    if cu_seqlens is not None and past is not None:
        raise ValueError("packed samples need an empty cache or none, got one with earlier tokens")
    kwargs["cu_seq_lens_q"] = cu_seqlens

    if mask is not None and not is_padding_mask:
        return mask  # the caller's own pattern, which the stock attention applies
    if not _option(config, kwargs, "is_causal", True):
        if cu_seqlens is not None:
            raise ValueError("packed samples need causal attention, got is_causal=False")
        return mask
    wants_weights = _option(config, kwargs, "output_attentions", False)
    kwargs["gdn_visibility"] = Visibility.of(given, keys, past, padding, cu_seqlens, wants_weights)
    # As in the stock model, a single token is never taken for padding.
    return {"full_attention": None, "linear_attention": real if tokens > 1 else None}


def _option(config: Any, kwargs: dict[str, Any], name: str, default: bool) -> bool:
    value = kwargs.get(name, getattr(config, name, None))
    return default if value is None else value


def _past_and_keys(config: Any, cache: Any, tokens: int) -> tuple[int | Tensor | None, int]:
    """How many tokens came before, or None if none did; and how many keys attention will get.

    A static cache counts on the device, and hands over all its room as keys.
    """
    if cache is None:
        return None, tokens
    kinds = config.layer_types
    if "linear_attention" in kinds and not cache.has_previous_state(
        kinds.index("linear_attention")
    ):
        return None, tokens
    if "full_attention" not in kinds:
        return 0, tokens
    index = kinds.index("full_attention")
    return cache.get_seq_length(index), cache.get_mask_sizes(tokens, index)[0]


def _check_mask(mask: Tensor, rows: int, tokens: int, past: int | Tensor | None) -> None:
    seen = tokens if past is None or isinstance(past, Tensor) else past + tokens
    if mask.shape[0] != rows or mask.shape[1] < seen:
        raise ValueError(
            "attention_mask must have shape [B, cached and new tokens] = "
            f"{show_shape((rows, seen))}, got {show_shape(mask.shape)}"
        )


def _padding(mask: Tensor, past: int | Tensor | None, tokens: int, is_left: bool) -> Padding | None:
    """An eager call reads the mask on the host, as the stock model does, to save work later."""
    padding = Padding(mask, _current_columns(mask, past, tokens), "left" if is_left else None)
    if is_left or is_tracing(mask):
        return padding
    if mask.all():
        return None
    if _is_left_padded(mask):
        return padding._replace(side="left")
    return padding._replace(side="right") if _is_left_padded(~mask) else padding


def _is_left_padded(mask: Tensor) -> bool:
    return bool((mask[:, 1:] >= mask[:, :-1]).all())


def _current_columns(mask: Tensor, past: int | Tensor | None, tokens: int) -> Tensor:
    if past is None:
        return mask[:, :tokens]
    if not isinstance(past, Tensor):
        return mask[:, past : past + tokens]
    columns = past.to(mask.device) + torch.arange(tokens, device=mask.device)
    return mask.index_select(1, columns.clamp(max=mask.shape[1] - 1))


def mask_for_generate(attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    """For a static cache `generate` would make a 4-D mask, so that its shape stays the same.

    Our attention cannot read one, so this pads the 2-D mask to the cache's size instead.
    """
    if attention_mask is None or attention_mask.all():
        return None
    cache = kwargs["cache"] if "cache" in kwargs else kwargs["past_key_values"]
    room = cache.get_max_length() - attention_mask.shape[1]
    padded = F.pad(attention_mask, (0, max(room, 0)))
    return {LEFT_PADDED: padded} if _is_left_padded(attention_mask) else padded
