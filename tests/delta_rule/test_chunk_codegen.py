"""The chunk kernels at their largest tiles, compiled without a GPU."""

import pytest
import torch

from gdn_ops._runtime.device import KNOWN_GPUS
from tests.delta_rule.chunk_support import (
    draw_cotangents,
    everything,
    make_channel_chunk,
    make_chunk,
)
from tests.harness.offline import (
    compile_only,
    constant_wgmma_operands,
    instructions,
    wgmma_swizzles,
)
from tests.harness.targets import Target

KERNELS = Target("offline", "cpu", "triton")


def compile_both_passes(arch, dims, dtype=torch.bfloat16, by_channel=False):
    options = {"rows": (1, 70), "edges": (0, 70), "dims": dims, "dtype": dtype}
    if by_channel:
        arguments = make_channel_chunk("cpu", "softplus", **options)
    else:
        arguments = make_chunk("cpu", fused=True, **options)
    with compile_only(arch) as kernels:
        everything(KERNELS, arguments, draw_cotangents(arguments))
    return {kernel.name: kernel for kernel in kernels}


@pytest.mark.parametrize(
    ("arch", "dims", "dtype"),
    [
        (89, (128, 256), torch.float16),
        (89, (256, 256), torch.float16),
        (120, (128, 256), torch.float32),
        (120, (256, 256), torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("by_channel", [False, True])
def test_the_largest_tiles_fit_in_the_smallest_shared_memory(arch, dims, dtype, by_channel):
    """The op's cases have heads of 128 in bf16, and are compiled for every architecture."""
    for name, kernel in compile_both_passes(arch, dims, dtype, by_channel).items():
        assert kernel.metadata.shared <= KNOWN_GPUS[arch].shared_memory, name


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_per_channel_gates_fit_at_a_model_s_head_size(arch):
    for name, kernel in compile_both_passes(arch, (128, 128), by_channel=True).items():
        assert kernel.metadata.shared <= KNOWN_GPUS[arch].shared_memory, name


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(128, 128), (48, 48), (16, 48), (128, 16)], ids=str)
@pytest.mark.parametrize("by_channel", [False, True])
def test_no_wgmma_can_meet_a_fault_of_ptxas(dims, by_channel):
    """See the traps in docs/contributing.md."""
    for name, kernel in compile_both_passes(90, dims, by_channel=by_channel).items():
        assert len(wgmma_swizzles(kernel)) <= 1, name
        assert not constant_wgmma_operands(kernel.asm["cubin"]), name


def test_hopper_scans_use_tma_and_unserialised_wgmma():
    kernels = compile_both_passes(90, (128, 128))
    for name in ("prepare_kernel", "forward_scan_kernel", "backward_scans_kernel"):
        opcodes = instructions(kernels[name])
        products = sum(count for opcode, count in opcodes.items() if opcode.startswith("HGMMA"))
        assert 0 < opcodes["WARPGROUP.DEPBAR.LE"] < products / 2, name
        assert ("UTMALDG.2D" in opcodes) == ("scan" in name), name
