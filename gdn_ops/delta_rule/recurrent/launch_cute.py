"""Chooses, loads and launches the CuTe DSL update. The DSL is imported on first use."""

from torch import Tensor

from gdn_ops._pools.layout import state_layout
from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu, gpu_of
from gdn_ops._runtime.launch import VECTOR_BYTES, is_traced
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.recurrent.steps import Options, Steps
from gdn_ops.delta_rule.recurrent.variant_cute import (
    Addresses,
    Geometry,
    Scalars,
    Variant,
    choose_tiling,
)

LOOKAHEAD_BYTES = 4 << 20


def unsupported_reason(pool: Tensor) -> str | None:
    if pool.device.type not in ("cuda", "meta"):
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


def variant_for(steps: Steps, pool: Tensor, indices: Tensor, options: Options, gpu: Gpu) -> Variant:
    (H, K), (HV, V) = steps.k.shape[2:], steps.v.shape[2:]
    tensors = _tensors(steps, pool, indices, steps.v)
    dtypes = Addresses._make((indices if x is None else x).dtype for x in tensors)
    layout = state_layout(PoolView.whole(pool))
    tokens = "one" if steps.v.shape[1] == 1 else "dense"
    if steps.cu_seqlens is not None:
        tokens = "packed"
    tiling = choose_tiling(layout, pool.element_size(), K, V)
    flags = (options.l2norm_qk, steps.A_log is not None)
    return Variant(H, HV, K, V, dtypes, layout, tokens, *flags, tiling, gpu.arch >= 90)


def choose_lookahead(variant: Variant) -> int:
    """How many blocks lie between one that prefetches and the one it prefetches for."""
    block_bytes = variant.K * variant.V * variant.dtypes.pool.itemsize // variant.blocks_per_head
    return LOOKAHEAD_BYTES // block_bytes


def launch_update(
    steps: Steps, options: Options, pool: Tensor, indices: Tensor, output: Tensor, launch: Launch
) -> None:
    """The inputs must be readable in place and hold a sequence."""
    from gdn_ops.delta_rule.recurrent.update_cute import compile_update

    gpu = gpu_of(pool.device)
    variant = variant_for(steps, pool, indices, options, gpu)
    sizes = (steps.sequences, steps.v.shape[1], len(pool))
    strides = tuple(map(steps.sequence_strides, steps.per_token))
    launch.cute(
        cached_kernel(compile_update, variant, gpu.arch),
        _tensors(steps, pool, indices, output),
        Geometry._make((*sizes, *pool.stride()[:2], strides, choose_lookahead(variant))),
        Scalars._make(float(getattr(options, name)) for name in Scalars._fields),
    )
