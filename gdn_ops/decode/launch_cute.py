"""Launches the CuTe DSL update, and remembers how for calls that differ only in their addresses.

A decode step is bound by the host: checking its arguments and working out its launch take several
times as long as the kernel runs. Both depend on metadata alone, so they are done once for each.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.pool import PoolView
from gdn_ops.decode.arguments import Settings, Update, update_options
from gdn_ops.decode.steps import VECTOR_BYTES, Options, Steps, state_layout
from gdn_ops.decode.variant_cute import Addresses, Geometry, Scalars, Variant, choose_tiling

MOST_LAUNCHES = 4096  # far more than a server has batch sizes


class Launch(NamedTuple):
    kernel: Kernel
    geometry: Geometry
    scalars: Scalars
    device: int

    def run(self, update: Update) -> Tensor:
        o = torch.empty_like(update.v, memory_format=torch.contiguous_format)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*update, o)]
        stream = torch._C._cuda_getCurrentRawStream(self.device)  # as Triton and Inductor do
        if self.device == torch._C._cuda_getDevice():
            self.kernel(addresses, self.geometry, self.scalars, stream)
        else:
            with torch.cuda.device(self.device):
                self.kernel(addresses, self.geometry, self.scalars, stream)
        return o


_launches: dict[tuple[object, ...], Launch] = {}


def _metadata(update: Update, settings: Settings, backend: str) -> tuple[object, ...]:
    q, k, v, _, _, _, _, pool, _, _ = update
    misaligned = (q.data_ptr() | k.data_ptr() | v.data_ptr() | pool.data_ptr()) % VECTOR_BYTES
    facts = [(x.shape, x.stride(), x.dtype, x.device) for x in update if x is not None]
    return *facts, misaligned, settings, backend


def repeat_update_cute(update: Update, settings: Settings, backend: str) -> Tensor | None:
    """Run the update if one with the same metadata has run before, or else return None."""
    launch = _launches.get(_metadata(update, settings, backend)) if _launches else None
    return None if launch is None else launch.run(update)


def variant_for(
    steps: Steps, options: Options, pool: Tensor, indices: Tensor, arch: int
) -> Variant:
    (H, K), (HV, V) = steps.k.shape[2:], steps.v.shape[2:]
    edges = indices if steps.cu_seqlens is None else steps.cu_seqlens
    tensors = (*steps[:7], pool, indices, edges, steps.v)
    dtypes = Addresses(*(tensor.dtype for tensor in tensors))  # type: ignore[union-attr]
    layout = state_layout(PoolView.of(pool))
    tokens = "packed" if steps.cu_seqlens is not None else "dense"
    if tokens == "dense" and steps.v.shape[1] == 1:
        tokens = "one"
    tiling = choose_tiling(layout, pool.element_size(), K, V)
    return Variant(H, HV, K, V, dtypes, layout, tokens, options.l2norm_qk, tiling, 2 * (arch >= 90))


def launch_update_cute(update: Update, settings: Settings, backend: str) -> Tensor:
    """The arguments must have passed their checks."""
    import tvm_ffi

    from gdn_ops.decode.update_cute import compile_update

    pool, indices = update.pool, update.indices.contiguous()
    if len(indices) == 0 or update.v.numel() == 0:
        return update.v.new_zeros(update.v.shape)
    steps, options = update.steps().for_kernels(), update_options(update, settings)
    arch = gpu_of(pool.device).arch
    kernel = cached_kernel(compile_update, variant_for(steps, options, pool, indices, arch), arch)
    strides = tuple(steps.sequence_strides(tensor) for tensor in steps[:5])
    geometry = Geometry(len(indices), steps.v.shape[1], len(pool), *pool.stride()[:2], strides)
    scalars = Scalars(*(float(getattr(options, name)) for name in Scalars._fields))
    launch = Launch(kernel, tvm_ffi.convert(geometry), tvm_ffi.convert(scalars), pool.get_device())

    readable = Update(*steps[:7], pool, indices, steps.cu_seqlens)  # type: ignore[call-arg]
    pairs = zip(update, readable, strict=True)
    if all(given is None or given.data_ptr() == read.data_ptr() for given, read in pairs):
        if len(_launches) >= MOST_LAUNCHES:
            _launches.clear()
        _launches[_metadata(update, settings, backend)] = launch
    return launch.run(readable)
