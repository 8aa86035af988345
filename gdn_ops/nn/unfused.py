"""The layer's stages as calls of its modules, for when one is hooked, wrapped or overridden.

The fused ops read the weights of the conv and the norm and call neither, which is right only while
a call would do nothing else. These are plain PyTorch with no host sync.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.checks import show_shape


def is_plain(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether calling `module` would run `forward` and nothing else.

    A parametrized one is plain, since its attributes already give the parametrized weights.
    """
    is_replaced = type(module).forward is not forward or "forward" in module.__dict__
    return not (is_replaced or torch_private.has_hooks(module))


def convolve_with(
    module: Any, qkv: Tensor, history: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    """The causal conv of `[B, T, C]`, before its activation, by one call of a depthwise `Conv1d`.

    Args:
        module: it may pad both ends alike, or not at all.
        history: `[N, C, W - 1 or more]`, each sequence's latest inputs; zero if None.
    """
    (batch, tokens, channels), lag = qkv.shape, module.weight.shape[-1] - 1
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if history is None:
        history = qkv.new_zeros(sequences, channels, lag)
    history = history[..., -lag:].to(qkv.dtype)
    if cu_seqlens is None:
        return _call(module, torch.cat([history, qkv.mT], -1), lag).mT

    # Each sequence's history goes before its tokens, where it also keeps the sequences apart.
    cu_seqlens, offsets = cu_seqlens.long().contiguous(), torch.arange(tokens, device=qkv.device)
    begun = torch.searchsorted(cu_seqlens, offsets, right=True)
    is_owned = ((begun > 0) & (begun <= sequences))[:, None]
    places = offsets + lag * begun
    gaps = torch.arange(sequences * lag, device=qkv.device).view(-1, lag) + cu_seqlens[:-1, None]
    rows = qkv.new_zeros(tokens + (sequences + 1) * lag, channels)
    rows = rows.index_copy(0, places, qkv[0].where(is_owned, 0))
    rows = rows.index_copy(0, gaps.flatten(), history.mT.flatten(0, 1))
    convolved = _call(module, rows.T[None], lag)[0].T
    return convolved.index_select(0, (places - lag).clamp(min=0)).where(is_owned, 0)[None]


def _call(module: Any, columns: Tensor, lag: int) -> Tensor:
    """The outputs for all columns but the first `lag`."""
    wanted = columns.shape[-1] - lag
    if columns.numel() == 0 or wanted == 0:  # a conv refuses fewer columns than it has taps
        return columns[..., lag:]
    convolved = module(columns.to(module.weight.dtype))
    extra = convolved.shape[-1] - wanted
    if convolved.shape[:-1] != columns.shape[:-1] or extra < 0 or extra % 2 != 0:
        raise ValueError(
            f"conv1d must be a depthwise conv of {lag + 1} adjacent taps, but it mapped "
            f"{show_shape(columns.shape)} to {show_shape(convolved.shape)}"
        )
    return convolved.narrow(-1, extra // 2, wanted).to(columns.dtype)
