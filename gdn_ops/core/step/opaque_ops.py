"""Ops that no tracer can look into: the references, which read their indices, and CuTe DSL.

Each takes the pools that it writes as `buffers`, their bases, and rebuilds them from `geometry`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.conv.ops import causal_conv1d_update_op
from gdn_ops.core.step.arguments import Options, Pools, Step, Tokens, Weights
from gdn_ops.core.step.layout import Sizes
from gdn_ops.core.step.reference import accept_reference, flush_reference, step_reference
from gdn_ops.core.step.sm90.launch import launch_hopper_step


def pack_views(*pools: Tensor | None) -> tuple[list[Tensor], list[int]]:
    views = [PoolView.of(pool) for pool in pools if pool is not None]
    geometry = [n for v in views for n in (len(v.shape), v.offset, *v.shape, *v.strides)]
    return [view.base for view in views], geometry


def _unpack_views(buffers: Sequence[Tensor], geometry: Sequence[int]) -> list[Tensor]:
    pools = []
    for buffer in buffers:
        rank, offset, *rest = geometry
        shape, strides, geometry = rest[:rank], rest[rank : 2 * rank], rest[2 * rank :]
        pools.append(PoolView(buffer, offset, tuple(shape), tuple(strides)).tensor())
    return pools


def run_step_reference(step: Step) -> Tensor:
    conv_pool, pool, ring = step.pools
    y = _step_reference(
        *step.tokens,
        *step.weights,
        conv_pool,
        *pack_views(pool, ring),
        step.indices,
        step.seed,
        *step.options,
        step.drafts,
    )
    if not step.drafts:  # for the new window alone
        taps = step.weights.conv_weight
        causal_conv1d_update_op(step.tokens.qkv, conv_pool, step.indices, taps, backend="reference")
    return y


@custom_op("gdn::_decode_step_reference", mutates_args=("buffers",))
def _step_reference(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_bias: Tensor | None,
    conv_pool: Tensor,
    buffers: Sequence[Tensor],
    geometry: Sequence[int],
    indices: Tensor,
    seed: Tensor | None,
    scale: float | None,
    beta_scale: float,
    norm_eps: float,
    gate_activation: str,
    drafts: bool,
) -> Tensor:
    pool, *ring = _unpack_views(buffers, geometry)
    weights = Weights(conv_weight, A_log, dt_bias, norm_weight, conv_bias)
    pools = Pools(conv_pool, pool, ring[0] if ring else None)
    options = Options(scale, beta_scale, norm_eps, gate_activation)
    step = Step(Tokens(qkv, z, a, b), weights, pools, indices, seed, options, drafts)
    return step_reference(step)


def trace_hopper_step(step: Step) -> Tensor:
    conv_pool, pool, ring = step.pools
    read, written = (conv_pool, (pool, ring)) if step.drafts else (None, step.pools)
    views = pack_views(*written)
    return _step_hopper(*step.tokens, *step.weights, read, *views, step.indices, *step.options)


@custom_op(
    "gdn::_decode_step_hopper",
    mutates_args=("buffers",),
    schema="(Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor A_log, "
    "Tensor dt_bias, Tensor norm_weight, Tensor? conv_bias, Tensor? drafts_conv_pool, "
    "Tensor(a!)[] buffers, SymInt[] geometry, Tensor indices, float? scale, float beta_scale, "
    "float norm_eps, str gate_activation) -> Tensor",
)
def _step_hopper(*arguments: Any) -> Tensor:
    """Drafts only read the conv pool. A step writes it, and has it first among the buffers."""
    read, buffers, geometry, indices = arguments[9:13]
    drafts, written = read is not None, _unpack_views(buffers, geometry)
    conv_pool, pool, *ring = [read, *written] if drafts else written
    tokens, weights = Tokens(*arguments[:4]), Weights(*arguments[4:9])
    pools = Pools(conv_pool, pool, ring[0] if ring else None)
    step = Step(tokens, weights, pools, indices, None, Options(*arguments[13:]), drafts)
    return launch_hopper_step(step.for_kernels(), Sizes.of(conv_pool, pool))


@custom_op("gdn::_accept_drafts_reference", mutates_args=("buffers",))
def accept_reference_op(
    buffers: Sequence[Tensor],
    geometry: Sequence[int],
    indices: Tensor,
    accepted: Tensor,
    sizes: Sequence[int],
) -> Tensor:
    conv_pool, ring = _unpack_views(buffers, geometry)
    return accept_reference(conv_pool, ring, indices, accepted, Sizes(*sizes))


@custom_op("gdn::_flush_ring_reference", mutates_args=("buffers",))
def flush_reference_op(
    buffers: Sequence[Tensor],
    geometry: Sequence[int],
    indices: Tensor | None,
    seed: Tensor | None,
    sizes: Sequence[int],
) -> Tensor:
    pool, ring = _unpack_views(buffers, geometry)
    return flush_reference(pool, ring, indices, seed, Sizes(*sizes))


def _count_for_each_row(
    buffers: Sequence[Tensor], geometry: Sequence[int], indices: Tensor | None, *rest: object
) -> Tensor:
    _, _, slots, *_ = geometry
    return buffers[0].new_empty(slots if indices is None else indices.shape[0], dtype=torch.int32)


_step_reference.register_fake(lambda qkv, z, *rest: qkv.new_empty(z.shape))
_step_hopper.register_fake(lambda qkv, z, *rest: qkv.new_empty(z.shape))
accept_reference_op.register_fake(_count_for_each_row)
flush_reference_op.register_fake(_count_for_each_row)
