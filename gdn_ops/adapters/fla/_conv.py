"""`fla.modules.causal_conv1d`. Its states are `[N, D, W]`, with a column that no output reads."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

import gdn_ops
from gdn_ops._runtime.checks import (
    check_choice,
    check_optional_tensors,
    check_rank,
    check_shape,
    check_tensors,
    show_shape,
)
from gdn_ops.adapters.fla._keywords import check_host_copy, check_keywords, refuse

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn_ops.causal_conv1d` plus `residual`. Returns `(y, final_state or None)`, typed as x.

    x is `[B, T, D]`, or has D split into heads. `backend`, `cu_seqlens_cpu` and `chunk_indices`
    are hints for fla's kernels, and so is `seq_idx` beside `cu_seqlens`.
    """
    check_keywords("causal_conv1d", kwargs, ["seq_idx"])
    refuse(cp_context=cp_context is not None)
    if kwargs.get("seq_idx") is not None and cu_seqlens is None:
        raise NotImplementedError("gdn_ops does not support fla's seq_idx without cu_seqlens")
    check_choice("backend", backend, ("triton", "cuda", "mix"))
    check_host_copy(cu_seqlens, cu_seqlens_cpu)
    channels, taps = _checked(x, weight, residual)
    y, final_state = gdn_ops.causal_conv1d(
        channels,
        taps,
        bias,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        activation=_activation(activation),
        output_final_state=bool(output_final_state),
        state_width=int(taps.shape[1]),
    )
    return _output(y, x, residual), None if final_state is None else final_state.to(x.dtype)


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Advance `cache` in place by x, `[N, D]`, `[N, 1, D]` or `[1, N, D]`. Returns `(y, cache)`.

    It has no backward, and unlike fla's it says so if an input requires gradients.
    """
    channels, taps = _checked(x, weight, residual)
    check_tensors(cache=cache)
    if channels.dim() == 3 and channels.shape[1] != 1 and channels.shape[0] != 1:
        raise ValueError(
            f"x must have shape [N, D], [N, 1, D] or [1, N, D], got {show_shape(x.shape)}"
        )
    tokens = channels.flatten(0, -2)
    check_shape("cache", cache, "N, D, W", (tokens.shape[0], *taps.shape))
    slots = torch.arange(tokens.shape[0], device=x.device)
    y = gdn_ops.causal_conv1d_update(
        tokens, cache, slots, taps, bias, activation=_activation(activation)
    )
    return _output(y, x, residual), cache


class ShortConvolution(nn.Conv1d):
    """A causal depthwise conv with fla's parameters. `backend` and `use_fast_conv1d` are hints."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        check_keywords("ShortConvolution", kwargs, ["use_fast_conv1d"])
        check_choice("kernel_size", kernel_size, (2, 3, 4))
        check_choice("backend", backend, ("triton", "cuda"))
        _activation(activation)
        layout: dict[str, Any] = {"padding": kernel_size - 1, "groups": hidden_size, "bias": bias}
        super().__init__(
            hidden_size, hidden_size, kernel_size, **layout, device=device, dtype=dtype
        )
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`causal_conv1d` of `x * mask`, from the state `cache`.

        Without autograd, a call with one token a sequence also advances `cache` in place.
        """
        check_tensors(x=x)
        check_optional_tensors(mask=mask, cache=cache, cu_seqlens=cu_seqlens)
        check_rank("x", x, "B, T, D")
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("mask must be None with cu_seqlens, got a tensor")
            check_shape("mask", mask, "B, T", x.shape[:2])
            x = x * mask[..., None].to(x.dtype)
        may_step = cache is not None and not torch.is_grad_enabled()
        if may_step and cu_seqlens is None and not kwargs and x.shape[1] == 1:
            return self.step(x, residual, cache, output_final_state)

        y, final_state = causal_conv1d(
            x,
            self.weight.squeeze(1),
            self.bias,
            residual,
            initial_state=cache,
            output_final_state=output_final_state or may_step,
            activation=self.activation,
            cu_seqlens=cu_seqlens,
            chunk_indices=chunk_indices,
            **kwargs,
        )
        if may_step and cache is not None and final_state is not None:
            _advance_if_single_tokens(cache, final_state, x.shape[1], cu_seqlens)
        return y, final_state if output_final_state else None

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`causal_conv1d_update`, from zeros if there is no `cache`."""
        check_tensors(x=x)
        check_optional_tensors(cu_seqlens=cu_seqlens)
        check_rank("x", x, "B, T, D")
        rows = (x.shape[0], 1) if cu_seqlens is None else (1, cu_seqlens.shape[0] - 1)
        check_shape("x", x, "B, T, D", (*rows, self.hidden_size))
        if cache is None:
            cache = x.new_zeros(rows[0] * rows[1], self.hidden_size, self.kernel_size[0])
        y, cache = causal_conv1d_update(
            x, cache, residual, self.weight.squeeze(1), self.bias, self.activation
        )
        return y, cache if output_final_state else None


def _advance_if_single_tokens(
    cache: Tensor, final_state: Tensor, tokens: int, cu_seqlens: Tensor | None
) -> None:
    """The device decides for packed input, where fla reads the lengths on the host."""
    if cu_seqlens is None:
        if tokens == 1:
            cache.copy_(final_state)
    elif torch.compiler.is_compiling() or tokens == cache.shape[0]:
        cache.copy_(torch.where((cu_seqlens.diff() == 1).all(), final_state, cache))


def _activation(name: str | None) -> Literal["silu", "none"]:
    check_choice("activation", name, (None, "silu", "swish"))
    return "none" if name is None else "silu"


def _checked(x: Tensor, weight: Tensor | None, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """x with its heads merged, and the weight."""
    check_tensors(x=x, weight=weight)
    assert weight is not None
    check_rank("weight", weight, "D, W")
    check_optional_tensors(residual=residual)
    if residual is not None:
        check_shape("residual", residual, "..., D", x.shape)
    return x.flatten(2) if x.dim() > 3 else x, weight


def _output(y: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
    y = y.view(x.shape)
    return y if residual is None else (y + residual).to(x.dtype)
