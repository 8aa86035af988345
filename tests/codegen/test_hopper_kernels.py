"""The Hopper forward's registers. One too many, and ptxas runs every product alone."""

import re

import pytest
import torch

from gdn_ops._runtime.cute_cache import compile_options
from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.chunk.hopper.kernel_cute import compile_forward
from gdn_ops.chunk.hopper.shared_cute import SHARED_BYTES
from gdn_ops.chunk.hopper.variant import Variant
from tests.support.offline import disassemble

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    "variant",
    [
        Variant(BF16, BF16, BF16, FP32, FP32, True, True),
        pytest.param(Variant(BF16, FP32, FP32, None, None, False, False), marks=pytest.mark.slow),
        pytest.param(Variant(FP16, FP16, FP16, FP16, FP16, True, True), marks=pytest.mark.slow),
        pytest.param(
            Variant(BF16, BF16, BF16, FP32, FP32, True, True, FP32), marks=pytest.mark.slow
        ),
        pytest.param(
            Variant(FP16, FP16, FP16, FP16, FP16, True, True, FP16), marks=pytest.mark.slow
        ),
    ],
    ids=["layer", "plain", "fp16", "pooled", "pooled fp16"],
)
def test_nothing_spills_and_products_overlap(variant, tmp_path):
    compile_forward(variant, f"{compile_options(90)} --keep-cubin --dump-dir {tmp_path}")
    (cubin,) = (path.read_bytes() for path in tmp_path.glob("*.cubin"))
    assert re.findall(r"STACK:(\d+)", disassemble(cubin, "-res-usage")) == ["0"] * 3
    sass = disassemble(cubin)
    assert 0 < sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA") / 2
    assert all(name in sass for name in ("UTMALDG", "UTMASTG", "USETMAXREG"))


def test_the_block_fits_in_shared_memory():
    assert SHARED_BYTES <= KNOWN_GPUS[90].shared_memory
