"""Bad input to the WY stages is named."""

import pytest
import torch

import gdn_ops

SHAPES = {
    "g": (2, 5, 4),
    "k": (2, 5, 2, 16),
    "v": (2, 5, 4, 32),
    "beta": (2, 5, 4),
    "g_cumsum": (2, 5, 4),
    "A": (2, 5, 4, 64),
}
TENSORS = {
    "chunk_gate_cumsum": ("g",),
    "wy_inverse": ("k", "beta", "g_cumsum"),
    "recompute_w_u": ("k", "v", "beta", "g_cumsum", "A"),
}
for_functions = pytest.mark.parametrize("function", TENSORS)
for_tensors = pytest.mark.parametrize(
    "function, name", [(function, name) for function, names in TENSORS.items() for name in names]
)


def call(function, **changes):
    arguments = {name: torch.zeros(SHAPES[name]) for name in TENSORS[function]}
    return getattr(gdn_ops, function)(**arguments | changes)


@for_tensors
def test_every_tensor_is_checked(function, name):
    with pytest.raises(TypeError, match=f"^{name} must be a tensor, got NoneType"):
        call(function, **{name: None})
    with pytest.raises(TypeError, match=f"^{name} must have dtype .* got torch.float64"):
        call(function, **{name: torch.zeros(SHAPES[name]).double()})
    with pytest.raises(ValueError, match=rf"^{name} must have shape .* got \[5, "):
        call(function, **{name: torch.zeros(SHAPES[name][1:])})
    if name != TENSORS[function][0]:
        with pytest.raises(ValueError, match=f"^{name} must be on the device of k"):
            call(function, **{name: torch.zeros(SHAPES[name], device="meta")})


@pytest.mark.parametrize(
    "function, name, shape, message",
    [
        ("wy_inverse", "k", (2, 5, 2, 24), "k must have a head size .* got 24"),
        ("wy_inverse", "k", (2, 5, 3, 16), "beta must have a positive multiple of the 3 heads"),
        ("wy_inverse", "beta", (2, 6, 4), r"beta .* = \[2, 5, 4\], got \[2, 6, 4\]"),
        ("wy_inverse", "g_cumsum", (2, 5, 2), r"g_cumsum .* = \[2, 5, 4\], got \[2, 5, 2\]"),
        ("recompute_w_u", "k", (2, 5, 3, 16), "v must have a positive multiple of the 3 heads"),
        ("recompute_w_u", "v", (2, 5, 4, 272), "v must have a head size .* got 272"),
        ("recompute_w_u", "v", (1, 5, 4, 32), r"v .* = \[2, 5, 4, 32\], got \[1, 5, 4, 32\]"),
        ("recompute_w_u", "beta", (2, 5, 2), r"beta .* = \[2, 5, 4\], got \[2, 5, 2\]"),
        ("recompute_w_u", "A", (2, 5, 4, 48), r"A .* chunk size in \[16, 32, 64\]"),
        ("recompute_w_u", "A", (2, 5, 2, 64), r"A .* = \[2, 5, 4, 64\], got \[2, 5, 2, 64\]"),
    ],
)
def test_sizes_must_agree(function, name, shape, message):
    with pytest.raises(ValueError, match=message):
        call(function, **{name: torch.zeros(shape)})


@for_functions
@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"cu_seqlens": [0, 5]}, TypeError, "cu_seqlens must be a tensor or None, got list"),
        ({"cu_seqlens": torch.zeros(2)}, TypeError, "cu_seqlens must have dtype"),
        ({"cu_seqlens": torch.tensor([0, 5])}, ValueError, "batch size of 1, got 2"),
        ({"backend": None}, ValueError, "backend must be one of"),
        ({"backend": "triton"}, ValueError, "needs CUDA tensors"),
    ],
)
def test_common_options(function, change, error, message):
    with pytest.raises(error, match=message):
        call(function, **change)


@pytest.mark.parametrize("function", ["chunk_gate_cumsum", "wy_inverse"])
def test_chunk_size(function):
    with pytest.raises(ValueError, match=r"chunk_size must be one of \[16, 32, 64\], got 128"):
        call(function, chunk_size=128)
    with pytest.raises(TypeError, match="chunk_size must be an int, got float"):
        call(function, chunk_size=64.0)


def test_out_dtype():
    with pytest.raises(ValueError, match="out_dtype must be one of .* got torch.float64"):
        call("wy_inverse", out_dtype=torch.float64)
