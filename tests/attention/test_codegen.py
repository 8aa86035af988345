"""The attention kernels' registers and shared memory."""

import re

import pytest
import torch

import gdn_ops
from gdn_ops._runtime.cute_cache import compile_options
from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.attention.arguments import Attention, AttentionBackward
from gdn_ops.attention.ops import attention_backward_op
from gdn_ops.attention.sm90.backward import variant as backward
from gdn_ops.attention.sm90.backward.kernel_cute import compile_backward
from gdn_ops.attention.sm90.kernel_cute import compile_forward
from gdn_ops.attention.sm90.launch import TILINGS
from gdn_ops.attention.sm90.smem_cute import smem_bytes
from gdn_ops.attention.sm90.variant import Variant
from tests.attention.support import make_attention
from tests.harness.offline import compile_only, disassemble, wgmma_swizzles

VARIANTS = [
    Variant(torch.bfloat16, dim, 6, consumers, *tiling, 0)
    for (consumers, dim), tiling in TILINGS.items()
]
VARIANTS += [
    Variant(torch.float16, 256, 8, 2, 64, 2, 16),
    Variant(torch.float16, 96, 1, 1, 128, 3, 8),
]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda x: f"{x.consumers}x{x.dim}-{x.page_box}")
def test_nothing_spills_and_mmas_overlap(variant, tmp_path):
    compile_forward(variant, f"{compile_options(90)} --keep-cubin --dump-dir {tmp_path}")
    (cubin,) = (path.read_bytes() for path in tmp_path.glob("*.cubin"))
    assert re.findall(r"STACK:(\d+)", disassemble(cubin, "-res-usage")) == ["0"]
    sass = disassemble(cubin)
    # The first QK MMA, the last PV MMA, and both of them in each of two loops.
    assert sass.count("WARPGROUP.DEPBAR") == 6 and "UTMALDG" in sass
    assert ("USETMAXREG" in sass) == (variant.consumers > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "group", "adds_dq", "waits"),
    [(128, 6, True, 11), (128, 1, False, 14), (256, 6, False, 12)],
)
def test_nothing_in_the_backward_spills_or_is_serialized(dim, group, adds_dq, waits, tmp_path):
    variant = backward.Variant(torch.bfloat16, dim, group, adds_dq)
    compile_backward(variant, f"{compile_options(90)} --keep-cubin --dump-dir {tmp_path}")
    (cubin,) = (path.read_bytes() for path in tmp_path.glob("*.cubin"))
    assert re.findall(r"STACK:(\d+)", disassemble(cubin, "-res-usage")) == ["0"]
    assert disassemble(cubin).count("WARPGROUP.DEPBAR") == waits


def test_every_hopper_block_fits_in_shared_memory():
    assert max(map(smem_bytes, VARIANTS)) <= KNOWN_GPUS[90].shared_memory


@pytest.mark.slow
@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("dim", [128, 256])
def test_the_largest_portable_tiles_fit_in_shared_memory(dim, queries, arch):
    arguments = make_attention("cpu", "cache", (queries,), (90,), (6, 1), dim, gated=True)
    with compile_only(arch) as kernels:
        gdn_ops.gqa_attention(**arguments, backend="triton")
    assert kernels[0].metadata.shared <= KNOWN_GPUS[arch].shared_memory


@pytest.mark.slow
@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("dim", [128, 256])
def test_the_portable_backward_s_tiles_fit_in_shared_memory(dim, arch):
    call = Attention(**make_attention("cpu", heads=(6, 1), dim=dim), backend="triton")
    lse = torch.zeros(call.q.shape[:3]).mT
    with compile_only(arch) as kernels:
        attention_backward_op(AttentionBackward(call.q, call.q, lse, False, call))
    assert max(kernel.metadata.shared for kernel in kernels) <= KNOWN_GPUS[arch].shared_memory


@pytest.mark.slow
@pytest.mark.parametrize("dim", [16, 32, 96, 256])
def test_the_portable_kernels_wgmma_tiles_have_one_width(dim):
    call = Attention(**make_attention("cpu", heads=(6, 1), dim=dim), backend="triton")
    with compile_only(90) as kernels:
        output, _ = gdn_ops.gqa_attention(call.q.requires_grad_(), call.k, call.v, backend="triton")
        output.sum().backward()
    assert max(len(wgmma_swizzles(kernel)) for kernel in kernels) == 1
