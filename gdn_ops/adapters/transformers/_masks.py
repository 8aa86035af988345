"""What an `attention_mask` says of padding and of samples, in each of the forms that it takes."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask
from transformers.utils.import_utils import is_tracing

from gdn_ops._runtime.checks import show_shape
from gdn_ops.adapters.transformers._packing import changes, previous_real
from gdn_ops.adapters.transformers._require import is_exporting, require

Past = int | Tensor | None  # how many tokens a cache holds; a static one counts on the device
HIDING_BIAS = -1e3  # callers hide a key with anything from -1e4 to -inf


class Padding(NamedTuple):
    """Both masks are bool, and false at padding."""

    keys: Tensor  # [B, at least the tokens so far]
    queries: Tensor  # [B, T]
    side: Literal["left", "right"] | None = None  # where every row is known to have all of it


class Mask(NamedTuple):
    padding: Padding | None = None
    restarts: Tensor | None = None  # [B, T], true at the first token of a row's later samples
    pattern: Tensor | None = None  # [B, T, T], true where one new token sees another


def read_mask(mask: Any, given: Tensor, past: Past, is_left: bool = False) -> Mask:
    """`given` is the call's tokens or their embeddings. `is_left` promises where padding is."""
    if mask is None:
        return Mask()
    if isinstance(mask, dict):
        return _read_dict(mask, given, past)
    if not isinstance(mask, (Tensor, BlockMask)):
        raise TypeError(f"attention_mask must be a tensor or a dict, got {type(mask).__name__}")
    if len(mask.shape) == 4:
        return _read_pattern(mask, given, past)
    # An exported program would keep the promise of its example for every later input.
    is_left |= getattr(mask, "gdn_is_left_padded", False) and not is_exporting()
    return _read_rows(mask, given, past, is_left)


def _read_dict(masks: dict[str, Any], given: Tensor, past: Past) -> Mask:
    full = masks.get("full_attention")
    for_attention = read_mask(full, given, past)
    for_mixers = read_mask(masks.get("linear_attention"), given, None)
    padding, restarts, pattern = for_attention
    if for_mixers.padding is not None:
        keys, queries, _ = for_mixers.padding
        padding = Padding(keys if padding is None else padding.keys, queries)
    if for_mixers.restarts is not None:
        restarts = for_mixers.restarts if restarts is None else restarts | for_mixers.restarts
    return Mask(padding, restarts, pattern)


def _read_rows(mask: Any, given: Tensor, past: Past, is_left: bool) -> Mask:
    rows, tokens = given.shape[:2]
    seen = tokens if past is None or isinstance(past, Tensor) else past + tokens
    if mask.dim() != 2 or mask.shape[0] != rows or mask.shape[1] < seen:
        raise ValueError(
            "attention_mask must have 4 dimensions, or shape [B, cached and new tokens] = "
            f"{show_shape((rows, seen))}, got {show_shape(mask.shape)}"
        )
    if isinstance(past, Tensor) and not is_left:
        message = "attention_mask must have a column for each cached and new token"
        require(past + tokens <= mask.shape[1], message, may_sync=False)
    mask = mask.to(given.device)
    keys = mask.bool()
    padding = Padding(keys, _new_columns(keys, past, tokens), "left" if is_left else None)
    restarts = None
    if mask.dtype != torch.bool and (is_tracing(mask) or (mask != keys).any()):
        restarts = _id_changes(mask, padding, past)
    if is_tracing(mask) or (is_left and isinstance(past, Tensor)):
        return Mask(padding, restarts)

    # An eager call reads the mask on the host, as the stock model does, to save work later.
    used = keys if isinstance(past, Tensor) else keys[:, :seen]
    if used.all():
        return Mask(None, restarts)
    if is_left_padded(used):
        return Mask(padding._replace(side="left"), restarts)
    return Mask(padding._replace(side="right" if is_left_padded(~used) else None), restarts)


def _id_changes(mask: Tensor, padding: Padding, past: Past) -> Tensor | None:
    """Some trainers number a row's samples in its mask: 1, 1, 2, 2, 2, 0."""
    if past is not None:
        message = "attention_mask must hold only 0 and 1 once the cache holds tokens"
        require(mask == padding.keys, message, mask)
        return None
    message = "attention_mask must hold 0 at padding, and 1 or a sample's number elsewhere"
    require((mask >= 0) & (mask == mask.long()), message, mask)
    return changes(mask[:, : padding.queries.shape[1]], padding.queries)


def _read_pattern(mask: Any, given: Tensor, past: Past) -> Mask:
    """A token that none sees is padding. One that does not see the one before starts a sample."""
    rows, tokens = given.shape[:2]
    if isinstance(mask, BlockMask):
        mask = _dense(mask)
    visible = mask if mask.dtype == torch.bool else mask > HIDING_BIAS
    visible = visible.to(given.device).any(1).expand(rows, tokens, -1)
    keys, pattern = visible.any(1), _new_columns(visible, past, tokens)
    # Where no token may see itself, being unseen does not tell padding from a sample's end.
    real = pattern.any(1) | ~pattern.diagonal(dim1=1, dim2=2).any()
    previous = previous_real(real)
    sees_previous = pattern.gather(2, previous.clamp(min=0)[..., None])[..., 0]
    return Mask(Padding(keys, real), real & (previous >= 0) & ~sees_previous, pattern)


def _dense(mask: Any) -> Tensor:
    rows, heads, tokens, keys = mask.shape
    blocks = mask.to_dense().bool()
    for dim, size in zip((2, 3), mask.BLOCK_SIZE, strict=True):
        blocks = blocks.repeat_interleave(size, dim)
    within = create_mask(mask.mask_mod, rows, heads, tokens, keys, blocks.device)
    return blocks[..., :tokens, :keys] & within


def is_left_padded(mask: Tensor) -> bool:
    return bool((mask[:, 1:] >= mask[:, :-1]).all())


def _new_columns(mask: Tensor, past: Past, tokens: int) -> Tensor:
    if not isinstance(past, Tensor):
        return mask.narrow(-1, 0 if past is None else past, tokens)
    columns = past.to(mask.device) + torch.arange(tokens, device=mask.device)
    return mask.index_select(-1, columns.clamp(max=mask.shape[-1] - 1))
