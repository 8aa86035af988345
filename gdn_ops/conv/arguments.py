"""The arguments of the convolution ops, and their checks."""

from typing import Literal, NamedTuple

from torch import Tensor

from gdn_ops._pools.indices import (
    Access,
    check_accesses,
    check_cu_seqlens_values,
    check_packing,
    check_slots,
)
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
MOST_DRAFTS_IN_A_ROW = 64  # the kernel holds them in registers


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
    """The output's gradient may come in up to three parts, which follow each other by channel."""

    dy: Tensor
    dy1: Tensor | None
    dy2: Tensor | None
    d_final: Tensor | None
    forward: Conv

    @property
    def parts(self) -> list[Tensor]:
        return [x for x in (self.dy, self.dy1, self.dy2) if x is not None]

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


class ConvVerify(NamedTuple):
    x: Tensor
    pool: Tensor
    indices: Tensor
    weight: Tensor
    bias: Tensor | None = None
    cu_seqlens: Tensor | None = None
    offsets: Tensor | None = None
    parents: Tensor | None = None
    source_pool: Tensor | None = None
    sources: Tensor | None = None
    activation: Activation = "silu"
    backend: Backend = "auto"

    @property
    def read_pool(self) -> Tensor:
        return self.pool if self.source_pool is None else self.source_pool

    @property
    def read_slots(self) -> Tensor:
        return self.indices if self.sources is None else self.sources

    @property
    def most_drafts(self) -> int:
        """How many windows a slot of the pool holds."""
        if self.pool.dim() == 4:
            return int(self.pool.shape[1])
        return int(self.pool.shape[2]) - int(self.weight.shape[1]) + 2

    @property
    def last_offset(self) -> int:
        return int(self.read_pool.shape[2]) - int(self.weight.shape[1]) + 1

    def check(self) -> None:
        x = self.x
        check_rank("x", x, "B, T, C")
        window = _check_filter(x, self.weight, self.bias) - 1
        self._check_pools(window)
        sequences = check_cu_seqlens(self.cu_seqlens, x.shape[0])
        for name in ("indices", "offsets", "sources"):
            if (vector := getattr(self, name)) is not None:
                check_shape(name, vector, "N", (sequences,))
                check_dtype(name, vector, INDEX_DTYPES)
        if self.offsets is None and self.last_offset > 0:
            raise ValueError(
                f"offsets must say where the windows begin in a pool of more than W - 1 = {window} "
                f"columns, got None for one of shape {show_shape(self.read_pool.shape)}"
            )
        if self.parents is not None:
            if self.pool.dim() != 4:
                raise ValueError(
                    "parents needs a pool of shape [P, D, C, W - 1], "
                    f"got {show_shape(self.pool.shape)}"
                )
            check_shape("parents", self.parents, "N, D", (sequences, self.most_drafts))
            check_dtype("parents", self.parents, INDEX_DTYPES)
        if self.cu_seqlens is None and x.shape[1] > self.most_drafts:
            raise ValueError(
                f"x must have at most the {self.most_drafts} drafts a sequence that a slot can "
                f"keep, got shape {show_shape(x.shape)}"
            )
        check_same_device("x", x, **self._asdict())
        if debug.is_checking(self.indices, self.backend):
            self.check_values()

    def _check_pools(self, window: int) -> None:
        pool, source_pool, channels = self.pool, self.source_pool, self.x.shape[2]
        if (source_pool is None) != (self.sources is None):
            absent = "source_pool" if source_pool is None else "sources"
            raise ValueError(
                f"source_pool and sources must be given together, got None for {absent}"
            )
        if source_pool is not None:
            _check_rows("source_pool", source_pool, channels, window)
        if source_pool is not None and pool.dim() == 4:
            sizes = (pool.shape[0], max(self.most_drafts, 1), channels, window)
            check_shape("pool", pool, "P, D, C, W - 1", sizes)
            check_dtype("pool", pool)
        else:
            _check_rows("pool", pool, channels, window)
            if self.most_drafts > MOST_DRAFTS_IN_A_ROW:
                raise ValueError(
                    f"pool must have columns for at most {MOST_DRAFTS_IN_A_ROW} drafts, "
                    f"got shape {show_shape(pool.shape)}"
                )
        check_no_overlap("pool", pool)

    def check_values(self) -> None:
        """On the host. Padding and empty sequences may have any sources, offsets and parents."""
        indices, sources = self.indices.tolist(), self.read_slots.tolist()
        lengths = [self.x.shape[1]] * len(indices)
        if self.cu_seqlens is not None:
            lengths = check_cu_seqlens_values(self.cu_seqlens, self.x.shape[1])
        check_slots(self.indices, len(self.pool), self.cu_seqlens, self.x.shape[1])
        offsets = [0] * len(indices) if self.offsets is None else self.offsets.tolist()
        parents = [[]] * len(indices) if self.parents is None else self.parents.tolist()
        for n, length in enumerate(lengths):
            if length > self.most_drafts:
                raise ValueError(
                    f"cu_seqlens must give sequence {n} at most the {self.most_drafts} drafts "
                    f"that a slot can keep, got {length}"
                )
            if indices[n] < 0 or length == 0:
                continue
            check_accesses(len(self.read_pool), (), [Access(f"sources[{n}]", n, sources[n])])
            if not 0 <= offsets[n] <= self.last_offset:
                raise ValueError(
                    f"offsets[{n}] must be from 0 to {self.last_offset}, got {offsets[n]}"
                )
            for t, parent in enumerate(parents[n][:length]):
                if parent >= t:
                    raise ValueError(
                        f"parents[{n}, {t}] must be an earlier draft, or negative for none, "
                        f"got {parent}"
                    )


def _check_rows(name: str, rows: Tensor, channels: int, window: int) -> None:
    check_dtype(name, rows)
    if rows.dim() != 3 or rows.shape[1] != channels or int(rows.shape[2]) < window:
        raise ValueError(
            f"{name} must have shape [slots, C, W - 1 or more] = "
            f"[slots, {int(channels)}, {window} or more], got {show_shape(rows.shape)}"
        )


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
