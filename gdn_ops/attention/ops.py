"""`gdn::gqa_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops.attention.arguments import SCHEMA, Attention
from gdn_ops.attention.autograd import register_attention_autograd
from gdn_ops.attention.forward_triton import launch_forward
from gdn_ops.attention.reference import reference_forward
from gdn_ops.attention.sm90.launch import (
    hopper_obstacle,
    launch_hopper_forward,
    repeat_hopper_forward,
)


def choose_attention_backend(backend: str, q: Tensor, k: Tensor, page_table: Tensor | None) -> str:
    obstacle = hopper_obstacle(k, page_table, gpu_of(q.device))
    # AOTInductor builds Triton kernels into a package, but would have to call Python for CuTe DSL.
    chosen = choose_backend(backend, q.device, obstacle, not torch.compiler.is_exporting())
    if chosen != "reference" and q.dtype == torch.float32:
        raise TypeError(
            "q must have dtype torch.bfloat16 or torch.float16 for the attention kernels, got "
            "torch.float32; cast it, use autocast, or pass backend='reference'"
        )
    return chosen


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
    may_repeat = backend == "cute" or (backend == "auto" and q.is_cuda)
    if may_repeat and not is_traced(q) and (results := repeat_hopper_forward(call, gpu)):
        return results
    call.check()
    chosen = choose_attention_backend(backend, q, k, page_table)
    if chosen == "reference":
        return _reference_op(*call)
    if chosen == "cute":
        return _hopper_op(*call) if is_traced(q) else launch_hopper_forward(call, gpu)
    with on_device_of(q):
        return launch_forward(call, gpu)


# Opaque, because no tracer can look into a CuTe DSL launch.
@custom_op("gdn::_gqa_attention_hopper", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)")
def _hopper_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Attention(*arguments)
    gpu = gpu_of(call.q.device)
    return repeat_hopper_forward(call, gpu) or launch_hopper_forward(call, gpu)


# Opaque, because the reference loops over sequences and reads their lengths.
@custom_op(
    "gdn::_gqa_attention_reference", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)"
)
def _reference_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    return reference_forward(Attention(*arguments))


_hopper_op.register_fake(lambda *arguments: Attention(*arguments).new_outputs())
_reference_op.register_fake(lambda *arguments: Attention(*arguments).new_outputs())
register_attention_autograd(gqa_attention_op)
