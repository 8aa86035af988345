"""Decides whether the Hopper kernel can take a step, and launches it."""

from torch import Tensor

from gdn_ops._pools.layout import state_layout
from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import VECTOR_BYTES, is_traced
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import MAX_DRAFTS, Sizes
from gdn_ops.core.step.sm90.variant import DIM, WARPS, Addresses, Geometry, Scalars, Variant

FEW_DRAFTS = 4  # up to here they have a kernel of their own, which does half the arithmetic


def unsupported_reason(step: Step, gpu: Gpu) -> str | None:
    pool, sizes = step.pool, step.sizes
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


def _tensors(step: Step, y: Tensor) -> Addresses:
    return Addresses._make(y if name == "y" else getattr(step, name) for name in Addresses._fields)


def variant_for(step: Step, sizes: Sizes) -> Variant:
    qkv, conv_pool, pool, ring = step.qkv, step.conv_pool, step.pool, step.ring
    return Variant(
        sizes=sizes,
        dtypes=Addresses._make(None if x is None else x.dtype for x in _tensors(step, qkv)),
        layout=state_layout(PoolView.of(pool)),
        width=step.conv_weight.shape[1],
        columns=conv_pool.shape[2],
        ring_size=0 if ring is None else ring.shape[1],
        drafts=step.drafts,
        tokens=(FEW_DRAFTS if qkv.shape[1] <= FEW_DRAFTS else MAX_DRAFTS) if step.drafts else 1,
        gate_activation=step.gate_activation,
    )


def _strides(x: Tensor, count: int) -> tuple[int, ...]:
    return tuple(stride * x.itemsize for stride in x.stride()[:count])


def launch_hopper_step(step: Step, sizes: Sizes, y: Tensor, launch: Launch) -> None:
    """`step` must be `for_kernels`, and hold a sequence."""
    from gdn_ops.core.step.sm90.kernel_cute import compile_step

    kernel = cached_kernel(compile_step, variant_for(step, sizes), 90)
    qkv, pool, ring = step.qkv, step.pool, step.ring
    geometry = Geometry(
        qkv.shape[0],
        qkv.shape[1],
        pool.shape[0],
        _strides(qkv, 2),
        _strides(step.z, 2),
        _strides(step.a, 3),
        _strides(step.b, 3),
        _strides(step.conv_pool, 3),
        _strides(pool, 2),
        0 if ring is None else _strides(ring, 1)[0],
        int(qkv.shape[0] * sizes.H <= gpu_of(pool.device).sm_count),
    )
    scalars = Scalars._make(map(float, (step.query_scale, step.beta_scale, step.norm_eps)))
    launch.cute(kernel, _tensors(step, y), geometry, scalars)
