"""The arguments of the step ops, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._pools.indices import accesses, check_accesses, check_slots
from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_choice,
    check_dtype,
    check_finite,
    check_head_dim,
    check_no_overlap,
    check_rank,
    check_same_device,
    check_shape,
    show_shape,
)
from gdn_ops._runtime.launch import has_aligned_rows
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops.conv.arguments import WIDTHS
from gdn_ops.core.step.layout import MAX_DRAFTS, MAX_RING_SIZE, Sizes
from gdn_ops.norm.arguments import ACTIVATIONS

TOKENS = ("qkv", "z", "a", "b")
WEIGHTS = ("conv_weight", "A_log", "dt_bias", "norm_weight", "conv_bias")


class Step(NamedTuple):
    """The tokens are `[N, T, ...]`, or `[N, ...]` as a single step is given them."""

    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_pool: Tensor
    pool: Tensor
    ring: Tensor  # None for `decode_step`, whose schema leaves it out
    indices: Tensor
    conv_bias: Tensor | None = None
    seed: Tensor | None = None  # of stochastic rounding
    scale: float | None = None
    beta_scale: float = 1.0
    norm_eps: float = 1e-6
    gate_activation: str = "silu"
    backend: Backend = "auto"
    drafts: bool = False  # whether the tokens await acceptance

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.conv_pool, self.pool)

    @property
    def query_scale(self) -> float:
        return int(self.pool.shape[2]) ** -0.5 if self.scale is None else self.scale

    def with_token_dimension(self) -> "Step":
        if self.drafts:
            return self
        return self._replace(**{name: getattr(self, name).unsqueeze(1) for name in TOKENS})

    def for_kernels(self) -> "Step":
        """Slices of a projection stay where they are; only what no kernel can read is copied."""
        strided = [name for name in ("qkv", "z") if getattr(self, name).stride(2) != 1]
        given = {name: getattr(self, name) for name in (*strided, *WEIGHTS, "indices")}
        return self._replace(**{name: x.contiguous() for name, x in given.items() if x is not None})


class Accept(NamedTuple):
    conv_pool: Tensor
    pool: Tensor
    ring: Tensor
    indices: Tensor
    accepted: Tensor
    backend: Backend = "auto"

    def new_output(self, launch: Launch = UNRECORDED) -> Tensor:
        return launch.empty(self.indices, self.indices.shape, torch.int32)

    def check(self) -> None:
        pool, indices, accepted = self.pool, self.indices, self.accepted
        check_pools(self.conv_pool, pool, self.ring)
        _check_integers("indices", indices, pool)
        _check_integers("accepted", accepted, pool)
        check_shape("accepted", accepted, "N", (indices.shape[0],))
        if debug.is_checking(indices, self.backend):
            check_slots(indices, pool.shape[0])


class Flush(NamedTuple):
    conv_pool: Tensor
    pool: Tensor
    ring: Tensor
    indices: Tensor | None = None
    seed: Tensor | None = None
    backend: Backend = "auto"

    def new_output(self, launch: Launch = UNRECORDED) -> Tensor:
        rows = (self.pool if self.indices is None else self.indices).shape[0]
        return launch.empty(self.pool, (rows,), torch.int32)

    def check(self) -> None:
        check_pools(self.conv_pool, self.pool, self.ring)
        _check_seed(self.seed, self.pool)
        if self.indices is not None:
            _check_integers("indices", self.indices, self.pool)
            if debug.is_checking(self.indices, self.backend):
                check_accesses(self.pool.shape[0], [], accesses("indices", self.indices))


def check_pools(conv_pool: Tensor, pool: Tensor, ring: Tensor | None) -> Sizes:
    for name, tensor, layout in (
        ("conv_pool", conv_pool, "P, C, W - 1 or W"),
        ("pool", pool, "P, HV, K, V"),
    ):
        check_rank(name, tensor, layout)
        check_dtype(name, tensor)
        check_no_overlap(name, tensor)
    check_same_device("pool", pool, conv_pool=conv_pool, ring=ring)
    check_head_dim("pool", int(pool.shape[2]))
    check_head_dim("pool", int(pool.shape[3]))
    sizes = Sizes.of(conv_pool, pool)
    if (
        conv_pool.shape[0] != pool.shape[0]
        or conv_pool.shape[1] != sizes.channels
        or not 1 <= sizes.H <= sizes.HV
        or sizes.HV % sizes.H
        or not 1 <= int(conv_pool.shape[2]) <= WIDTHS[-1]
    ):
        raise ValueError(
            "conv_pool must have shape [P, 2 * H * K + HV * V, W - 1 or W], with H dividing HV, W "
            f"from {WIDTHS[0]} to {WIDTHS[-1]} and the [P, HV, K, V] = {show_shape(pool.shape)} of "
            f"pool, got {show_shape(conv_pool.shape)}"
        )
    if ring is not None:
        _check_ring(ring, pool.shape[0], sizes.entry_width)
    return sizes


def _check_ring(ring: Tensor, slots: int, width: int) -> None:
    check_dtype("ring", ring, (torch.float32,))
    if (
        ring.dim() != 3
        or ring.shape[0] != slots
        or not 1 <= int(ring.shape[1]) <= MAX_RING_SIZE
        or ring.shape[2] != width
    ):
        raise ValueError(
            f"ring must have the shape that new_ring gives for these pools, [{int(slots)}, 1 to "
            f"{MAX_RING_SIZE}, {width}], got {show_shape(ring.shape)}"
        )
    check_no_overlap("ring", ring)
    if (ring.shape[1] > 1 and ring.stride(1) != width) or not has_aligned_rows(ring):
        raise ValueError(
            "ring must have dense slots, a multiple of 32 bytes apart and aligned to them, got "
            f"strides {show_shape(ring.stride())} and an offset of {int(ring.storage_offset())}"
        )


def check_ring_size(size: int) -> None:
    if not isinstance(size, int):
        raise TypeError(f"size must be an int, got {type(size).__name__}")
    if not 1 <= size <= MAX_RING_SIZE:
        raise ValueError(f"size must be from 1 to {MAX_RING_SIZE}, got {size}")


def _check_integers(name: str, tensor: Tensor, pool: Tensor) -> None:
    check_rank(name, tensor, "N")
    check_dtype(name, tensor, INDEX_DTYPES)
    check_same_device("pool", pool, **{name: tensor})


def _check_seed(seed: Tensor | None, pool: Tensor) -> None:
    if seed is None:
        return
    check_dtype("seed", seed, (torch.int64,))
    check_shape("seed", seed, "1", (1,))
    check_same_device("pool", pool, seed=seed)
    if pool.dtype != torch.bfloat16:
        raise TypeError(
            f"pool must have dtype torch.bfloat16 for stochastic rounding, got {pool.dtype}"
        )


def check_step(step: Step) -> None:
    sizes = check_pools(step.conv_pool, step.pool, step.ring)
    _check_integers("indices", step.indices, step.pool)
    _check_seed(step.seed, step.pool)

    rows, layout = (step.indices.shape[0],), "N"
    if step.drafts:
        check_rank("qkv", step.qkv, "N, T, C")
        rows, layout = (*rows, step.qkv.shape[1]), "N, T"  # type: ignore[assignment]
        _check_draft_count(step.qkv.shape[1], int(step.ring.shape[1]))
    check_shape("qkv", step.qkv, f"{layout}, C", (*rows, sizes.channels))
    check_shape("z", step.z, f"{layout}, HV * V", (*rows, sizes.HV * sizes.V))
    check_shape("a", step.a, f"{layout}, HV", (*rows, sizes.HV))
    check_shape("b", step.b, f"{layout}, HV", (*rows, sizes.HV))
    _check_weights(step, sizes, int(step.conv_pool.shape[2]))
    for name in (*TOKENS, *WEIGHTS):
        if (tensor := getattr(step, name)) is not None:
            check_dtype(name, tensor)
    check_same_device("pool", step.pool, **step._asdict())

    check_finite("scale", step.scale)
    check_finite("beta_scale", step.beta_scale)
    check_finite("norm_eps", step.norm_eps, at_least=0)
    check_choice("gate_activation", step.gate_activation, ACTIVATIONS)
    if debug.is_checking(step.indices, step.backend):
        check_slots(step.indices, step.pool.shape[0])


def _check_draft_count(count: int, ring_size: int) -> None:
    if count < 1 or count > min(MAX_DRAFTS, ring_size):
        raise ValueError(
            f"qkv must have shape [N, T, C] with T from 1 to {MAX_DRAFTS} and at most the ring's "
            f"size, {ring_size}, got T = {int(count)}"
        )


def _check_weights(step: Step, sizes: Sizes, columns: int) -> None:
    taps, widths = step.conv_weight, [W for W in (columns, columns + 1) if W in WIDTHS]
    if taps.dim() != 2 or taps.shape[0] != sizes.channels or int(taps.shape[1]) not in widths:
        raise ValueError(
            f"conv_weight must have shape [C, W] = [{sizes.channels}, "
            f"{' or '.join([f'{W}' for W in widths])}] to match conv_pool, "
            f"got {show_shape(taps.shape)}"
        )
    check_shape("A_log", step.A_log, "HV", (sizes.HV,))
    check_shape("dt_bias", step.dt_bias, "HV", (sizes.HV,))
    check_shape("norm_weight", step.norm_weight, "V", (sizes.V,))
    if step.conv_bias is not None:
        check_shape("conv_bias", step.conv_bias, "C", (sizes.channels,))
