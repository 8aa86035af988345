"""SGLang's pooled decode and WY functions, with their signatures as of SGLang 0.5.9."""

import re
import sys

from torch import Tensor

from gdn_ops import gated_delta_rule_update, recompute_w_u
from gdn_ops._runtime.checks import check_optional_tensors, check_rank, check_tensors, show_shape

__all__ = [
    "cutedsl_fused_sigmoid_gating_delta_rule_update",
    "fused_sigmoid_gating_delta_rule_update",
    "fwd_recompute_w_u",
    "recompute_w_u_fwd",
]


def recompute_w_u_fwd(
    k: Tensor, v: Tensor, beta: Tensor, g_cumsum: Tensor, A: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`gdn_ops.recompute_w_u`. Returns `(w, u)`."""
    return recompute_w_u(k, v, beta, g_cumsum, A, cu_seqlens=cu_seqlens)


fwd_recompute_w_u = recompute_w_u_fwd


def cutedsl_fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    *,
    state_v_first: bool | None = None,
) -> Tensor:
    """`gdn_ops.gated_delta_rule_update`, on the CuTe DSL kernel where that can run. Returns o.

    `initial_state_source` is the pool: `[P, HV, K, V]`, or `[P, HV, V, K]` with `state_v_first`, or
    either one flat. Unlike in the original, every argument takes effect, and a negative index
    gives a zero row.
    """
    check_tensors(q=q, k=k, v=v, a=a, b=b)
    check_optional_tensors(cu_seqlens=cu_seqlens)
    pool = _as_pool(initial_state_source, initial_state_indices, k, v, state_v_first)
    # The original takes cu_seqlens beside (N, 1, ...) input too: it is the same N tokens.
    batched = cu_seqlens is not None and v.shape[0] != 1 and v.shape[1] == 1
    if batched:
        q, k, v, a, b = [x.transpose(0, 1) if x.dim() > 2 else x for x in (q, k, v, a, b)]
    o = gated_delta_rule_update(
        *(q, k, v, a, b, A_log, dt_bias, pool, _without_dummy_rows(initial_state_indices)),
        cu_seqlens=cu_seqlens,
        scale=scale,
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        softplus_beta=softplus_beta,
        softplus_threshold=softplus_threshold,
    )
    return o.transpose(0, 1) if batched else o


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    *,
    state_v_first: bool | None = None,
) -> Tensor:
    """`gdn_ops.gated_delta_rule_update`, for any number of tokens a sequence. Returns o.

    `state_v_first` says that the pool is `[P, HV, V, K]`, and not `[P, HV, K, V]`. With `is_kda`,
    a has `HV * K` values a token, and dt_bias as many.
    A negative index gives a zero row, where the original computes one from a zero state.
    """
    check_tensors(A_log=A_log, a=a, dt_bias=dt_bias, k=k, v=v)
    pool = _as_pool(initial_state_source, initial_state_indices, k, v, state_v_first)
    if is_kda:
        a, A_log, dt_bias = _by_channel(a, k, v), A_log.flatten(), dt_bias.flatten()
    elif a.dim() == 4:
        raise ValueError(f"is_kda must be True for an a of shape {show_shape(a.shape)}, got False")
    return gated_delta_rule_update(
        *(q, k, v, a, b, A_log, dt_bias, pool, _without_dummy_rows(initial_state_indices)),
        cu_seqlens=cu_seqlens,
        scale=scale,
        l2norm_qk=bool(use_qk_l2norm_in_kernel),
        softplus_beta=softplus_beta,
        softplus_threshold=softplus_threshold,
    )


def _by_channel(a: Tensor, k: Tensor, v: Tensor) -> Tensor:
    B, T, HV, K = shape = (*v.shape[:3], k.shape[3])
    if a.shape not in (shape, (B, T, HV * K), (B * T, HV, K), (B * T, HV * K)):
        raise ValueError(
            f"a must have shape [B, T, HV, K] = {show_shape(shape)} with is_kda, or its tokens or "
            f"channels flat, got {show_shape(a.shape)}"
        )
    return a.reshape(shape)


def _check_default_layout() -> None:
    """SGLang transposed its pool under the same function names, and at K = V no shape tells."""
    version = getattr(sys.modules.get("sglang"), "__version__", None)
    if version is not None and [int(x) for x in re.findall(r"\d+", version)] >= [0, 5, 10]:
        raise ValueError(
            f"state_v_first must be given beside SGLang {version}, got None: pass True for its own "
            "pools, which are [P, HV, V, K], or False for [P, HV, K, V]"
        )


def _without_dummy_rows(indices: Tensor) -> Tensor:
    """SGLang keeps slot 0 for padding, and gives it to every row while it captures a graph."""
    if "sglang" not in sys.modules:
        return indices
    is_dummy = indices == 0
    return indices.masked_fill(is_dummy & (is_dummy.sum() > 1), -1)


def _as_pool(source: Tensor, indices: Tensor, k: Tensor, v: Tensor, v_first: bool | None) -> Tensor:
    check_tensors(initial_state_source=source, initial_state_indices=indices)
    check_rank("k", k, "B, T, H, K")
    check_rank("v", v, "B, T, HV, V")
    if v_first is None:
        _check_default_layout()
    if source.dim() != 4:
        HV, K, V = int(v.shape[2]), int(k.shape[3]), int(v.shape[3])
        if source.dim() != 1 or HV * K * V == 0 or source.shape[0] % (HV * K * V) != 0:
            raise ValueError(
                "initial_state_source must have shape [P, HV, K, V] or [P * HV * K * V] with "
                f"[HV, K, V] = {[HV, K, V]}, got {show_shape(source.shape)}"
            )
        source = source.view(source.shape[0] // (HV * K * V), HV, *((V, K) if v_first else (K, V)))
    return source.mT if v_first else source
