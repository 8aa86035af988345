"""The two entry points of `fla.ops.gated_delta_rule`, with their signatures as of fla 0.6.2.

An option that gdn_ops lacks raises NotImplementedError and names itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gdn_ops
from gdn_ops._runtime.checks import check_choice, check_optional_tensors, check_rank, check_tensors

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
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


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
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

    As in fla, `use_gate_in_kernel`, `A_log`, `dt_bias` and `chunk_size` come through `**kwargs`.
    Unlike there, an unknown keyword raises TypeError, unless transformers forwards it from its
    models. `chunk_size`, `chunk_indices`, `disable_recompute`, `use_graph` and `cu_seqlens_cpu` are
    hints for fla's kernels: they change no result, and ours need none of them.
    """
    _refuse(
        cp_context=cp_context is not None,
        return_intermediate_states=return_intermediate_states,
        head_first="head_first" in kwargs,
    )
    _check_keywords(kwargs, "use_gate_in_kernel", "A_log", "dt_bias", "chunk_size")
    check_choice("chunk_size", kwargs.get("chunk_size", 64), (16, 32, 64))
    check_optional_tensors(cu_seqlens=cu_seqlens)
    if cu_seqlens is None and cu_seqlens_cpu is not None:
        raise ValueError("cu_seqlens_cpu needs cu_seqlens, got None")
    if use_graph and cu_seqlens is not None and max_num_seqs is not None:
        if cu_seqlens.numel() != max_num_seqs + 1:
            raise ValueError(
                f"cu_seqlens must have max_num_seqs + 1 = {max_num_seqs + 1} entries, "
                f"got {int(cu_seqlens.numel())}"
            )
    return _call(
        gdn_ops.chunk_gated_delta_rule,
        (q, k, v, g, beta),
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

    `g=None` is no decay and `beta=None` is 1. An unknown keyword raises TypeError, as in fla,
    unless it is one that transformers forwards from its models.
    """
    _check_keywords(kwargs)
    _refuse(gk=gk is not None, gv=gv is not None)
    check_tensors(v=v)
    check_optional_tensors(beta=beta)
    check_rank("v", v, "B, T, HV, V")
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    elif beta.dim() == 4:
        raise NotImplementedError("gdn_ops does not support fla's beta per value channel")
    if g is None:
        if use_gate_in_kernel:
            raise ValueError("use_gate_in_kernel needs g, got None")
        g = v.new_zeros(v.shape[:3], dtype=torch.float32)
    return _call(
        gdn_ops.recurrent_gated_delta_rule,
        (q, k, v, g, beta),
        initial_state,
        _is_v_first(state_v_first, kwargs),
        scale=scale,
        cu_seqlens=cu_seqlens,
        output_final_state=bool(output_final_state),
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        **_decay_options(use_gate_in_kernel, A_log, dt_bias),
        **_beta_options(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule


def _check_keywords(kwargs: dict[str, Any], *known: str) -> None:
    for name in kwargs:
        if name not in (*known, "transpose_state_layout", *_MODEL_KEYWORDS):
            raise TypeError(f"the delta rule got an unexpected keyword argument {name!r}")


def _refuse(**requested: bool) -> None:
    for name, is_requested in requested.items():
        if is_requested:
            raise NotImplementedError(f"gdn_ops does not support fla's {name}")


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
    inputs: tuple[Tensor, ...],
    initial_state: Tensor | None,
    v_first: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    check_optional_tensors(initial_state=initial_state)
    if v_first and initial_state is not None:
        check_rank("initial_state", initial_state, "N, HV, V, K")
        initial_state = initial_state.mT
    o, final_state = rule(*inputs, initial_state=initial_state, **options)
    if v_first and final_state is not None:
        final_state = final_state.mT.contiguous()  # fla's callers may rely on dense strides
    return o, final_state
