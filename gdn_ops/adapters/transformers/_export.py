"""A patched model as two programs that generate, with plain tensors for a cache.

transformers' own cache would put its classes, its device and a static one's batch size into the
programs' signatures.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer, StaticLayer
from transformers.masking_utils import create_causal_mask

from gdn_ops.adapters.transformers._delta_net import DeltaNet
from gdn_ops.adapters.transformers._require import require

LINEAR, FULL = "linear_attention", "full_attention"
CACHE = (
    "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
)
EXAMPLE = (2, 3)  # rows and tokens; export would take a size of 1 for a constant


def export_for_generation(
    model: nn.Module, *, max_length: int | None = None
) -> tuple[ExportedProgram, ExportedProgram]:
    """Export a patched language model's prefill and decode step, for any batch and length::

        logits, cache = prefill(input_ids, attention_mask)  # int64 [B, T], padded on the left
        logits, cache = decode(next_ids, cache)  # int64 [B]

    The logits are the next token's, `[B, vocabulary]`. The cache is a list of tensors, and decode
    updates those of a fixed size in place.

    Args:
        model: one with a language-model head, in eval mode.
        max_length: of a prompt and its continuation together, for a static cache. If None, the
            keys and values grow by a token a step.
    """
    _check(model, max_length)
    prefill, decode = Prefill(model, max_length), Decode(model, max_length)
    ids = torch.zeros(EXAMPLE, dtype=torch.long, device=prefill.model.device)
    prompt, batch = (ids, torch.ones_like(ids)), Dim("batch", min=1)
    tokens = Dim("tokens", min=1, max=None if max_length is None else max_length - 1)
    sizes: list[Any] = [{0: batch, 1: tokens} if max_length is None else {0: batch}, None]
    for kind in prefill.kinds:
        sizes += 2 * [{0: batch, 2: tokens} if kind == FULL and max_length is None else {0: batch}]
    # torch 2.11 cannot prove what transformers' own attention assumes: min(a T, 2 a T) == a T.
    export = functools.partial(
        torch.export.export, prefer_deferred_runtime_asserts_over_guards=True
    )
    with torch.no_grad():
        step = (ids[:, 0].clone(), prefill(*prompt)[1])
        return (
            export(prefill, prompt, dynamic_shapes=({0: batch, 1: tokens},) * 2),
            export(decode, step, dynamic_shapes=({0: batch}, sizes)),
        )


def _check(model: Any, max_length: int | None) -> None:
    if not hasattr(model, "generate"):
        raise TypeError(f"model must have a language-model head, got {type(model).__name__}")
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or []
    if not set(kinds) <= {LINEAR, FULL}:
        raise ValueError(f"model must have only {LINEAR} and {FULL}, got {sorted(set(kinds))}")
    patched = len(_mixers(model))
    if not 0 < patched == kinds.count(LINEAR):
        raise ValueError(f"model must have its {kinds.count(LINEAR)} mixers patched, got {patched}")
    if model.training:
        raise ValueError("model must be in eval mode, got one in training mode")
    if max_length is not None and max_length <= EXAMPLE[1]:
        raise ValueError(f"max_length must be None or more than {EXAMPLE[1]}, got {max_length}")


def _mixers(model: nn.Module) -> dict[int, Any]:
    mixers: list[Any] = [module for module in model.modules() if isinstance(module, DeltaNet)]
    return {mixer.layer_idx: mixer for mixer in mixers}


class Stage(nn.Module):
    """The cache is the mask, the count of its used columns, and then two tensors for each layer."""

    def __init__(self, model: Any, max_length: int | None) -> None:
        super().__init__()
        self.model, self.max_length = model, max_length
        self.kinds = model.config.get_text_config().layer_types

    def run(
        self, ids: Tensor, mask: Tensor, positions: Tensor, layers: list[Any]
    ) -> tuple[Tensor, list[Tensor]]:
        output = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            gdn_is_left_padded=True,
            **{CACHE: Cache(layers=layers)},
        )
        tensors = []
        for kind, layer in zip(self.kinds, layers, strict=True):
            if kind == LINEAR:
                tensors += [layer.conv_states[0], layer.recurrent_states[0]]
            else:
                tensors += [layer.keys, layer.values]
        return output.logits[:, 0], tensors


class Prefill(Stage):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, list[Tensor]]:
        (rows, tokens), mask = input_ids.shape, attention_mask.bool()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        message = "attention_mask must be 0 at padding on the left, and 1 from there on"
        require((attention_mask == mask) & (mask == (mask.cumsum(1) > 0)), message)
        mixers = _mixers(self.model)
        layers = [
            _mixer_layer(*self._zero_states(mixers[index], rows))
            if kind == LINEAR
            else DynamicLayer()
            for index, kind in enumerate(self.kinds)
        ]
        logits, tensors = self.run(input_ids, mask, positions, layers)
        if self.max_length is not None:
            room = self.max_length - tokens
            mask = F.pad(mask, (0, room), value=True)
            tensors = [
                F.pad(x, (0, 0, 0, room)) if self.kinds[index // 2] == FULL else x
                for index, x in enumerate(tensors)
            ]
        # A package assumes its example's strides, and `contiguous()` may trace to nothing.
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        return logits, [mask, input_ids.new_full((), tokens), *tensors]

    def _zero_states(self, mixer: Any, rows: int) -> tuple[Tensor, Tensor]:
        """Given none, transformers would branch on whether the prompt fills the conv's window."""
        sizes, device = mixer._sizes(), next(mixer.parameters()).device
        window, state = (sizes.channels, mixer.conv_kernel_size), (sizes.HV, sizes.K, sizes.V)
        return (
            torch.zeros(rows, *window, dtype=self.model.dtype, device=device),
            torch.zeros(rows, *state, dtype=torch.float32, device=device),
        )


class Decode(Stage):
    def forward(self, next_ids: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        mask, count, *tensors = cache
        if self.max_length is None:
            mask = F.pad(mask, (0, 1), value=True)
        else:
            require(count < self.max_length, f"the cache is full, at max_length={self.max_length}")
        layers = [
            _mixer_layer(x, y) if kind == LINEAR else self._attention_layer(x, y, count)
            for kind, x, y in zip(self.kinds, tensors[::2], tensors[1::2], strict=True)
        ]
        positions = count - (~mask).sum(1, keepdim=True)
        logits, tensors = self.run(next_ids[:, None], mask, positions, layers)
        return logits, [mask, count.add_(1), *tensors]

    def _attention_layer(self, keys: Tensor, values: Tensor, count: Tensor) -> Any:
        layer: Any = DynamicLayer()
        if self.max_length is not None:
            layer = StaticLayer(max_cache_len=self.max_length)
            layer.cumulative_length = count.clone()  # each layer advances its own
        layer.keys, layer.values, layer.device = keys, values, keys.device
        layer.is_initialized = True
        return layer


def _mixer_layer(window: Tensor, state: Tensor) -> Any:
    layer: Any = LinearAttentionLayer()
    layer.conv_states[0], layer.recurrent_states[0] = window, state
    layer.conv_kernel_size[0], layer.has_previous_state[0] = window.shape[-1], True
    layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = True
    layer.cumulative_length_linear = window.new_zeros((), dtype=torch.long)  # or else on the CPU
    return layer
