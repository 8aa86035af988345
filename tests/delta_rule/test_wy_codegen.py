"""The WY kernels compiled for their largest tiles and for changing batches."""

import pytest
import torch

import gdn_ops
from gdn_ops._runtime.device import KNOWN_GPUS
from tests.harness.offline import compile_only, constant_wgmma_operands, wgmma_swizzles


def compile_chain(arch, B, T, dim, dtype, chunk_size, cu_seqlens=None):
    k = torch.empty(B, T, 1, dim, dtype=dtype, requires_grad=True)
    v, g = k.new_empty(B, T, 2, dim), torch.empty(B, T, 2, requires_grad=True)
    with compile_only(arch) as kernels:
        G = gdn_ops.chunk_gate_cumsum(g, cu_seqlens=cu_seqlens, chunk_size=chunk_size)
        A = gdn_ops.wy_inverse(k, g, G, cu_seqlens=cu_seqlens, chunk_size=chunk_size)
        w, u = gdn_ops.recompute_w_u(k, v, g, G, A, cu_seqlens=cu_seqlens)
        (w + u).sum().backward()
    assert len(kernels) == (6 if cu_seqlens is None else 9)
    return kernels


# The architecture with the least shared memory, and the one whose products stage the most in it.
@pytest.mark.parametrize("arch", [89, 100])
def test_the_largest_tiles_fit_in_shared_memory(arch):
    for kernel in compile_chain(arch, 1, 64, 256, torch.float32, 64):
        assert kernel.metadata.shared <= KNOWN_GPUS[arch].shared_memory, kernel.name


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [16, 96, 128])
def test_no_wgmma_can_meet_a_fault_of_ptxas(dim, dtype):
    for kernel in compile_chain(90, 1, 64, dim, dtype, 64):
        assert wgmma_swizzles(kernel) <= {128}, kernel.name
        assert not constant_wgmma_operands(kernel.asm["cubin"]), kernel.name


def test_new_lengths_and_batches_compile_nothing():
    def hashes(T, sequences):
        cu_seqlens = torch.zeros(sequences + 1, dtype=torch.int32)
        return [x.hash for x in compile_chain(90, 1, T, 16, torch.bfloat16, 16, cu_seqlens)]

    assert hashes(17, 3) == hashes(1, 1) == hashes(64, 16) == hashes(65537, 257)
