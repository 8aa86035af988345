"""`gdn::gqa_attention` and its backward, for which it saves its inputs, output and log-sum-exp."""

import torch
from torch import Tensor

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import Attention, AttentionBackward
from gdn_ops.attention.flash_backward import flash_backward
from gdn_ops.attention.forward_triton import launch_forward
from gdn_ops.attention.reference import reference_backward, reference_forward
from gdn_ops.attention.sm90.launch import launch_hopper_forward, unsupported_reason


def choose_attention_backend(backend: str, q: Tensor, k: Tensor, page_table: Tensor | None) -> str:
    reason = unsupported_reason(k, page_table, gpu_of(q.device))
    chosen = choose_backend(backend, q.device, reason, prefer_cute=True)
    if chosen != "reference" and q.dtype == torch.float32:
        raise TypeError(
            "q must have dtype torch.bfloat16 or torch.float16 for the attention kernels, got "
            "torch.float32; cast it, use autocast, or pass backend='reference'"
        )
    return chosen


@define_op(
    "gqa_attention",
    check=Attention.check,
    choose=lambda call: choose_attention_backend(call.backend, call.q, call.k, call.page_table),
    fake=Attention.new_outputs,
)
def attention_op(call: Attention, backend: str, launch: Launch) -> tuple[Tensor, Tensor]:
    if backend == "reference":
        return reference_forward(call)
    if call.is_empty:  # TMA takes no empty tensor
        return call.outputs_without_keys()
    run = launch_hopper_forward if backend == "cute" else launch_forward
    return run(call, gpu_of(call.q.device), launch)


def _choose_backward(call: AttentionBackward) -> str:
    return "flash" if call.output.is_cuda and call.forward.backend != "reference" else "reference"


@define_op("_gqa_attention_backward", choose=_choose_backward, fake=AttentionBackward.new_gradients)
def attention_backward_op(call: AttentionBackward, backend: str, launch: Launch) -> list[Tensor]:
    if backend == "reference":
        return reference_backward(call.forward, call.d_output)
    gradients = flash_backward(call.forward, call.d_output, call.output, call.lse)
    return [x.contiguous() for x in gradients]


@attention_op.register_backward(save=lambda call, results: (*results, call), constant=[1])
def _gradients(
    saved: tuple[Tensor, Tensor, Attention], d_output: Tensor, d_lse: None
) -> dict[str, Tensor | None]:
    output, lse, call = saved
    d_gate = None
    if call.gate is not None:
        d_output, output, d_gate = _undo_gate(d_output, output, lse, call.gate)
    backward = AttentionBackward(d_output, output, lse, call._replace(gate=None))
    d_q, d_k, d_v = attention_backward_op(backward)
    return {"q": d_q, "k": d_k, "v": d_v, "gate": d_gate}


def _undo_gate(
    d_output: Tensor, output: Tensor, lse: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient and the value of the output before its gate, and the gate's gradient.

    Where a nearly shut gate has cost the output its precision, it shrinks the gradient as much.
    """
    gate = gate.float().masked_fill(lse.isneginf().mT[..., None], 0)  # padding may hold anything
    opening, d_gated, gated = gate.sigmoid(), d_output.float(), output.float()
    largest = torch.finfo(output.dtype).max
    plain = torch.where(opening > 0, gated / opening, 0).clamp(-largest, largest)
    d_gate = d_gated * gated * (-gate).sigmoid()
    return (d_gated * opening).to(output.dtype), plain.to(output.dtype), d_gate.to(output.dtype)
