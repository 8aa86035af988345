"""What the norm kernels compile to."""

import pytest
import torch

import gdn_ops
from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.norm.rows import Rows
from tests.harness.offline import compile_only, instructions, resources
from tests.norm.oracle import as_tuple


def train(function, *tensors):
    results = as_tuple(function(*(tensor.requires_grad_() for tensor in tensors)))
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def heads_of_projection(tokens, heads=4):
    return bf16(1, tokens, 1032)[..., 8 : 8 + heads * 128].view(1, tokens, heads, 128)


def test_slices_of_a_projection_are_read_in_place():
    for view in (heads_of_projection(5), bf16(5, 4, 256)[..., 128:], bf16(128).expand(5, 128)):
        dense = bf16(*view.shape)
        tensors = Rows.of(dense, view).tensors
        assert tensors[0] is dense and tensors[1] is view


def test_no_row_count_or_stride_compiles_a_kernel():
    with compile_only(90) as kernels:
        for tokens, heads in [(1, 1), (1, 4), (16, 4), (17, 3), (1025, 1), (0, 4), (4096, 8)]:
            gate = heads_of_projection(tokens, heads)
            train(gdn_ops.gated_rms_norm, bf16(*gate.shape), gate, bf16(128))
    assert len({kernel.hash for kernel in kernels}) == 3


@pytest.mark.parametrize(
    ("function", "width"),
    [
        (lambda x, other, weight: gdn_ops.l2norm(x), 128),
        (gdn_ops.gated_rms_norm, 128),
        (lambda x, other, weight: gdn_ops.rms_norm(x, weight, residual=other), 2048),
        (lambda x, other, weight: gdn_ops.rms_norm(x, weight), 4096),
    ],
    ids=["l2norm", "gated", "add + RMS", "RMS"],
)
def test_usual_rows_move_16_bytes_at_a_time_and_do_not_spill(function, width):
    with compile_only(90) as kernels:
        train(function, bf16(3, width), bf16(3, width), bf16(width))
    for kernel in kernels[:2]:
        opcodes = instructions(kernel).elements()
        wide = [".128" in name for name in opcodes if name.startswith(("LDG.", "LDGSTS."))]
        assert any(wide) and wide.count(False) <= 1  # backward reads a short weight just once
        assert resources(kernel).stack == 0


@pytest.mark.parametrize("width", [2048, 8192, 16384, 16392])
def test_every_input_in_fp32_fits_the_smallest_shared_memory(width):
    def function(x, x1, rowscale, weight, weight1):
        return gdn_ops.layer_norm(
            x, weight, x1=x1, weight1=weight1, rowscale=rowscale, prenorm=True
        )

    shapes = [(2, width), (2, width), (2,), (width,), (width,)]
    with compile_only(89) as kernels:
        train(function, *map(torch.empty, shapes))
    assert max(kernel.metadata.shared for kernel in kernels) <= KNOWN_GPUS[89].shared_memory
