"""How inputs of any layout reach the kernels."""

from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.launch import unit_stride, with_aligned_rows

KEY_STRIDES = ["k_batch_stride", "k_token_stride", "k_head_stride"]
VALUE_STRIDES = ["v_batch_stride", "v_token_stride", "v_head_stride"]


def with_strides(x: Tensor) -> tuple[Tensor, int, int, int]:
    """`[B, T, heads, dim]` input with aligned rows, and its outer strides in stride units."""
    x = with_aligned_rows(x)
    return x, unit_stride(x, 0), unit_stride(x, 1), unit_stride(x, 2)


def key_constants(k: Tensor, beta: Tensor, chunk_size: int) -> dict[str, int]:
    """The compile-time arguments that every kernel over keys takes."""
    return {
        "H": int(k.shape[2]),
        "HV": int(beta.shape[2]),
        "K": int(k.shape[3]),
        "CHUNK": chunk_size,
        "num_warps": chunk_size // 16,  # a warp's MMA has 16 rows
        "num_stages": 2,
    }


def has_no_tokens(sequences: Sequences) -> bool:
    return sequences.number == 0 or sequences.length == 0
