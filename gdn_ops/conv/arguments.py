"""The arguments of the convolution ops, and their checks."""

from typing import Literal, NamedTuple

from torch import Tensor

from gdn_ops._pools.indices import check_packing, check_slots
from gdn_ops._pools.routing import Routing
from gdn_ops._runtime import debug
from gdn_ops._runtime.autograd import new_gradients
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_choice,
    check_cu_seqlens,
    check_dtype,
    check_no_overlap,
    check_rank,
    check_same_device,
    check_shape,
    show_shape,
)
from gdn_ops._runtime.replay import UNRECORDED, Launch

Activation = Literal["silu", "none"]
WIDTHS = (2, 3, 4)


class Conv(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None
    activation: Activation = "silu"
    output_final_state: bool = False
    state_width: int | None = None
    backend: Backend = "auto"

    @property
    def final_width(self) -> int:
        """The final state's columns, or 0 for no final state."""
        if not self.output_final_state:
            return 0
        if self.state_width is not None:
            return int(self.state_width)
        state = self.initial_state
        return int(self.weight.shape[1]) - 1 if state is None else int(state.shape[2])

    def new_outputs(self, launch: Launch = UNRECORDED) -> tuple[Tensor, Tensor | None]:
        x, y = self.x, launch.empty(self.x, self.x.shape)
        if not self.output_final_state:
            return y, None
        sequences = x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        like = x if self.initial_state is None else self.initial_state
        return y, launch.empty(like, (sequences, x.shape[2], self.final_width))

    def check(self) -> None:
        self.check_metadata()
        check_packing(self.cu_seqlens, self.x, self.backend)

    def check_metadata(self) -> None:
        x, state = self.x, self.initial_state
        check_rank("x", x, "B, T, C")
        width = _check_filter(x, self.weight, self.bias)
        check_same_device("x", x, **self._asdict())
        sequences = check_cu_seqlens(self.cu_seqlens, x.shape[0])
        if state is not None:
            _check_states("initial_state", state, "N", x.shape[2], width)
            check_shape("initial_state", state, "N, C, S", (sequences, *state.shape[1:]))
        if self.state_width is not None:
            check_choice("state_width", int(self.state_width), (width - 1, width))


DIFFERENTIABLE = ("x", "weight", "bias", "initial_state")


class ConvBackward(NamedTuple):
    dy: Tensor
    d_final: Tensor | None
    forward: Conv

    def new_gradients(self, launch: Launch = UNRECORDED) -> list[Tensor]:
        return new_gradients(self.forward, DIFFERENTIABLE, launch)


class ConvUpdate(NamedTuple):
    x: Tensor
    pool: Tensor
    indices: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: Activation = "silu"
    backend: Backend = "auto"

    def by_sequence(self) -> "ConvUpdate":
        """With a view of x as `[N, T, C]`. A dense result for that has the layout of a dense x."""
        if self.x.dim() == 2:
            return self._replace(x=self.x.unsqueeze(1))
        if self.x.shape[0] == self.indices.shape[0]:
            return self
        return self._replace(x=self.x.transpose(0, 1))

    def check(self) -> None:
        x, indices = self.x, self.indices
        check_dtype("indices", indices, INDEX_DTYPES)
        check_rank("indices", indices, "N")
        sequences = indices.shape[0]
        packed = x.dim() == 3 and x.shape[0] == 1 and x.shape[1] == sequences
        if not (packed or (x.dim() in (2, 3) and x.shape[0] == sequences)):
            raise ValueError(
                f"x must have shape [N, C], [N, T, C] or [1, N, C] with the N = {int(sequences)} "
                f"of indices, got {show_shape(x.shape)}"
            )
        _check_pool_and_filter(self)
        check_same_device("x", x, indices=indices)
        if debug.is_checking(indices, self.backend):
            check_slots(indices, self.pool.shape[0])


class ConvPrefill(NamedTuple):
    x: Tensor
    pool: Tensor
    indices: Tensor
    weight: Tensor
    bias: Tensor | None = None
    cu_seqlens: Tensor | None = None
    sources: Tensor | None = None
    fresh: Tensor | None = None
    start_positions: Tensor | None = None
    checkpoints: Tensor | None = None
    activation: Activation = "silu"
    backend: Backend = "auto"

    def check(self) -> None:
        check_rank("x", self.x, "B, T, C")
        _check_pool_and_filter(self)
        Routing.of(self).check("x", self.x)
        if debug.is_checking(self.indices, self.backend):
            Routing.of(self).check_values(self.x, self.pool.shape[0])


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None) -> int:
    """Return the filter's width."""
    check_dtype("x", x)
    check_dtype("weight", weight)
    channels = x.shape[-1]
    if weight.dim() != 2 or weight.shape[0] != channels or int(weight.shape[1]) not in WIDTHS:
        raise ValueError(
            f"weight must have shape [C, W] with the C = {int(channels)} of x's last dimension "
            f"and W from {WIDTHS[0]} to {WIDTHS[-1]}, got {show_shape(weight.shape)}"
        )
    if bias is not None:
        check_dtype("bias", bias)
        check_shape("bias", bias, "C", (channels,))
    return int(weight.shape[1])


def _check_states(name: str, states: Tensor, first: str, channels: int, width: int) -> None:
    check_dtype(name, states)
    if (
        states.dim() != 3
        or states.shape[1] != channels
        or int(states.shape[2]) not in (width - 1, width)
    ):
        raise ValueError(
            f"{name} must have shape [{first}, C, W - 1 or W] = "
            f"[{first}, {int(channels)}, {width - 1} or {width}], got {show_shape(states.shape)}"
        )


def _check_pool_and_filter(call: ConvUpdate | ConvPrefill) -> None:
    width = _check_filter(call.x, call.weight, call.bias)
    _check_states("pool", call.pool, "P", call.x.shape[-1], width)
    check_no_overlap("pool", call.pool)
    check_same_device("x", call.x, pool=call.pool, weight=call.weight, bias=call.bias)
