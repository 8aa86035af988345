"""`fla.ops.gated_delta_rule`: its two entry points, and its gate."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gdn_ops
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_dtype,
    check_optional_tensors,
    check_rank,
    check_shape,
    check_tensors,
)
from gdn_ops.adapters.fla._keywords import check_keywords, refuse
from gdn_ops.adapters.fla._rule_call import (
    KEYWORDS,
    beta_options,
    call_rule,
    check_packing_hints,
    is_v_first,
)

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_gdn_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
]

_CHUNK_KEYWORDS = ("use_gate_in_kernel", "A_log", "dt_bias", "chunk_size", *KEYWORDS)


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
    check_packing_hints(cu_seqlens, cu_seqlens_cpu, use_graph, max_num_seqs)
    return call_rule(
        gdn_ops.chunk_gated_delta_rule,
        (q, k, v, g, beta),
        q,
        initial_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        cu_seqlens=cu_seqlens,
        output_final_state=bool(output_final_state),  # callers pass use_cache, which may be None
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        **_decay_options(
            kwargs.get("use_gate_in_kernel", False), kwargs.get("A_log"), kwargs.get("dt_bias")
        ),
        **beta_options(use_beta_sigmoid_in_kernel, allow_neg_eigval),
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
    check_keywords("the delta rule", kwargs, KEYWORDS)
    refuse(gk=gk is not None, gv=gv is not None)
    check_tensors(v=v)
    check_rank("v", v, "B, T, HV, V")
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    return call_rule(
        gdn_ops.recurrent_gated_delta_rule,
        (q, k, v, g, beta),
        v,
        initial_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        cu_seqlens=cu_seqlens,
        output_final_state=bool(output_final_state),
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        **_decay_options(use_gate_in_kernel, A_log, dt_bias),
        **beta_options(use_beta_sigmoid_in_kernel, allow_neg_eigval),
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


def _decay_options(in_kernel: bool, A_log: Tensor | None, dt_bias: Tensor | None) -> dict[str, Any]:
    if in_kernel and A_log is None:
        raise ValueError("use_gate_in_kernel needs A_log, got None")
    if not in_kernel and (A_log is not None or dt_bias is not None):
        raise ValueError("A_log and dt_bias need use_gate_in_kernel=True, got False")
    return {"A_log": A_log, "dt_bias": dt_bias}
