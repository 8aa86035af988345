"""What fla's entry points of the delta rule share, with a decay for each head or each channel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops._runtime.checks import (
    MAX_HEAD_DIM,
    check_dtype,
    check_optional_tensors,
    check_rank,
    check_shape,
    check_tensors,
)
from gdn_ops.adapters.fla._keywords import check_host_copy

# transformers hands its models' keywords on to whichever function is bound as the delta rule.
_MODEL_KEYWORDS = (
    "cache_position",
    "cu_seq_lens_k",
    "cu_seq_lens_q",
    "input_ids",
    "is_causal",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "seq_idx",
    "use_cache",
)
KEYWORDS = ("transpose_state_layout", *_MODEL_KEYWORDS)


def is_v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    if state_v_first and "transpose_state_layout" in kwargs:
        raise ValueError("pass state_v_first or its old name transpose_state_layout, got both")
    return kwargs.get("transpose_state_layout", state_v_first)


def check_packing_hints(
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
    use_graph: bool,
    max_num_seqs: int | None,
) -> None:
    check_optional_tensors(cu_seqlens=cu_seqlens)
    check_host_copy(cu_seqlens, cu_seqlens_cpu)
    if use_graph and cu_seqlens is not None and max_num_seqs is not None:
        if cu_seqlens.numel() != max_num_seqs + 1:
            raise ValueError(
                f"cu_seqlens must have max_num_seqs + 1 = {max_num_seqs + 1} entries, "
                f"got {int(cu_seqlens.numel())}"
            )


def beta_options(sigmoid: bool, allow_neg_eigval: bool) -> dict[str, Any]:
    if allow_neg_eigval and not sigmoid:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True, got False")
    return {"sigmoid_beta": bool(sigmoid), "beta_scale": 2.0 if allow_neg_eigval else 1.0}


def call_rule(
    rule: Callable[..., tuple[Tensor, Tensor | None]],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor],
    typed_as: Tensor,
    initial_state: Tensor | None,
    v_first: bool,
    scale: float | None,
    by_channel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta = inputs
    K, V = _check_heads(q, k, v, initial_state, v_first)
    check_tensors(beta=beta)
    if beta.dim() == 4:
        raise NotImplementedError("gdn_ops does not support fla's beta per value channel")
    if g is None:
        if options["A_log"] is not None:
            raise ValueError("use_gate_in_kernel needs g, got None")
        g = v.new_zeros(v.shape[:3], dtype=torch.float32)
    check_tensors(g=g)
    if by_channel:
        check_shape("g", g, "B, T, HV, K", (*v.shape[:3], K))
    else:
        check_rank("g", g, "B, T, HV")
    if v_first and initial_state is not None:
        initial_state = initial_state.mT

    is_autocast = not q.is_meta and torch.is_autocast_enabled(q.device.type)
    if not is_autocast and not q.dtype == k.dtype == v.dtype:
        q, k, v = q.float(), k.float(), v.float()  # the only dtype that holds any two of them

    # Zeros add nothing to a product or a norm, and their part of the state stays zero.
    more_keys, more_values = -K % 16, -V % 16
    if more_keys:
        q, k = F.pad(q, (0, more_keys)), F.pad(k, (0, more_keys))
    if more_keys and by_channel:
        g = F.pad(g, (0, more_keys))
        if (dt_bias := options["dt_bias"]) is not None:
            check_shape("dt_bias", dt_bias, "HV * K", (v.shape[2] * K,))
            options["dt_bias"] = F.pad(dt_bias.reshape(-1, K), (0, more_keys)).flatten()
    if more_values:
        v = F.pad(v, (0, more_values))
    if initial_state is not None and (more_keys or more_values):
        initial_state = F.pad(initial_state, (0, more_values, 0, more_keys))

    scale = K**-0.5 if scale is None else scale
    o, state = rule(q, k, v, g, beta, initial_state=initial_state, scale=scale, **options)

    # fla's callers may rely on dense strides.
    if more_values:
        o = o[..., :V].contiguous()
    if state is not None and (more_keys or more_values or v_first):
        state = state[..., :K, :V]
        state = (state.mT if v_first else state).contiguous()
    return o if is_autocast or o.dtype == typed_as.dtype else o.to(typed_as.dtype), state


def _check_heads(
    q: Tensor, k: Tensor, v: Tensor, initial_state: Tensor | None, v_first: bool
) -> tuple[int, int]:
    """What the op could no longer tell once they are cast and padded. Returns K and V."""
    check_tensors(q=q, k=k, v=v)
    check_optional_tensors(initial_state=initial_state)
    for name, x, layout in (
        ("q", q, "B, T, H, K"),
        ("k", k, "B, T, H, K"),
        ("v", v, "B, T, HV, V"),
    ):
        check_rank(name, x, layout)
        check_dtype(name, x)
        if not 1 <= int(x.shape[3]) <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name} must have a head size from 1 to {MAX_HEAD_DIM}, got {int(x.shape[3])}"
            )
    check_shape("k", k, "B, T, H, K", q.shape)
    K, V = int(k.shape[3]), int(v.shape[3])
    if initial_state is not None:
        layout, sizes = ("N, HV, V, K", (V, K)) if v_first else ("N, HV, K, V", (K, V))
        check_rank("initial_state", initial_state, layout)
        check_shape("initial_state", initial_state, layout, (*initial_state.shape[:2], *sizes))
    return K, V
