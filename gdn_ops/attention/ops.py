"""`gdn::gqa_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import on_device_of
from gdn_ops.attention.arguments import SCHEMA, Attention
from gdn_ops.attention.autograd import register_attention_autograd
from gdn_ops.attention.forward_triton import launch_forward
from gdn_ops.attention.reference import reference_forward


@triton_op("gdn::gqa_attention", mutates_args=())
def gqa_attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    indices = (cu_seqlens, cu_seqlens_k, key_lengths, key_starts, page_table)
    call, gpu = Attention(q, k, v, gate, *indices, scale, causal), gpu_of(q.device)
    call.check()
    chosen = choose_backend(backend, q.device)
    if chosen == "reference":
        return _reference_op(*call)
    if q.dtype == torch.float32:
        raise TypeError(
            "q must have dtype torch.bfloat16 or torch.float16 for the GPU kernels, got "
            "torch.float32; cast it, or pass backend='reference'"
        )
    with on_device_of(q):
        return launch_forward(call, gpu)


# Opaque, because the reference loops over sequences and reads their lengths.
@custom_op(
    "gdn::_gqa_attention_reference", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)"
)
def _reference_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    return reference_forward(Attention(*arguments))


_reference_op.register_fake(lambda *arguments: Attention(*arguments).new_outputs())
register_attention_autograd(gqa_attention_op)
