"""Decides whether the Hopper kernel can take a step, and launches it."""

import torch
from torch import Tensor

from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import MAX_DRAFTS, Sizes
from gdn_ops.core.step.sm90.variant import DIM, WARPS, Addresses, Geometry, Scalars, Variant
from gdn_ops.delta_rule.recurrent.steps import VECTOR_BYTES, state_layout

FEW_DRAFTS = 4  # up to here they have a kernel of their own, which does half the arithmetic


def hopper_obstacle(step: Step, sizes: Sizes, gpu: Gpu) -> str | None:
    pool = step.pools.pool
    if gpu.arch != 90:
        return f"it needs a Hopper GPU (sm_90), got sm_{gpu.arch}"
    if (sizes.K, sizes.V) != (DIM, DIM):
        return f"it needs K = V = {DIM}, got K = {sizes.K} and V = {sizes.V}"
    if sizes.HV > WARPS * sizes.H:
        return f"it needs at most {WARPS} value heads for a key head, got {sizes.HV // sizes.H}"
    if step.seed is not None:
        return "it has no stochastic rounding"
    is_aligned = is_traced(pool) or pool.data_ptr() % VECTOR_BYTES == 0
    if state_layout(PoolView.of(pool)) == "strided" or not is_aligned:
        return f"it needs a pool of dense K x V matrices on {VECTOR_BYTES}-byte boundaries"
    return None


def variant_for(step: Step, sizes: Sizes) -> Variant:
    (conv_pool, pool, ring), qkv = step.pools, step.tokens.qkv
    tensors = (*step.tokens, *step.weights, *step.pools, step.indices, qkv)
    return Variant(
        sizes=sizes,
        dtypes=Addresses._make(None if x is None else x.dtype for x in tensors),
        layout=state_layout(PoolView.of(pool)),
        width=step.weights.conv_weight.shape[1],
        columns=conv_pool.shape[2],
        ring_size=0 if ring is None else ring.shape[1],
        drafts=step.drafts,
        tokens=(FEW_DRAFTS if qkv.shape[1] <= FEW_DRAFTS else MAX_DRAFTS) if step.drafts else 1,
        gate_activation=step.options.gate_activation,
    )


def _strides(x: Tensor, count: int) -> tuple[int, ...]:
    return tuple(stride * x.itemsize for stride in x.stride()[:count])


def launch_hopper_step(step: Step, sizes: Sizes) -> Tensor:
    """Return `[N, T, HV * V]`. `step` must be `for_kernels`, and hold a sequence."""
    from gdn_ops.core.step.sm90.kernel_cute import compile_step

    kernel = cached_kernel(compile_step, variant_for(step, sizes), 90)
    (qkv, z, a, b), (conv_pool, pool, ring), options = step.tokens, step.pools, step.options
    y = qkv.new_empty(z.shape)
    tensors = (*step.tokens, *step.weights, *step.pools, step.indices, y)
    geometry = Geometry(
        qkv.shape[0],
        qkv.shape[1],
        pool.shape[0],
        _strides(qkv, 2),
        _strides(z, 2),
        _strides(a, 3),
        _strides(b, 3),
        _strides(conv_pool, 3),
        _strides(pool, 2),
        0 if ring is None else _strides(ring, 1)[0],
        int(qkv.shape[0] * sizes.H <= gpu_of(pool.device).sm_count),
    )
    scalars = Scalars._make(map(float, (options.query_scale(sizes), *options[1:3])))
    with on_device_of(pool):
        stream = torch._C._cuda_getCurrentRawStream(pool.get_device())
        kernel([0 if x is None else x.data_ptr() for x in tensors], geometry, scalars, stream)
    return y
