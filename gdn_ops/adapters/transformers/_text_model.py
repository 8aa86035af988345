"""The stack of decoder layers: works out padding and packing once a call, for every layer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.masking_utils import create_masks_for_generate

from gdn_ops.adapters.transformers._attention import Attention
from gdn_ops.adapters.transformers._cache import (
    check_samples_are_hidden,
    count_keys,
    count_past,
    note_samples,
)
from gdn_ops.adapters.transformers._channel_delta_net import ChannelDeltaNet
from gdn_ops.adapters.transformers._delta_net import Batch, DeltaNet
from gdn_ops.adapters.transformers._masks import Mask, Past, is_left_padded, read_mask
from gdn_ops.adapters.transformers._packing import find_samples, position_restarts, samples_of
from gdn_ops.adapters.transformers._parallel import CutMaker, cut_heads, cut_inputs
from gdn_ops.adapters.transformers._require import is_exporting, require
from gdn_ops.adapters.transformers._subclass import Patched, has_foreign_forward
from gdn_ops.adapters.transformers._visibility import Visibility, find_ranges
from gdn_ops.adapters.transformers._warmup import warmup_calls

TAKES_MASKS = (None, "eager", "sdpa", "flex_attention")
FLASH = ("flash_attention_", "kernels-community/flash-attn", "kernels-community/vllm-flash-attn")


class Call(NamedTuple):
    given: Tensor  # the tokens, or their embeddings
    mask: Any
    read: Mask
    cache: Any
    past: Past
    kwargs: dict[str, Any]

    @property
    def keys(self) -> Tensor | None:
        """The padding as a 2-D mask, which holds no samples' numbers."""
        if self.read.padding is not None:
            return self.read.padding.keys
        # Even a mask of ones matters: without any, transformers reads samples from the positions.
        is_plain = isinstance(self.mask, Tensor) and self.kwargs["gdn_batch"].cu_seqlens is None
        return self.mask.bool() if is_plain else None


class AnyTextModel(Patched):
    """One whose other layers we do not know, and so cannot give packed samples."""

    _make_cut: CutMaker | None = None  # under `ContextParallel`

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
        inputs = kwargs | {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
        }
        if self._make_cut is not None and given is not None:
            inputs = cut_inputs(self._make_cut(given.shape[1]), inputs, self.config)
        output = super().forward(**inputs)  # type: ignore[misc]
        if past is None and any(kind != "linear_attention" for kind in self.config.layer_types):
            cu_seqlens = kwargs["gdn_batch"].cu_seqlens
            if cache is None and cu_seqlens is not None:  # the stock forward may have made one
                items = output if isinstance(output, tuple) else output.to_tuple()
                cache = next((item for item in items if isinstance(item, Cache)), None)
            if cache is not None:
                note_samples(cache, cu_seqlens, given)
        return output

    def _warmup_calls(self: Any, many: int) -> Any:
        """`gdn_ops.warmup` finds a patched model by this method."""
        packs = self._knows_other_layers() and self._stock_mixer() is None
        by_channel = any(isinstance(x, ChannelDeltaNet) for x in self.modules())
        return warmup_calls(self, packs, many if by_channel else None)

    def _cut_tokens(self: Any, root: nn.Module, make_cut: CutMaker) -> None:
        """`ContextParallel` finds a patched model by this method."""
        if self._make_cut is not None:
            raise ValueError("module is already ContextParallel")
        if any(isinstance(x, ChannelDeltaNet) for x in self.modules()):
            raise ValueError(
                "module must have one decay for each head under ContextParallel, got KDA mixers"
            )
        for layer in self.layers:
            if not any(isinstance(x, DeltaNet | Attention) for x in layer.modules()):
                raise ValueError(
                    "module must have all its mixers and attention patched for ContextParallel, "
                    f"got a {type(layer).__name__} with neither"
                )
        if (ranks := make_cut(0).ranks) > (heads := self.config.num_attention_heads):
            raise ValueError(
                f"device_mesh must have at most {heads} ranks, one an attention head, got {ranks}"
            )
        cut_heads(root, self, make_cut)
        self._make_cut = make_cut

    def _describe(
        self: Any, given: Tensor, mask: Any, positions: Any, cache: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Past]:
        """Fill `kwargs` for the layers. Returns the stock forward's mask, and the past."""
        tokens = given.shape[1]
        past = count_past(self.config.layer_types, cache, tokens, mask)
        read = read_mask(mask, given, past, kwargs.pop("gdn_is_left_padded", False))
        call = Call(given, mask, read, cache, past, kwargs)
        real = None if read.padding is None else read.padding.queries
        if past is not None:
            if kwargs.get("cu_seq_lens_q") is not None:
                raise ValueError("packed samples need an empty cache or none, got one with tokens")
            self._check_continuation(call)

        implied = {} if read.restarts is None or tokens == 1 else {"attention_mask": read.restarts}
        is_marked = kwargs.get("cu_seq_lens_q") is not None or kwargs.get("seq_idx") is not None
        if positions is not None and tokens > 1 and not is_marked:
            only_at_zero = mask is not None or past is not None
            implied |= position_restarts(positions, given, real, only_at_zero)
        cu_seqlens = None
        if implied or is_marked or kwargs.get("cu_seq_lens_k") is not None:
            need = self._mixers_need(call) or self._others_need(call)
            cu_seqlens = find_samples(given, kwargs, real, implied, need)
        # As in the stock model, a single token is never taken for padding.
        batch = kwargs["gdn_batch"] = Batch(cu_seqlens, real if tokens > 1 else None)

        if read.pattern is not None and cu_seqlens is not None:
            _check_pattern(read.pattern, samples_of(cu_seqlens, given), real)
        if read.pattern is None and (cu_seqlens is not None or not isinstance(mask, dict)):
            mask = self._mask_for_layers(call, batch)
        elif isinstance(mask, dict) and mask.get("linear_attention") is not None:
            mask = mask | {"linear_attention": mask["linear_attention"].bool()}
        return mask, past

    def _check_continuation(self, call: Call) -> None:
        check_samples_are_hidden(call.cache, call.read.padding)

    def _mixers_need(self: Any, call: Call) -> str | None:
        """What this call lacks for them to keep packed samples apart, if anything."""
        if call.past is not None:
            return "an empty cache or none, got one with tokens"
        if is_exporting() and (call.cache is not None or call.kwargs["use_cache"]):
            return "a program exported without a cache, and padding one exported with a mask"
        if (mixer := self._stock_mixer()) is not None:
            return f"patched mixers, got a {type(mixer).__name__} that is not"
        return None

    def _stock_mixer(self: Any) -> nn.Module | None:
        """The first that is not patched. The KDA models call theirs `self_attn`."""
        for layer, kind in zip(self.layers, self.config.layer_types, strict=False):
            mixer = getattr(layer, "linear_attn", None)
            if mixer is None and kind == "linear_attention":
                mixer = getattr(layer, "self_attn", None)
            if mixer is not None and not any(isinstance(x, DeltaNet) for x in mixer.modules()):
                return mixer
        return None

    def _knows_other_layers(self) -> bool:
        return False

    def _others_need(self, call: Call) -> str | None:
        return f"a model whose other layers gdn_ops knows, got {self._stock.__name__}"

    def _mask_for_layers(self, call: Call, batch: Batch) -> Any:
        """In place of a 2-D mask or none. It may add to the call's keywords."""
        return call.keys


class IndexedTextModel(AnyTextModel):
    """Qwen4's and GLM's: its other layers take packed samples in the way of flash attention."""

    def _check_continuation(self, call: Call) -> None:
        if hasattr(call.cache, "gdn_sample_starts"):
            raise ValueError("this model cannot continue a cache that holds packed samples")

    def _knows_other_layers(self: Any) -> bool:
        return "indexed_attention" in self.config.layer_types  # before that, they read no marks

    def _others_need(self: Any, call: Call) -> str | None:
        if not self._knows_other_layers():
            return super()._others_need(call)  # type: ignore[misc]
        return _flash_needs(call)

    def _mask_for_layers(self, call: Call, batch: Batch) -> Any:
        if batch.cu_seqlens is not None:
            _mark_as_for_flash(call, batch.cu_seqlens)
        return call.keys


class TextModel(AnyTextModel):
    """One whose other layers are attention that is ours, or obeys transformers' masks."""

    def _knows_other_layers(self) -> bool:
        return True

    def _runs_our_attention(self: Any, call: Call) -> bool:
        """An implementation or a `forward` of the user's own may compute something else."""
        name = self.config._attn_implementation
        modules = [
            getattr(layer, "self_attn", None)
            for layer, kind in zip(self.layers, self.config.layer_types, strict=False)
            if kind != "linear_attention"
        ]
        return (
            (name in TAKES_MASKS or name.startswith(FLASH))
            and _option(self.config, call, "is_causal", True)
            and all(
                isinstance(module, Attention)
                and module.is_causal
                and not has_foreign_forward(module)
                for module in modules
            )
        )

    def _others_need(self: Any, call: Call) -> str | None:
        if isinstance(call.mask, dict):
            if not set(call.mask) <= {"full_attention", "linear_attention"}:
                return f"one mask for all attention layers, got {list(call.mask)}"
            if call.read.pattern is None and call.mask.get("full_attention") is not None:
                return "a 4-D mask or None for full_attention, got a 2-D one"
        if call.read.pattern is not None:
            return None
        if not _option(self.config, call, "is_causal", True):
            return "causal attention, got is_causal=False"
        name = self.config._attn_implementation
        if name in TAKES_MASKS or self._runs_our_attention(call):
            return None
        if name.startswith(FLASH):
            return _flash_needs(call)
        return f"an attn_implementation of transformers' own, got {name!r}"

    def _mask_for_layers(self: Any, call: Call, batch: Batch) -> Any:
        (rows, tokens), padding, cu_seqlens = call.given.shape[:2], call.read.padding, batch[0]
        if self._runs_our_attention(call):
            keys = count_keys(self.config.layer_types, call.cache, call.past, tokens)
            ranges = find_ranges(call.given, keys, call.past, padding, cu_seqlens)
            wants_weights = _option(self.config, call, "output_attentions", False)
            seen = Visibility(call.past, padding, cu_seqlens, wants_weights, ranges)
            call.kwargs["gdn_visibility"] = seen
            return dict.fromkeys(self.config.layer_types) | {"linear_attention": batch.real}

        options = {}
        if cu_seqlens is None:
            if padding is None or not _option(self.config, call, "is_causal", True):
                return call.keys
        elif self.config._attn_implementation in TAKES_MASKS:
            samples = samples_of(cu_seqlens, call.given)
            options["and_mask_function"] = lambda row, _, query, key: (
                samples[row, query] == samples[row, key.clamp(max=tokens - 1)]
            )
        else:
            _mark_as_for_flash(call, cu_seqlens)
            return None
        # The stock forward would give the mixers the last columns of a static cache's mask.
        no_features = torch.empty(rows, tokens, 0, dtype=self.dtype, device=call.given.device)
        masks = create_masks_for_generate(
            self.config, no_features, call.keys, call.cache, **options
        )
        return masks | {"linear_attention": batch.real}


def _flash_needs(call: Call) -> str | None:
    is_flat = call.read.pattern is None and not isinstance(call.mask, dict)
    if call.given.shape[0] > 1 or call.read.padding is not None or not is_flat:
        return "a single row without padding, a 4-D mask or a dict, in this model's attention"
    return None


def _mark_as_for_flash(call: Call, cu_seqlens: Tensor) -> None:
    call.kwargs.update(dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], cu_seqlens))
    call.kwargs.update(dict.fromkeys(["max_length_q", "max_length_k"], call.given.shape[1]))
    call.kwargs["seq_idx"] = samples_of(cu_seqlens, call.given).int() - 1


def _option(config: Any, call: Call, name: str, default: bool) -> bool:
    value = call.kwargs.get(name, getattr(config, name, None))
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
