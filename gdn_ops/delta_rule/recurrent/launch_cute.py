"""Chooses, loads and launches the CuTe DSL recurrences. The DSL is imported on first use."""

import dataclasses
from typing import Any

from torch import Tensor

from gdn_ops._pools.layout import state_layout
from gdn_ops._runtime import rehearsal
from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import VECTOR_BYTES, is_traced
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.recurrent.steps import Drafts, Options, Steps
from gdn_ops.delta_rule.recurrent.variant_cute import (
    Addresses,
    DraftAddresses,
    DraftGeometry,
    Geometry,
    Scalars,
    Variant,
    choose_tiling,
)

LOOKAHEAD_BYTES = 4 << 20
NO_DRAFTS = DraftGeometry(0, 0, 0, 0, (0, 0), (0, 0), 0)


def unsupported_reason(pool: Tensor) -> str | None:
    if pool.device.type not in ("cuda", "meta") and not rehearsal.is_active():
        return f"it needs CUDA tensors, got tensors on {pool.device}"
    if state_layout(PoolView.whole(pool)) == "strided":
        return (
            "it needs a pool whose K x V matrices are dense, in either order, and a multiple of "
            f"{VECTOR_BYTES} bytes apart"
        )
    if not is_traced(pool) and pool.data_ptr() % VECTOR_BYTES:
        return f"it needs a pool that starts on a {VECTOR_BYTES}-byte boundary"
    return None


def _tensors(steps: Steps, pool: Tensor, indices: Tensor, output: Tensor) -> Addresses:
    inputs = (*steps.per_token, steps.A_log, steps.dt_bias)
    return Addresses._make((*inputs, pool, indices, steps.cu_seqlens, output))


def _draft_tensors(drafts: Drafts) -> DraftAddresses:
    return DraftAddresses(drafts.token_pool, drafts.token_slots, drafts.parents)


def variant_for(
    steps: Steps,
    pool: Tensor,
    indices: Tensor,
    options: Options,
    gpu: Gpu,
    drafts: Drafts | None = None,
) -> Variant:
    (H, K), (HV, V) = steps.k.shape[2:], steps.v.shape[2:]
    tensors = _tensors(steps, pool, indices, steps.v)
    dtypes = Addresses._make((indices if x is None else x).dtype for x in tensors)
    layout = state_layout(PoolView.whole(pool))
    tokens = "one" if steps.v.shape[1] == 1 else "dense"
    if steps.cu_seqlens is not None:
        tokens = "packed"
    gate = "softplus" if options.lower_bound is None else "bounded"
    gate = "finished" if steps.A_log is None else gate
    tiling = choose_tiling(layout, pool.element_size(), K, V, verifies=drafts is not None)
    shape = (H, HV, K, V, dtypes, layout, tokens, options.l2norm_qk, gate)
    variant = Variant(*shape, tiling, gpu.arch >= 90, steps.has_channel_gates)
    if drafts is None:
        return variant
    tables = DraftAddresses._make(None if x is None else x.dtype for x in _draft_tensors(drafts))
    return dataclasses.replace(variant, drafts=tables)


def choose_lookahead(variant: Variant) -> int:
    """How many blocks lie between one that prefetches and the one it prefetches for."""
    block_bytes = variant.K * variant.V * variant.dtypes.pool.itemsize // variant.blocks_per_head
    return LOOKAHEAD_BYTES // block_bytes


def _draft_geometry(drafts: Drafts) -> DraftGeometry:
    pool, slots, parents = _draft_tensors(drafts)
    tables = (slots.stride(), (0, 0) if parents is None else parents.stride())
    sizes = (slots.shape[1], len(pool), *pool.stride()[:2])
    return DraftGeometry._make((*sizes, *tables, int(drafts.pool is None)))


def launch_update(
    steps: Steps,
    options: Options,
    pool: Tensor,
    indices: Tensor,
    output: Tensor,
    launch: Launch,
    drafts: Drafts | None = None,
) -> None:
    """With `drafts` it verifies them, from `pool[indices]`.

    The inputs must be readable in place and hold a sequence.
    """
    from gdn_ops.delta_rule.recurrent.staged_cute import compile_staged
    from gdn_ops.delta_rule.recurrent.update_cute import compile_update

    gpu = gpu_of(pool.device)
    variant = variant_for(steps, pool, indices, options, gpu, drafts)
    sizes = (steps.sequences, steps.v.shape[1], len(pool))
    strides = tuple(map(steps.sequence_strides, steps.per_token))
    tensors = [*_tensors(steps, pool, indices, output)]
    numbers: list[tuple[Any, ...]] = [
        Geometry._make((*sizes, *pool.stride()[:2], strides, choose_lookahead(variant))),
        Scalars._make(float(getattr(options, name) or 0) for name in Scalars._fields),
    ]
    is_staged = drafts is not None or variant.channel_gates
    if is_staged:
        tensors += DraftAddresses(None, None, None) if drafts is None else _draft_tensors(drafts)
        numbers.append(NO_DRAFTS if drafts is None else _draft_geometry(drafts))
    build = compile_staged if is_staged else compile_update
    launch.cute(cached_kernel(build, variant, gpu.arch), tensors, *numbers)
