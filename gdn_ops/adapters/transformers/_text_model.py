"""The stack of decoder layers: works out padding and packing once a call, for every layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import create_masks_for_generate

from gdn_ops.adapters.transformers._attention import Attention
from gdn_ops.adapters.transformers._cache import (
    check_samples_are_hidden,
    note_samples,
    past_and_keys,
)
from gdn_ops.adapters.transformers._delta_net import Batch, DeltaNet
from gdn_ops.adapters.transformers._masks import Mask, Past, is_left_padded, read_mask
from gdn_ops.adapters.transformers._packing import find_samples, position_restarts, samples_of
from gdn_ops.adapters.transformers._require import require
from gdn_ops.adapters.transformers._subclass import Patched, has_foreign_forward
from gdn_ops.adapters.transformers._visibility import Visibility, find_ranges

TAKES_MASKS = (None, "eager", "sdpa", "flex_attention")
FLASH = ("flash_attention_", "kernels-community/flash-attn", "kernels-community/vllm-flash-attn")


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
        given: Any = input_ids if inputs_embeds is None else inputs_embeds
        past = None
        if given is not None:  # or else the stock forward says what is missing
            kwargs["use_cache"] = use_cache
            attention_mask, past = self._describe(
                given, attention_mask, position_ids, cache, kwargs
            )
        output = super().forward(  # type: ignore[misc]
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            **kwargs,
        )
        if past is None and any(kind != "linear_attention" for kind in self.config.layer_types):
            for item in output if isinstance(output, tuple) else output.to_tuple():
                if isinstance(item, Cache):
                    note_samples(item, kwargs["gdn_batch"].cu_seqlens, given)
        return output

    def _describe(
        self: Any,
        given: Tensor,
        mask: Any,
        position_ids: Tensor | None,
        cache: Cache | None,
        kwargs: dict[str, Any],
    ) -> tuple[Any, Past]:
        """Fill `kwargs` for the layers. Returns the stock forward's mask, and the past."""
        tokens = given.shape[1]
        past, keys = past_and_keys(self.config.layer_types, cache, tokens, mask)
        read = read_mask(mask, given, past)
        real = None if read.padding is None else read.padding.queries
        if past is not None:
            if kwargs.get("cu_seq_lens_q") is not None:
                raise ValueError("packed samples need an empty cache or none, got one with tokens")
            check_samples_are_hidden(cache, read.padding)

        implied = {} if read.restarts is None or tokens == 1 else {"attention_mask": read.restarts}
        is_marked = kwargs.get("cu_seq_lens_q") is not None or kwargs.get("seq_idx") is not None
        if position_ids is not None and tokens > 1 and not is_marked:
            only_at_zero = mask is not None or past is not None
            implied |= position_restarts(position_ids, given, real, only_at_zero)
        cu_seqlens = None
        if implied or is_marked or kwargs.get("cu_seq_lens_k") is not None:
            need = self._lack(given, mask, read, cache, past, kwargs)
            cu_seqlens = find_samples(given, kwargs, real, implied, need)
        # As in the stock model, a single token is never taken for padding.
        batch = kwargs["gdn_batch"] = Batch(cu_seqlens, real if tokens > 1 else None)

        if isinstance(mask, dict) and (cu_seqlens is None or read.pattern is not None):
            mask = mask | {"linear_attention": batch.real}
        elif read.pattern is None:
            mask = None if read.padding is None else read.padding.keys
            if self._runs_our_attention(kwargs):
                wants_weights = _option(self.config, kwargs, "output_attentions", False)
                ranges = find_ranges(given, keys, past, read.padding, cu_seqlens)
                seen = Visibility(past, read.padding, cu_seqlens, wants_weights, ranges)
                kwargs["gdn_visibility"] = seen
                mask = {"full_attention": None, "linear_attention": batch.real}
            else:
                mask = self._stock_masks(given, mask, cache, kwargs)
        if read.pattern is not None and cu_seqlens is not None:
            _check_pattern(read.pattern, samples_of(cu_seqlens, given), real)
        return mask, past

    def _runs_our_attention(self: Any, kwargs: dict[str, Any]) -> bool:
        """An implementation or a `forward` of the user's own may compute something else."""
        name = self.config._attn_implementation
        modules = [layer.self_attn for layer in self.layers if hasattr(layer, "self_attn")]
        return (
            (name in TAKES_MASKS or name.startswith(FLASH))
            and _option(self.config, kwargs, "is_causal", True)
            and all(
                isinstance(module, Attention)
                and module.is_causal
                and not has_foreign_forward(module)
                for module in modules
            )
        )

    def _lack(
        self: Any,
        given: Tensor,
        mask: Any,
        read: Mask,
        cache: Cache | None,
        past: Past,
        kwargs: dict[str, Any],
    ) -> str | None:
        """What this call would need to keep packed samples apart in every layer."""
        if past is not None:
            return "an empty cache or none, got one with tokens"
        if torch.compiler.is_exporting() and (cache is not None or kwargs["use_cache"]):
            return "a program that was exported without a cache"
        for layer in self.layers:
            mixer = getattr(layer, "linear_attn", None)
            if mixer is not None and not any(isinstance(x, DeltaNet) for x in mixer.modules()):
                return f"patched mixers, got a {type(mixer).__name__} that is not"
        if read.pattern is not None:
            return None
        if isinstance(mask, dict) and mask.get("full_attention") is not None:
            return "a 4-D mask or None for full_attention, got a 2-D one"
        if not _option(self.config, kwargs, "is_causal", True):
            return "causal attention, got is_causal=False"
        name = self.config._attn_implementation
        if name in TAKES_MASKS or self._runs_our_attention(kwargs):
            return None
        if not name.startswith(FLASH):
            return f"an attn_implementation of transformers' own, got {name!r}"
        if given.shape[0] > 1 or read.padding is not None:
            return "one row without padding in this model's attention"
        return None

    def _stock_masks(
        self: Any, given: Tensor, mask: Tensor | None, cache: Cache | None, kwargs: dict[str, Any]
    ) -> Any:
        """Tell transformers' own attention of the samples, in the way that it understands."""
        (rows, tokens), (cu_seqlens, real) = given.shape[:2], kwargs["gdn_batch"]
        options = {}
        if cu_seqlens is None:
            if mask is None or not _option(self.config, kwargs, "is_causal", True):
                return mask
        elif self.config._attn_implementation in TAKES_MASKS:
            samples = samples_of(cu_seqlens, given)
            options["and_mask_function"] = lambda row, _, query, key: (
                samples[row, query] == samples[row, key.clamp(max=tokens - 1)]
            )
        else:
            kwargs |= {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}
            kwargs |= {"max_length_q": tokens, "max_length_k": tokens}
            return None
        no_features = torch.empty(rows, tokens, 0, dtype=self.dtype, device=given.device)
        masks = create_masks_for_generate(self.config, no_features, mask, cache, **options)
        return masks | {"linear_attention": real}


def _option(config: Any, kwargs: dict[str, Any], name: str, default: bool) -> bool:
    value = kwargs.get(name, getattr(config, name, None))
    return default if value is None else value


def _check_pattern(pattern: Tensor, samples: Tensor, real: Any) -> None:
    crosses = pattern & (samples[:, :, None] != samples[:, None]) & real[:, :, None] & real[:, None]
    require(
        ~crosses,
        "a 4-D attention_mask must let no token see another sample, and a token that does not see "
        "the one before it starts one: a Gated DeltaNet layer cannot skip tokens or branch",
    )


def mask_for_generate(attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
    """For a static cache `generate` would make a 4-D mask, so that its shape stays the same.

    Our attention cannot read one, so this pads the 2-D mask to the cache's size instead.
    """
    if attention_mask is None:
        return None
    require(attention_mask == attention_mask.bool(), "generate's attention_mask must be 0 or 1")
    cache = kwargs["cache"] if "cache" in kwargs else kwargs["past_key_values"]
    room = cache.get_max_length() - attention_mask.shape[1]
    padded: Any = F.pad(attention_mask.bool(), (0, max(room, 0)))
    # The compiled step cannot look for itself, and would gather the whole cache.
    padded.gdn_is_left_padded = is_left_padded(attention_mask)
    return padded
