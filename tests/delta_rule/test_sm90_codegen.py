"""The Hopper kernels' registers. One too many, and ptxas serialises every MMA."""

import re

import pytest
import torch

from gdn_ops._runtime.cute_cache import compile_options
from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.delta_rule.chunked.sm90.backward import smem_cute as backward_smem
from gdn_ops.delta_rule.chunked.sm90.backward.kernel_cute import compile_backward
from gdn_ops.delta_rule.chunked.sm90.backward.prepare_cute import compile_prepare
from gdn_ops.delta_rule.chunked.sm90.backward.variant import PrepareVariant
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Variant as BackwardVariant
from gdn_ops.delta_rule.chunked.sm90.channels import fused_cute, scan_cute
from gdn_ops.delta_rule.chunked.sm90.channels.kernel_cute import compile_channels
from gdn_ops.delta_rule.chunked.sm90.channels.variant import ChannelVariant
from gdn_ops.delta_rule.chunked.sm90.forward.kernel_cute import compile_forward
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import SMEM_BYTES
from gdn_ops.delta_rule.chunked.sm90.forward.variant import Variant
from tests.harness.offline import disassemble

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def checked_sass(build, variant, kernels, folder, spilling=()):
    build(variant, f"{compile_options(90)} --keep-cubin --dump-dir {folder}")
    (cubin,) = (path.read_bytes() for path in folder.glob("*.cubin"))
    stacks = re.findall(r"Function (\w+).*\n.*STACK:(\d+)", disassemble(cubin, "-res-usage"))
    assert len(stacks) == kernels
    for name, stack in stacks:
        assert int(stack) <= (64 if any(word in name for word in spilling) else 0), name
    sass = disassemble(cubin)
    assert 0 < sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA") / 2
    return sass


@pytest.mark.parametrize(
    "variant",
    [
        Variant(BF16, BF16, BF16, FP32, FP32, True, True),
        pytest.param(Variant(BF16, FP32, FP32, None, None, False, False), marks=pytest.mark.slow),
        pytest.param(Variant(FP16, FP16, FP16, FP16, FP16, True, True), marks=pytest.mark.slow),
        pytest.param(
            Variant(BF16, BF16, BF16, FP32, FP32, True, True, FP32, "V"), marks=pytest.mark.slow
        ),
        pytest.param(
            Variant(BF16, BF16, BF16, FP32, FP32, True, True, BF16, "K"), marks=pytest.mark.slow
        ),
        pytest.param(
            Variant(FP16, FP16, FP16, FP16, FP16, True, True, FP16, "strided"),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Variant(BF16, BF16, BF16, FP32, FP32, True, True, FP32, "V", K=96, V=192),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["layer", "plain", "fp16", "pooled", "pooled bf16", "pooled fp16", "OLMo"],
)
def test_nothing_spills_and_products_overlap(variant, tmp_path):
    sass = checked_sass(compile_forward, variant, 3, tmp_path)
    assert all(name in sass for name in ("UTMALDG", "UTMASTG", "USETMAXREG"))


@pytest.mark.parametrize(
    "variant",
    [
        BackwardVariant(BF16, True),
        pytest.param(BackwardVariant(BF16, False), marks=pytest.mark.slow),
        pytest.param(BackwardVariant(FP16, True), marks=pytest.mark.slow),
    ],
    ids=["layer", "plain", "fp16"],
)
def test_the_backward_spills_nothing_and_overlaps_its_products(variant, tmp_path):
    sass = checked_sass(compile_backward, variant, 2, tmp_path)
    assert all(name in sass for name in ("UTMALDG", "UTMASTG", "UTMAREDG", "USETMAXREG"))


@pytest.mark.parametrize(
    "variant",
    [
        PrepareVariant(BF16, True, BF16, BF16, FP32, FP32, True),
        pytest.param(
            PrepareVariant(BF16, False, FP32, FP32, None, None, False), marks=pytest.mark.slow
        ),
        pytest.param(
            PrepareVariant(FP16, True, FP16, FP16, FP16, FP16, True), marks=pytest.mark.slow
        ),
    ],
    ids=["layer", "plain", "fp16"],
)
def test_the_backward_s_prepare_spills_nothing_and_branches_by_warp(variant, tmp_path):
    compile_prepare(variant, f"{compile_options(90)} --keep-cubin --dump-dir {tmp_path}")
    (cubin,) = (path.read_bytes() for path in tmp_path.glob("*.cubin"))
    assert re.findall(r"STACK:(\d+)", disassemble(cubin, "-res-usage")) == ["0"]
    sass = disassemble(cubin)
    assert "HMMA" in sass and not re.search(r"@!?P\d +HMMA", sass)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        ChannelVariant(BF16, FP32, FP32, None, None, False, False),
        ChannelVariant(BF16, BF16, BF16, FP32, FP32, True, True),
        ChannelVariant(BF16, BF16, BF16, FP32, FP32, True, True, BF16, "K", is_bounded=True),
    ],
    ids=["plain", "layer", "pooled"],
)
def test_per_channel_gates_spill_little_and_overlap_their_products(variant, tmp_path):
    checked_sass(compile_channels, variant, 6, tmp_path, spilling=["fused_kernel"])


def test_the_blocks_fit_in_shared_memory():
    largest = max(SMEM_BYTES, backward_smem.SMEM_BYTES, scan_cute.SMEM_BYTES, fused_cute.SMEM_BYTES)
    assert largest <= KNOWN_GPUS[90].shared_memory
