"""Bad arguments to the chunked delta rule are named."""

import pytest
import torch

import gdn_ops
from tests.delta_rule.chunk_support import make_chunk

BAD_ARGUMENTS = [
    ("q", lambda x: None, TypeError, "q must be a tensor, got NoneType"),
    ("q", lambda x: x[0], ValueError, r"q must have shape \[B, T, H, K\], got \[6, 2, 32\]"),
    ("q", lambda x: x.double(), TypeError, "q must have dtype .* got torch.float64"),
    ("k", lambda x: x[:, :, :1], ValueError, r"k must .* = \[1, 6, 2, 32\], got \[1, 6, 1, 32\]"),
    ("k", lambda x: x.half(), TypeError, "k must have the dtype of q"),
    ("v", lambda x: x[:, :5], ValueError, "v must have shape"),
    ("v", lambda x: x[:, :, :3], ValueError, "v must have a positive multiple of the 2 heads"),
    ("v", lambda x: x[..., :24], ValueError, "v must have a head size .* got 24"),
    ("v", lambda x: x.repeat(1, 1, 1, 6), ValueError, "v must have a head size .* got 288"),
    ("v", lambda x: x.float(), TypeError, "v must have the dtype of q"),
    ("g", lambda x: x[..., :2], ValueError, r"g must have shape \[B, T, HV\]"),
    ("beta", lambda x: x.int(), TypeError, "beta must have dtype"),
    ("initial_state", lambda x: x.mT, ValueError, r"initial_state must .* = \[2, 4, 32, 48\]"),
    ("initial_state", lambda x: x[:1], ValueError, r"initial_state must have shape \[N, HV"),
    ("cu_seqlens", lambda x: [0, 6], TypeError, "cu_seqlens must be a tensor or None, got list"),
    ("cu_seqlens", lambda x: x.float(), TypeError, "cu_seqlens must have dtype"),
    ("cu_seqlens", lambda x: x[:0], ValueError, r"cu_seqlens must have shape \[N \+ 1\]"),
    ("A_log", lambda x: None, ValueError, "dt_bias .* needs A_log"),
    ("A_log", lambda x: x[:2], ValueError, r"A_log must have shape \[HV\] = \[4\], got \[2\]"),
    ("dt_bias", lambda x: x.long(), TypeError, "dt_bias must have dtype"),
    ("scale", lambda x: float("nan"), ValueError, "scale must be finite"),
    ("beta_scale", lambda x: float("inf"), ValueError, "beta_scale must be finite"),
    ("backend", lambda x: "cuda", ValueError, "backend must be one of"),
    ("backend", lambda x: "cute", ValueError, "backend 'cute' (cannot run|needs CUDA)"),
]


def small(device, rows=(1, 6)):
    return make_chunk(device, rows, (0, 2, 6), dims=(32, 48), fused=True)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_ARGUMENTS)
def test_bad_argument(device, name, spoil, error, message):
    arguments = small(device)
    with pytest.raises(error, match=message):
        gdn_ops.chunk_gated_delta_rule(**arguments | {name: spoil(arguments.get(name))})


def test_packed_input_has_one_row():
    with pytest.raises(ValueError, match="cu_seqlens needs packed input .* got 2"):
        gdn_ops.chunk_gated_delta_rule(**small("cpu", (2, 6)))


def test_all_tensors_share_a_device():
    arguments = small("meta") | {"cu_seqlens": torch.tensor([0, 2, 6])}
    with pytest.raises(ValueError, match="cu_seqlens must be on the device of q, meta, got cpu"):
        gdn_ops.chunk_gated_delta_rule(**arguments)
