"""The public functions of the delta rule over a pool of states."""

from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.delta_rule.pool_arguments import (
    Prefill,
    PrefillInto,
    Update,
    UpdateInto,
    Verify,
    VerifyInto,
)
from gdn_ops.delta_rule.pool_ops import (
    prefill_into_op,
    prefill_op,
    update_into_op,
    update_op,
    verify_into_op,
    verify_op,
)


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    pool: Tensor,
    indices: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = True,
    beta_scale: float = 1.0,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    out: Tensor | None = None,
    backend: Backend = "auto",
    lower_bound: float | None = None,
) -> Tensor:
    """Decode: advance the states `pool[indices]` in place and return the output.

    For each token and value head, in fp32, with S the K x V state:

        S = exp(-exp(A_log) * softplus(a + dt_bias)) * S
        S = S + k (beta_scale * sigmoid(b) * (v - S^T k))^T
        o = scale * S^T q

    Args:
        q, k: `[B, T, H, K]`. The N sequences come as `[N, T, ...]`, as `[1, N, ...]` with one
            token each, or as `[1, T, ...]` divided by `cu_seqlens`.
        v: `[B, T, HV, V]`, of the dtype of q. HV is a multiple of H.
        a, b: `[B, T, HV]` or `[B * T, HV]`, the raw inputs of the decay and of beta. An `a` of
            `[B, T, HV, K]` decays each key channel by itself (KDA), and dt_bias is then `[HV * K]`.
        A_log, dt_bias: `[HV]`. If both are None, a is the log decay and b is beta, as they are.
        pool: `[P, HV, K, V]`, with any strides; it is fastest with K or V contiguous.
        indices: `[N]`, each sequence's slot; no slot may be named twice. A negative index
            marks padding: its output is zero and the pool is left alone.
        cu_seqlens: `[N + 1]`, the sequences' boundaries. Rows outside them are zero.
        scale: `K ** -0.5` by default.
        l2norm_qk: first divide q and k by `sqrt(sum(x^2) + 1e-6)`.
        softplus_beta, softplus_threshold: as in `torch.nn.functional.softplus`.
        out: takes the output, and must overlap no input. Unless it is contiguous and starts on a
            16-byte boundary, that costs a copy. Autocast leaves such a call alone.
        lower_bound: negative, for raw per-channel gates. The decay's logarithm is then
            `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.

    Returns:
        o, with the shape and dtype of v.
    """
    options = (
        scale,
        l2norm_qk,
        beta_scale,
        softplus_beta,
        softplus_threshold,
        backend,
        lower_bound,
    )
    call = Update(q, k, v, a, b, A_log, dt_bias, pool, indices, cu_seqlens, *options)
    if out is None:
        return update_op(call)
    update_into_op(UpdateInto(out, call))
    return out


def gated_delta_rule_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    pool: Tensor,
    indices: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    sources: Tensor | None = None,
    fresh: Tensor | None = None,
    start_positions: Tensor | None = None,
    checkpoints: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = True,
    beta_scale: float = 1.0,
    out: Tensor | None = None,
    backend: Backend = "auto",
    batch_invariant: bool = False,
    lower_bound: float | None = None,
) -> Tensor:
    """The rule of `gated_delta_rule_update` for sequences of any lengths, from and into a pool.

    Sequence n starts from `pool[sources[n]]` and leaves its state in `pool[indices[n]]`. Sequences
    may share a source, but a slot that one of them writes no other may read or write. A
    negative source means a zero state, and any other negative slot that nothing is stored.

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`, of the dtype of q. HV is a multiple of H.
        a, b: `[B, T, HV]` or `[B * T, HV]`, the raw inputs of the decay and of beta. An `a` of
            `[B, T, HV, K]` decays each key channel by itself (KDA), and dt_bias is then `[HV * K]`.
        A_log, dt_bias: `[HV]`. If both are None, a is the log decay and b is beta, as they are.
        pool: `[P, HV, K, V]`, with any strides; it is fastest with K or V contiguous.
        indices: `[N]`, int32 or int64 like the other integers.
        cu_seqlens: `[N + 1]`, the boundaries of N sequences packed into B = 1. Rows outside them
            give zeros. Without it N = B.
        sources: `[N]`; `indices` by default.
        fresh: `[N]`, bool. Where true, the sequence starts from zero whatever its source holds.
        start_positions: `[N]`, how many tokens each sequence had before this call; 0 if None.
        checkpoints: `[M, 3]`, rows of (sequence, position, slot) in any order: store that
            sequence's state after its first `position` tokens in `slot`. A row is skipped unless
            its token is one of this call's.
        scale: `K ** -0.5` by default.
        l2norm_qk: first divide q and k by `sqrt(sum(x^2) + 1e-6)`.
        beta_scale: multiplies beta.
        out, lower_bound: as for `gated_delta_rule_update`.
        backend: "auto", "triton", "cute" or "reference", as for `chunk_gated_delta_rule`.
        batch_invariant: give a sequence the same bits alone and in any batch. It slows the
            Hopper kernels on a few long sequences; other backends always do so.

    Returns:
        o, with the shape and dtype of v.
    """
    routing = (indices, cu_seqlens, sources, fresh, start_positions, checkpoints)
    options = (scale, l2norm_qk, beta_scale, backend, batch_invariant, lower_bound)
    call = Prefill(q, k, v, a, b, A_log, dt_bias, pool, *routing, *options)
    if out is None:
        return prefill_op(call)
    prefill_into_op(PrefillInto(out, call))
    return out


def gated_delta_rule_verify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    pool: Tensor,
    sources: Tensor,
    token_slots: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    parents: Tensor | None = None,
    token_pool: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = True,
    beta_scale: float = 1.0,
    out: Tensor | None = None,
    backend: Backend = "auto",
    lower_bound: float | None = None,
) -> Tensor:
    """The rule of `gated_delta_rule_update` over draft tokens, storing the state after each.

    Sequence n starts from `pool[sources[n]]`, and its state after token t goes to
    `token_pool[token_slots[n, t]]`. Sequences may share a source, and one may overwrite its own.
    But a slot that one of them writes, no other may read or write.

    Args:
        q, k, v, a, b, A_log, dt_bias, scale, l2norm_qk, beta_scale, out, lower_bound: as for
            `gated_delta_rule_update`, with `[N, T, ...]` or packed `[1, tokens, ...]` input.
        pool: `[P, HV, K, V]`, with any strides; it is fastest with K or V contiguous.
        sources: `[N]`. A negative one marks padding: its output is zero and nothing is stored.
        token_slots: `[N, T]`. Where negative, that state is not stored.
        cu_seqlens: `[N + 1]`, the boundaries of sequences of at most T tokens. Columns beyond a
            sequence's end mean nothing, and rows outside the sequences are zero.
        parents: `[N, T]`, for a tree of drafts: the earlier token that each one continues, or a
            negative number for the source. A parent needs a slot, from which a branch reads its
            state back. Column 0 means nothing, since the first token continues the source.
        token_pool: `pool` by default. Another one has any size, dtype and strides and must not
            overlap `pool`, which is then only read.

    Returns:
        o, with the shape and dtype of v.
    """
    read, written = (None, pool) if token_pool is None or token_pool is pool else (pool, token_pool)
    routing = (written, sources, token_slots, cu_seqlens, parents, read)
    options = (scale, l2norm_qk, beta_scale, backend, lower_bound)
    call = Verify(q, k, v, a, b, A_log, dt_bias, *routing, *options)
    if out is None:
        return verify_op(call)
    verify_into_op(VerifyInto(out, call))
    return out
