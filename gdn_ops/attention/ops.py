"""`gdn::gqa_attention` and its backward, for which it saves its inputs, output and log-sum-exp."""

import torch
from torch import Tensor

from gdn_ops._runtime.autocast import cast
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_traced
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops._runtime.vmap import Batching
from gdn_ops.attention.arguments import DIFFERENTIABLE, Attention, AttentionBackward
from gdn_ops.attention.backward.gradients_triton import launch_backward
from gdn_ops.attention.backward.pages import through_pages
from gdn_ops.attention.forward_triton import launch_forward
from gdn_ops.attention.layout import backward_layout
from gdn_ops.attention.reference import reference_backward, reference_forward
from gdn_ops.attention.sm90.backward.launch import HOPPER_HEAD_DIMS, launch_hopper_backward
from gdn_ops.attention.sm90.launch import launch_hopper_forward, unsupported_reason


def choose_attention_backend(backend: str, q: Tensor, k: Tensor, page_table: Tensor | None) -> str:
    reason = unsupported_reason(k, page_table, gpu_of(q.device))
    chosen = choose_backend(backend, q.device, reason, prefer_cute=True)
    if chosen != "reference" and q.dtype == torch.float32:
        remedy = "cast it, use autocast" if page_table is None else "cast it and the pages"
        raise TypeError(
            "q must have dtype torch.bfloat16 or torch.float16 for the attention kernels, got "
            f"torch.float32; {remedy}, or pass backend='reference'"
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
    """The Hopper forward takes more head sizes than its backward."""
    q, backend = call.forward.q, call.forward.backend
    if int(q.shape[3]) not in HOPPER_HEAD_DIMS and backend in ("auto", "cute"):
        return choose_backend("auto", q.device)
    return choose_attention_backend(backend, q, call.forward.k, None)


@define_op(
    "_attention_backward", choose=_choose_backward, fake=lambda call: list(call.new_gradients())
)
def attention_backward_op(call: AttentionBackward, backend: str, launch: Launch) -> list[Tensor]:
    if backend == "reference":
        return reference_backward(call)
    if call.forward.is_empty:
        return [x.zero_() for x in call.new_gradients()]
    run, gpu = (
        launch_hopper_backward if backend == "cute" else launch_backward,
        gpu_of(call.lse.device),
    )
    if call.forward.page_table is None:
        return list(run(backward_layout(call), gpu, launch))
    return list(through_pages(call, lambda x: run(backward_layout(x), gpu, UNRECORDED)))


@attention_op.register_backward(save=lambda call, results: (*results, call), constant=[1])
def _gradients(
    saved: tuple[Tensor, Tensor, Attention], d_output: Tensor, d_lse: None
) -> dict[str, Tensor]:
    output, lse, call = saved
    deterministic = torch.are_deterministic_algorithms_enabled()
    gradients = attention_backward_op(AttentionBackward(d_output, output, lse, deterministic, call))
    named = zip(DIFFERENTIABLE, gradients, strict=True)
    return {name: x for name, x in named if getattr(call, name) is not None}


@attention_op.register_autocast
def _cast(call: Attention, dtype: torch.dtype) -> Attention:
    """Pages are a pool, which is never copied, so the queries take their dtype."""
    if call.page_table is not None and isinstance(call.k, Tensor):
        return cast(call, ("q", "gate"), call.k.dtype)
    return cast(call, DIFFERENTIABLE, dtype)


@attention_op.register_flops
def _flops(call: Attention) -> int:
    """As torch counts its own attention: a causal mask saves nothing, and lengths are read."""
    batch, tokens, heads, dim = call.q.shape
    if is_traced(call.q):
        return 4 * batch * tokens * call.capacity * heads * dim

    def lengths(cu_seqlens: Tensor, total: int) -> Tensor:
        return cu_seqlens.clamp(0, total).diff().clamp(min=0).long()

    queries = tokens if call.cu_seqlens is None else lengths(call.cu_seqlens, tokens)
    if call.key_cu_seqlens is not None:
        keys = lengths(call.key_cu_seqlens, call.capacity)
    else:
        keys = call.q.new_full((call.sequences,), call.capacity, dtype=torch.int64)
        if call.key_lengths is not None:
            keys = keys.minimum(call.key_lengths)
        if call.key_starts is not None:
            keys = keys - call.key_starts.clamp(min=0)
    return 4 * int((queries * keys.clamp(min=0)).sum()) * heads * dim


def _can_fold(call: Attention) -> bool:
    return call.cu_seqlens is None and call.page_table is None


attention_backward_op.register_flops(lambda call: 5 * _flops(call.forward) // 2)  # scores again
attention_op.register_batching(Batching(_can_fold))
attention_backward_op.register_batching(Batching(lambda call: _can_fold(call.forward)))
