"""`fla.ops.kda`: the delta rule with a decay for each key channel."""

from typing import Any

import torch
from torch import Tensor

import gdn_ops
from gdn_ops._runtime.checks import check_choice, check_optional_tensors, check_rank, check_tensors
from gdn_ops.adapters.fla._keywords import check_keywords, refuse
from gdn_ops.adapters.fla._rule_call import (
    KEYWORDS,
    beta_options,
    call_rule,
    check_packing_hints,
    is_v_first,
)

__all__ = ["chunk_kda", "fused_recurrent_kda"]

_CHUNK_KEYWORDS = ("A_log", "dt_bias", "chunk_size", *KEYWORDS)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn_ops.chunk_gated_delta_rule` for g `[B, T, HV, K]`. Returns `(o, final_state or None)`.

    o has the dtype of q. As in fla, `A_log`, `dt_bias` and `chunk_size` come through `**kwargs`.
    Other keywords and the hints are as for `chunk_gated_delta_rule`. `safe_gate` is one more hint:
    it promises fla's kernels a bounded gate, and ours take any.
    """
    refuse(cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states)
    check_keywords("chunk_kda", kwargs, _CHUNK_KEYWORDS)
    check_choice("chunk_size", kwargs.get("chunk_size", 64), (32, 64))
    check_packing_hints(cu_seqlens, cu_seqlens_cpu, use_graph, max_num_seqs)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate with use_gate_in_kernel needs lower_bound, got None")
    gate = (kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound)
    return call_rule(
        gdn_ops.chunk_gated_delta_rule,
        (q, k, v, g, beta),
        q,
        initial_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        by_channel=True,
        cu_seqlens=cu_seqlens,
        output_final_state=bool(output_final_state),
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        **_decay_options(g, use_gate_in_kernel, *gate),
        **beta_options(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn_ops.recurrent_gated_delta_rule` for g `[B, T, HV, K]`, otherwise as `chunk_kda`.

    o has the dtype of v. Unlike fla's, it is differentiable.
    """
    check_keywords("fused_recurrent_kda", kwargs, KEYWORDS)
    return call_rule(
        gdn_ops.recurrent_gated_delta_rule,
        (q, k, v, g, beta),
        v,
        initial_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        by_channel=True,
        cu_seqlens=cu_seqlens,
        output_final_state=bool(output_final_state),
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        **_decay_options(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        **beta_options(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )


def _decay_options(
    g: Tensor,
    in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
) -> dict[str, Any]:
    check_tensors(g=g)
    check_rank("g", g, "B, T, HV, K")
    check_optional_tensors(A_log=A_log, dt_bias=dt_bias)
    if not in_kernel:
        options = {"A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound}
        for name, value in options.items():
            if value is not None:
                raise ValueError(f"{name} needs use_gate_in_kernel=True, got False")
        return options
    # fla reads both as flat memory, and Kimi Linear keeps A_log as [1, 1, HV, 1].
    return {
        "A_log": g.new_zeros(g.shape[2], dtype=torch.float32) if A_log is None else A_log.flatten(),
        "dt_bias": None if dt_bias is None else dt_bias.flatten(),
        "lower_bound": lower_bound,
    }
