"""Causal grouped-query attention, forward, in bf16."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import gdn_ops
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

Contender = Callable[[Tensor, Tensor, Tensor], object]  # of q, k and v


def flash_attention_4(q: Tensor, k: Tensor, v: Tensor) -> object:
    from flash_attn.cute.interface import flash_attn_func

    return flash_attn_func(q, k, v, causal=True)


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Its causal mask is aligned to the first key, so a single query goes without."""
    with sdpa_kernel(backend):
        inputs = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return F.scaled_dot_product_attention(*inputs, is_causal=q.shape[1] > 1, enable_gqa=True)


CONTENDERS: dict[str, Contender] = {
    OURS: functools.partial(gdn_ops.gqa_attention, causal=True),
    f"{OURS} triton": functools.partial(gdn_ops.gqa_attention, causal=True, backend="triton"),
    "FlashAttention-4": flash_attention_4,
    "SDPA cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "SDPA flash": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
}


def make_call(contender: str, q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> Call:
    shapes = (q_shape, k_shape, k_shape)
    inputs = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    return functools.partial(CONTENDERS[contender], *inputs)


def row(batch: int, queries: int, keys: int, heads: int, kv_heads: int, dim: int) -> Row:
    shapes = (batch, queries, heads, dim), (batch, keys, kv_heads, dim)
    contenders: dict[str, Callable[[], Call]] = {
        name: functools.partial(make_call, name, *shapes) for name in CONTENDERS
    }
    traffic = 4 * batch * dim * (queries * heads + keys * kv_heads)
    return Row(
        "attention", f"{heads}/{kv_heads}x{dim} {batch}x{queries} of {keys}", traffic, contenders
    )


ROWS = [
    row(1, 8192, 8192, 16, 2, 256),
    row(1, 8192, 8192, 32, 8, 128),
    row(64, 1, 8192, 16, 2, 256),
    row(1, 1, 32768, 16, 2, 256),
]
