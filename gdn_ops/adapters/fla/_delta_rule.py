"""`fla.ops.gated_delta_rule`: its two entry points, and its gate."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gdn_ops
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    MAX_HEAD_DIM,
    check_choice,
    check_dtype,
    check_optional_tensors,
    check_rank,
    check_shape,
    check_tensors,
)
from gdn_ops.adapters.fla._keywords import check_host_copy, check_keywords, refuse

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_gdn_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
]

# transformers hands its models' keywords on to whichever function is bound as the delta rule.
_MODEL_KEYWORDS = (
    "cache_position",
    "cu_seq_lens_k",
    "cu_seq_lens_q",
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
_KEYWORDS = ("transpose_state_layout", *_MODEL_KEYWORDS)
_CHUNK_KEYWORDS = ("use_gate_in_kernel", "A_log", "dt_bias", "chunk_size", *_KEYWORDS)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn_ops.chunk_gated_delta_rule` under fla's names. Returns `(o, final_state or None)`.

    `g=None` is no decay, and o has the dtype of q.

    As in fla, `use_gate_in_kernel`, `A_log`, `dt_bias` and `chunk_size` come through `**kwargs`.
    Unlike there, an unknown keyword raises TypeError, unless transformers forwards it from its
    models. `chunk_size`, `chunk_indices`, `disable_recompute`, `use_graph` and `cu_seqlens_cpu` are
    hints for fla's kernels: they change no result, and ours need none of them.
    """
    refuse(
        cp_context=cp_context is not None,
        return_intermediate_states=return_intermediate_states,
        head_first="head_first" in kwargs,
    )
    check_keywords("the delta rule", kwargs, _CHUNK_KEYWORDS)
    check_choice("chunk_size", kwargs.get("chunk_size", 64), (16, 32, 64))
    check_optional_tensors(cu_seqlens=cu_seqlens)
    check_host_copy(cu_seqlens, cu_seqlens_cpu)
    if use_graph and cu_seqlens is not None and max_num_seqs is not None:
        if cu_seqlens.numel() != max_num_seqs + 1:
            raise ValueError(
                f"cu_seqlens must have max_num_seqs + 1 = {max_num_seqs + 1} entries, "
                f"got {int(cu_seqlens.numel())}"
            )
    return _call(
        gdn_ops.chunk_gated_delta_rule,
        (q, k, v, g, beta),
        q,
        initial_state,
        _is_v_first(state_v_first, kwargs),
        scale=scale,
        cu_seqlens=cu_seqlens,
        output_final_state=bool(output_final_state),  # callers pass use_cache, which may be None
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        **_decay_options(
            kwargs.get("use_gate_in_kernel", False), kwargs.get("A_log"), kwargs.get("dt_bias")
        ),
        **_beta_options(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn_ops.recurrent_gated_delta_rule` under fla's names. Returns `(o, final_state or None)`.

    `g=None` is no decay, `beta=None` is 1, and o has the dtype of v. An unknown keyword raises
    TypeError, as in fla, unless it is one that transformers forwards from its models.
    """
    check_keywords("the delta rule", kwargs, _KEYWORDS)
    refuse(gk=gk is not None, gv=gv is not None)
    check_tensors(v=v)
    check_optional_tensors(beta=beta)
    check_rank("v", v, "B, T, HV, V")
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    elif beta.dim() == 4:
        raise NotImplementedError("gdn_ops does not support fla's beta per value channel")
    return _call(
        gdn_ops.recurrent_gated_delta_rule,
        (q, k, v, g, beta),
        v,
        initial_state,
        _is_v_first(state_v_first, kwargs),
        scale=scale,
        cu_seqlens=cu_seqlens,
        output_final_state=bool(output_final_state),
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        **_decay_options(use_gate_in_kernel, A_log, dt_bias),
        **_beta_options(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )


def fused_gdn_gate(
    g: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`-exp(A_log) * softplus(g + dt_bias)` for g `[..., HV]`, in fp32.

    It is plain PyTorch, which a compiler fuses. `use_gate_in_kernel` saves its launches.
    """
    check_tensors(g=g, A_log=A_log)
    check_optional_tensors(dt_bias=dt_bias)
    check_choice("output_dtype", output_dtype, FLOAT_DTYPES)
    for name, tensor in (("g", g), ("A_log", A_log), ("dt_bias", dt_bias)):
        if tensor is not None:
            check_dtype(name, tensor)
            if name != "g":
                check_shape(name, tensor, "HV", g.shape[-1:])
    shifted = g.float() if dt_bias is None else g.float() + dt_bias
    return (F.softplus(shifted) * -A_log.float().exp()).to(output_dtype)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule


def _is_v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    if state_v_first and "transpose_state_layout" in kwargs:
        raise ValueError("pass state_v_first or its old name transpose_state_layout, got both")
    return kwargs.get("transpose_state_layout", state_v_first)


def _decay_options(in_kernel: bool, A_log: Tensor | None, dt_bias: Tensor | None) -> dict[str, Any]:
    if in_kernel and A_log is None:
        raise ValueError("use_gate_in_kernel needs A_log, got None")
    if not in_kernel and (A_log is not None or dt_bias is not None):
        raise ValueError("A_log and dt_bias need use_gate_in_kernel=True, got False")
    return {"A_log": A_log, "dt_bias": dt_bias}


def _beta_options(sigmoid: bool, allow_neg_eigval: bool) -> dict[str, Any]:
    if allow_neg_eigval and not sigmoid:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True, got False")
    return {"sigmoid_beta": bool(sigmoid), "beta_scale": 2.0 if allow_neg_eigval else 1.0}


def _call(
    rule: Callable[..., tuple[Tensor, Tensor | None]],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor],
    typed_as: Tensor,
    initial_state: Tensor | None,
    v_first: bool,
    scale: float | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta = inputs
    K, V = _check_heads(q, k, v, initial_state, v_first)
    if g is None:
        if options["A_log"] is not None:
            raise ValueError("use_gate_in_kernel needs g, got None")
        g = v.new_zeros(v.shape[:3], dtype=torch.float32)
    if v_first and initial_state is not None:
        initial_state = initial_state.mT

    is_autocast = not q.is_meta and torch.is_autocast_enabled(q.device.type)
    if not is_autocast and not q.dtype == k.dtype == v.dtype:
        q, k, v = q.float(), k.float(), v.float()  # the only dtype that holds any two of them

    # Zeros add nothing to a product or a norm, and their part of the state stays zero.
    more_keys, more_values = -K % 16, -V % 16
    if more_keys:
        q, k = F.pad(q, (0, more_keys)), F.pad(k, (0, more_keys))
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
