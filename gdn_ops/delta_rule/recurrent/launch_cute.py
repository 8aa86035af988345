"""Chooses, loads and launches the CuTe DSL update. The DSL is imported on first use."""

from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.delta_rule.pool_arguments import Update
from gdn_ops.delta_rule.recurrent.steps import Options, Relaunch, state_layout
from gdn_ops.delta_rule.recurrent.variant_cute import (
    Addresses,
    Geometry,
    Scalars,
    Variant,
    choose_tiling,
)

LOOKAHEAD_BYTES = 4 << 20


def variant_for(update: Update, l2norm_qk: bool, gpu: Gpu) -> Variant:
    (H, K), (HV, V) = update.k.shape[2:], update.v.shape[2:]
    edges = update.indices if update.cu_seqlens is None else update.cu_seqlens
    dtypes = Addresses(*(tensor.dtype for tensor in (*update[:9], edges, update.v)))
    layout = state_layout(PoolView.of(update.pool))
    tokens = "one" if update.steps().v.shape[1] == 1 else "dense"
    if update.cu_seqlens is not None:
        tokens = "packed"
    tiling = choose_tiling(layout, update.pool.element_size(), K, V)
    return Variant(H, HV, K, V, dtypes, layout, tokens, l2norm_qk, tiling, gpu.arch >= 90)


def choose_lookahead(variant: Variant) -> int:
    """How many blocks lie between one that prefetches and the one it prefetches for."""
    block_bytes = variant.K * variant.V * variant.dtypes.pool.itemsize // variant.blocks_per_head
    return LOOKAHEAD_BYTES // block_bytes


def prepare_update_cute(update: Update, options: Options, gpu: Gpu) -> Relaunch:
    """The arguments must have passed their checks, be readable in place and hold a sequence."""
    import tvm_ffi

    from gdn_ops.delta_rule.recurrent.update_cute import compile_update

    variant = variant_for(update, options.l2norm_qk, gpu)
    kernel = cached_kernel(compile_update, variant, gpu.arch)
    steps, pool = update.steps(), update.pool
    strides = tuple(steps.sequence_strides(tensor) for tensor in steps[:5])
    by_slot, by_head = pool.stride()[:2]
    sequences, length = steps.sequences, steps.v.shape[1]
    lookahead = choose_lookahead(variant)
    sizes = Geometry(sequences, length, len(pool), by_slot, by_head, strides, lookahead)
    numbers = Scalars(*(float(getattr(options, name)) for name in Scalars._fields))
    geometry, scalars = tvm_ffi.convert(sizes), tvm_ffi.convert(numbers)
    return lambda addresses, stream: kernel(addresses, geometry, scalars, stream)
