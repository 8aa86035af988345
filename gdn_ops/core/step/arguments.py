"""The arguments of the step ops, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_choice,
    check_dtype,
    check_finite,
    check_head_dim,
    check_not_expanded,
    check_rank,
    check_same_device,
    check_shape,
    show_shape,
)
from gdn_ops._runtime.launch import has_aligned_rows
from gdn_ops.conv.arguments import WIDTHS
from gdn_ops.core.step.layout import MAX_DRAFTS, MAX_RING_SIZE, Sizes
from gdn_ops.norm.execute import ACTIVATIONS


class Tokens(NamedTuple):
    """The projections' outputs: `[N, T, ...]`, or `[N, ...]` as a single step is given them."""

    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor


class Weights(NamedTuple):
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_bias: Tensor | None


class Pools(NamedTuple):
    conv_pool: Tensor
    pool: Tensor
    ring: Tensor | None


class Options(NamedTuple):
    scale: float | None
    beta_scale: float
    norm_eps: float
    gate_activation: str

    def query_scale(self, sizes: Sizes) -> float:
        return sizes.K**-0.5 if self.scale is None else self.scale


class Step(NamedTuple):
    tokens: Tokens
    weights: Weights
    pools: Pools
    indices: Tensor
    seed: Tensor | None  # of stochastic rounding
    options: Options
    drafts: bool  # whether the tokens await acceptance

    def for_kernels(self) -> "Step":
        """Slices of a projection stay where they are; only what no kernel can read is copied."""
        qkv, z = (x if x.stride(2) == 1 else x.contiguous() for x in self.tokens[:2])
        weights = [None if x is None else x.contiguous() for x in self.weights]
        return self._replace(
            tokens=self.tokens._replace(qkv=qkv, z=z),
            weights=Weights._make(weights),
            indices=self.indices.contiguous(),
        )


def check_pools(pools: Pools) -> Sizes:
    conv_pool, pool, ring = pools
    for name, tensor, layout in (
        ("conv_pool", conv_pool, "P, C, W - 1 or W"),
        ("pool", pool, "P, HV, K, V"),
    ):
        check_rank(name, tensor, layout)
        check_dtype(name, tensor)
        check_not_expanded(name, tensor)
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
    check_not_expanded("ring", ring)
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


def check_integers(name: str, tensor: Tensor, pool: Tensor) -> None:
    check_rank(name, tensor, "N")
    check_dtype(name, tensor, INDEX_DTYPES)
    check_same_device("pool", pool, **{name: tensor})


def check_seed(seed: Tensor | None, pool: Tensor) -> None:
    if seed is None:
        return
    check_dtype("seed", seed, (torch.int64,))
    check_shape("seed", seed, "1", (1,))
    check_same_device("pool", pool, seed=seed)
    if pool.dtype != torch.bfloat16:
        raise TypeError(
            f"pool must have dtype torch.bfloat16 for stochastic rounding, got {pool.dtype}"
        )


def check_step(step: Step) -> Sizes:
    tokens, weights, pools, indices, seed, options, drafts = step
    sizes = check_pools(pools)
    check_integers("indices", indices, pools.pool)
    check_seed(seed, pools.pool)

    rows, layout = (indices.shape[0],), "N"
    if drafts:
        assert pools.ring is not None
        check_rank("qkv", tokens.qkv, "N, T, C")
        rows, layout = (*rows, tokens.qkv.shape[1]), "N, T"  # type: ignore[assignment]
        _check_draft_count(tokens.qkv.shape[1], int(pools.ring.shape[1]))
    check_shape("qkv", tokens.qkv, f"{layout}, C", (*rows, sizes.channels))
    check_shape("z", tokens.z, f"{layout}, HV * V", (*rows, sizes.HV * sizes.V))
    check_shape("a", tokens.a, f"{layout}, HV", (*rows, sizes.HV))
    check_shape("b", tokens.b, f"{layout}, HV", (*rows, sizes.HV))
    _check_weights(weights, sizes, int(pools.conv_pool.shape[2]))
    floats = tokens._asdict() | weights._asdict()
    for name, tensor in floats.items():
        if tensor is not None:
            check_dtype(name, tensor)
    check_same_device("pool", pools.pool, **floats)

    check_finite("scale", options.query_scale(sizes))
    check_finite("beta_scale", options.beta_scale)
    check_finite("norm_eps", options.norm_eps, at_least=0)
    check_choice("gate_activation", options.gate_activation, ACTIVATIONS)
    return sizes


def _check_draft_count(count: int, ring_size: int) -> None:
    if count < 1 or count > min(MAX_DRAFTS, ring_size):
        raise ValueError(
            f"qkv must have shape [N, T, C] with T from 1 to {MAX_DRAFTS} and at most the ring's "
            f"size, {ring_size}, got T = {int(count)}"
        )


def _check_weights(weights: Weights, sizes: Sizes, columns: int) -> None:
    taps, widths = weights.conv_weight, [W for W in (columns, columns + 1) if W in WIDTHS]
    if taps.dim() != 2 or taps.shape[0] != sizes.channels or int(taps.shape[1]) not in widths:
        raise ValueError(
            f"conv_weight must have shape [C, W] = [{sizes.channels}, "
            f"{' or '.join([f'{W}' for W in widths])}] to match conv_pool, "
            f"got {show_shape(taps.shape)}"
        )
    check_shape("A_log", weights.A_log, "HV", (sizes.HV,))
    check_shape("dt_bias", weights.dt_bias, "HV", (sizes.HV,))
    check_shape("norm_weight", weights.norm_weight, "V", (sizes.V,))
    if weights.conv_bias is not None:
        check_shape("conv_bias", weights.conv_bias, "C", (sizes.channels,))
