"""Causal grouped-query attention, forward plus backward, in bf16."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import gdn_ops
from benchmarks.attention import sdpa
from benchmarks.prefill import RAGGED
from benchmarks.row import OURS, Row
from benchmarks.timer import Call


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    lengths: tuple[int, ...]  # several are packed

    @property
    def name(self) -> str:
        count, equal = len(self.lengths), len(set(self.lengths)) == 1
        tokens = f"{count}x{self.lengths[0]}" if equal else f"{count} ragged"
        return f"{self.heads}/{self.kv_heads}x{self.dim} {tokens}"


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens: Tensor | None
    longest: int


def ours(x: Inputs, backend: Any = "auto") -> Tensor:
    return gdn_ops.gqa_attention(*x[:3], causal=True, cu_seqlens=x.cu_seqlens, backend=backend)[0]


def flash_attention_4(x: Inputs) -> Tensor:
    from flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

    if x.cu_seqlens is None:
        return flash_attn_func(*x[:3], causal=True)[0]
    options = {"cu_seqlens_q": x.cu_seqlens, "cu_seqlens_k": x.cu_seqlens, "causal": True}
    options |= {"max_seqlen_q": x.longest, "max_seqlen_k": x.longest}
    return flash_attn_varlen_func(*(tensor.squeeze(0) for tensor in x[:3]), **options)[0][None]


def cudnn(x: Inputs) -> Tensor:
    """Samples of one length are its batch."""
    inputs = (tensor.view(-1, x.longest, *tensor.shape[2:]) for tensor in x[:3])
    return sdpa(SDPBackend.CUDNN_ATTENTION, *inputs).transpose(1, 2).reshape(x.q.shape)


def make_step(forward: Callable[[Inputs], Tensor], shape: Shape) -> Call:
    def draw(heads: int) -> Tensor:
        size = (1, sum(shape.lengths), heads, shape.dim)
        return torch.randn(size, device="cuda", dtype=torch.bfloat16)

    q, k, v = (draw(heads).requires_grad_() for heads in (shape.heads, *[shape.kv_heads] * 2))
    edges = list(itertools.accumulate(shape.lengths, initial=0))
    cu_seqlens = torch.tensor(edges, device="cuda", dtype=torch.int32) if len(edges) > 2 else None
    inputs, d_output = Inputs(q, k, v, cu_seqlens, max(shape.lengths)), draw(shape.heads)
    return lambda: torch.autograd.grad(forward(inputs), (q, k, v), d_output)


def make_deterministic_step(shape: Shape) -> Call:
    """The mode would also fill every new tensor with NaN, which is no cost of the kernels."""
    step = make_step(ours, shape)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)  # a contender has its own process
    return step


def row(shape: Shape) -> Row:
    forwards: dict[str, Callable[[Inputs], Tensor]] = {
        OURS: ours,
        f"{OURS} triton": functools.partial(ours, backend="triton"),
        "FlashAttention-4": flash_attention_4,
    }
    if len(set(shape.lengths)) == 1:
        forwards["SDPA cuDNN"] = cudnn
    contenders: dict[str, Callable[[], Call]] = {
        name: functools.partial(make_step, forward, shape) for name, forward in forwards.items()
    }
    contenders[f"{OURS} deterministic"] = functools.partial(make_deterministic_step, shape)
    traffic = 12 * sum(shape.lengths) * shape.dim * (shape.heads + shape.kv_heads)
    return Row("attention-backward", shape.name, traffic, contenders, large=traffic > 2**32)


ROWS = [
    row(Shape(16, 2, 256, (8192,))),
    row(Shape(32, 8, 128, (8192,))),
    row(Shape(16, 2, 256, RAGGED)),
    row(Shape(16, 2, 256, (128,) * 256)),
    row(Shape(16, 2, 256, (128,) * 2560)),
]
