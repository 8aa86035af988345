"""The public functions that build a chunk's WY representation.

With `cu_seqlens` (`[N + 1]`, B = 1) chunks restart at each sequence, and tokens outside every
sequence give zeros. Value head j uses key head `j // (HV // H)`.
"""

import torch
from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.delta_rule.wy.arguments import GateCumsum, Inverse, Recompute
from gdn_ops.delta_rule.wy.ops import gate_cumsum_op, inverse_op, recompute_op


def chunk_gate_cumsum(
    g: Tensor, *, cu_seqlens: Tensor | None = None, chunk_size: int = 64, backend: Backend = "auto"
) -> Tensor:
    """The inclusive running sum of `max(g, -104)`, restarting at every chunk. Differentiable.

    exp(-104) is already zero in fp32; lower gates would only swamp the later ones.

    Args:
        g: `[B, T, HV]` natural-log decays.
        cu_seqlens: `[N + 1]` boundaries of packed sequences, with B = 1.
        chunk_size: 16, 32 or 64.
        backend: "auto", "triton" or "reference".

    Returns:
        G, `[B, T, HV]` in fp32.
    """
    return gate_cumsum_op(GateCumsum(g, cu_seqlens, chunk_size, backend))


def wy_inverse(
    k: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    out_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each chunk's `A = (I + L)^-1`. Differentiable in k, beta and g_cumsum.

        L[i, j] = beta[i] * (k[i] . k[j]) * exp(G[i] - G[j]) for i > j, else 0

    Args:
        k: `[B, T, H, K]`, normalised so that `beta * |k|^2` is at most 2.
        beta: `[B, T, HV]`.
        g_cumsum: G, `[B, T, HV]`, from `chunk_gate_cumsum` with the same chunks.
        cu_seqlens: `[N + 1]` boundaries of packed sequences, with B = 1.
        chunk_size: 16, 32 or 64.
        out_dtype: by default k's. Ask for fp32 where beta exceeds 1: with similar keys,
            `recompute_w_u` magnifies the rounding of A.
        backend: "auto", "triton" or "reference".

    Returns:
        `[B, T, HV, chunk_size]`: each token's row of its chunk's matrix.
    """
    return inverse_op(Inverse(k, beta, g_cumsum, cu_seqlens, chunk_size, out_dtype, backend))


def recompute_w_u(
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    A: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Each chunk's `w = A @ (k * beta * exp(G))` and `u = A @ (v * beta)`.

    A chunk that enters with state S writes the values `u - w @ S`. The scaled rows are rounded to
    their input's dtype, and sums are in fp32. Differentiable in all five tensors.

    Args:
        k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`. K and V are multiples of 16 up to 256, and H divides HV.
        beta: `[B, T, HV]`.
        g_cumsum: G, `[B, T, HV]`, from `chunk_gate_cumsum`.
        A: `[B, T, HV, chunk_size]`, from `wy_inverse`. No triangular mask is applied.
        cu_seqlens: `[N + 1]` boundaries of packed sequences, with B = 1.
        backend: "auto", "triton" or "reference".

    Returns:
        w, `[B, T, HV, K]` in k's dtype, and u, shaped and typed like v.
    """
    return recompute_op(Recompute(k, v, beta, g_cumsum, A, cu_seqlens, backend))
