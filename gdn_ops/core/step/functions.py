"""Everything between a layer's projections, for decoding from its pools."""

import torch
from torch import Tensor

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import check_tensors
from gdn_ops.core.step.arguments import Accept, Flush, Step, check_pools, check_ring_size
from gdn_ops.core.step.ops import accept_op, deferred_step_op, flush_op, step_op, verify_op


def decode_step(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_pool: Tensor,
    pool: Tensor,
    indices: Tensor,
    *,
    conv_bias: Tensor | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    norm_eps: float = 1e-6,
    gate_activation: str = "silu",
    stochastic_rounding: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Advance N sequences by one token each, updating their slots of both pools in place.

    In fp32 throughout, with S a value head's K x V state::

        q, k, v = silu(causal_conv(qkv))
        q, k = l2norm(q), l2norm(k)
        S = exp(-exp(A_log) * softplus(a + dt_bias)) * S
        S = S + outer(k, beta_scale * sigmoid(b) * (v - k @ S))
        y = gated_rms_norm(scale * q @ S, z, norm_weight)

    Args:
        qkv: `[N, C]`, with C = 2 * H * K + HV * V: every q, then every k, then every v.
        z: `[N, HV * V]`, the norm's gate.
        a, b: `[N, HV]`, the raw inputs of the decay and of beta.
        conv_weight: `[C, W]`, W from 2 to 4.
        A_log, dt_bias: `[HV]`.
        norm_weight: `[V]`.
        conv_pool: `[P, C, W - 1]` or `[P, C, W]`, with any strides.
        pool: `[P, HV, K, V]`, with any strides; it is fastest with K or V contiguous.
        indices: `[N]` distinct slots. A negative index marks padding: its row of the
            result is zero and nothing is stored.
        conv_bias: `[C]`.
        scale: `K ** -0.5` by default.
        norm_eps, gate_activation: of the gated norm; "silu" or "sigmoid".
        stochastic_rounding: round a bf16 pool with noise from torch's generator, where by default
            the noise is a hash of the state.
        backend: "auto", "triton", "reference", or "cute" for the Hopper kernel, which "auto"
            chooses for the steps with a ring.

    Returns:
        y, with the shape of z and the dtype of qkv.
    """
    inputs = (qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_pool, pool)
    options = (_draw_seed(stochastic_rounding, pool), scale, beta_scale, norm_eps, gate_activation)
    return step_op(Step(*inputs, None, indices, conv_bias, *options, backend))  # type: ignore[arg-type]


def deferred_decode_step(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor,
    *,
    conv_bias: Tensor | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    norm_eps: float = 1e-6,
    gate_activation: str = "silu",
    stochastic_rounding: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`decode_step`, but it appends the token to `ring` and writes `pool` only when that is full.

    A slot's state is then its part of `pool` together with its pending entries in `ring`, which
    comes from `new_ring`. Call `flush_ring` before anything else reads or writes that part.
    """
    inputs = (qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_pool, pool)
    options = (_draw_seed(stochastic_rounding, pool), scale, beta_scale, norm_eps, gate_activation)
    return deferred_step_op(Step(*inputs, ring, indices, conv_bias, *options, backend))


def verify_drafts(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor,
    *,
    conv_bias: Tensor | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    norm_eps: float = 1e-6,
    gate_activation: str = "silu",
    stochastic_rounding: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """The outputs of T `deferred_decode_step`s, without advancing any sequence.

    qkv, z, a, b and the result are `[N, T, ...]`, with T from 1 to 8 and at most the ring's size.
    The drafts wait in `ring` for `accept_drafts`; a slot's next step, verify or flush drops them.
    """
    inputs = (qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_pool, pool)
    options = (_draw_seed(stochastic_rounding, pool), scale, beta_scale, norm_eps, gate_activation)
    return verify_op(Step(*inputs, ring, indices, conv_bias, *options, backend, drafts=True))


def accept_drafts(
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor,
    accepted: Tensor,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Advance each sequence by the first of its verified drafts, and drop the others.

    The accepted tokens enter `conv_pool` and become pending entries of `ring`, as after as many
    `deferred_decode_step`s. Of `pool` only the shape is used.

    Args:
        indices: `[N]` distinct slots. A negative index marks padding.
        accepted: `[N]`, int32 or int64: how many drafts to keep, from 0 to T.

    Returns:
        `[N]` in int32: how many were kept, which is `accepted` clamped to the drafts waiting.
    """
    return accept_op(Accept(conv_pool, pool, ring, indices, accepted, backend))


def flush_ring(
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor | None = None,
    *,
    stochastic_rounding: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Write pending entries into `pool` and empty the ring, so that the slots are ordinary ones.

    Drafts that were not accepted are dropped. Of `conv_pool` only the shape and dtype are used.

    Args:
        indices: `[N]` slots, or None for all. A slot may be named more than once. A negative index
            marks padding.
        stochastic_rounding: as in `decode_step`.

    Returns:
        `[N]` in int32: how many entries were written, counted at a slot's first mention.
    """
    seed = _draw_seed(stochastic_rounding, pool)
    return flush_op(Flush(conv_pool, pool, ring, indices, seed, backend))


def new_ring(conv_pool: Tensor, pool: Tensor, size: int = 8) -> Tensor:
    """An empty ring for these pools, with room for `size` tokens a slot, from 1 to 16.

    It is an fp32 tensor `[P, size, width]`. A slot of zeros is empty; the rest of its format is
    private, so flush it rather than saving it.
    """
    check_tensors(conv_pool=conv_pool, pool=pool)
    check_ring_size(size)
    width = check_pools(conv_pool, pool, None).entry_width
    ring = pool.new_zeros(pool.shape[0], size, width, dtype=torch.float32)
    if not torch.compiler.is_compiling():
        torch_private.mark_static_address(ring)
    return ring


def _draw_seed(stochastic_rounding: bool, pool: Tensor) -> Tensor | None:
    """Outside the op, where compilers and CUDA graphs see a random draw."""
    if stochastic_rounding is False:
        return None
    if stochastic_rounding is not True:
        raise TypeError(
            f"stochastic_rounding must be a bool, got {type(stochastic_rounding).__name__}"
        )
    check_tensors(pool=pool)
    return torch.randint(2**62, (1,), device=pool.device)
