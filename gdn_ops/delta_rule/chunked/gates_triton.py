"""A chunk's gates: from the op's raw arguments to the decays between its tokens."""

import triton
import triton.language as tl

from gdn_ops._device.triton.gates import LOG2_E, LOWEST_GATE, log1p_exp


@triton.jit
def softplus_input(raw: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The argument of the in-kernel gate's softplus."""
    if dt_bias is not None:
        raw += tl.load(dt_bias + head).to(tl.float32)
    return raw


@triton.jit
def activate_gate(
    raw: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """Natural logarithms, zero after the sequence's end."""
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
        raw = -rate * log1p_exp(softplus_input(raw, dt_bias, head))
    return tl.where(valid, tl.where(raw < LOWEST_GATE, LOWEST_GATE, raw), 0.0)


@triton.jit
def activate_beta(
    raw: tl.tensor, beta_scale: tl.tensor, valid: tl.tensor, SIGMOID: tl.constexpr
) -> tl.tensor:
    """beta, zero after the sequence's end."""
    if SIGMOID:
        raw = tl.sigmoid(raw)
    return tl.where(valid, raw * tl.cast(beta_scale, tl.float32), 0.0)


@triton.jit
def beta_gradient(
    raw: tl.tensor,
    betas: tl.tensor,
    write_scale: tl.tensor,
    summed: tl.tensor,
    beta_scale: tl.tensor,
    SIGMOID: tl.constexpr,
) -> tl.tensor:
    """That of raw beta, from that of log(beta) and from the sum of its own terms."""
    # The quotient has no terms to cancel among similar keys; the sum also holds at beta = 0.
    d_betas = tl.where(betas > 1 / 8, write_scale / betas, summed)
    d_betas *= tl.cast(beta_scale, tl.float32)
    if SIGMOID:
        d_betas *= tl.sigmoid(raw) * tl.sigmoid(-raw)
    return d_betas


@triton.jit
def gate_cumsum(g: tl.tensor) -> tuple[tl.tensor, ...]:
    """The cumsum of g in base 2 and its total, each as a high and a low part.

    After a few strong gates, a plain fp32 sum would round every weak one by up to 2e-4. Multiples
    of 2^-8 add up without rounding, so they are summed apart from what they leave.
    """
    g *= LOG2_E
    coarse = tl.floor(g * 256.0 + 0.5) * (1 / 256)
    total, total_low = tl.sum(coarse, 0), tl.sum(g - coarse, 0)
    coarse, fine = tl.cumsum(coarse, 0), tl.cumsum(g - coarse, 0)
    g_cumsum = coarse + fine
    low = fine - (g_cumsum - coarse)
    return g_cumsum, low, total, total_low


@triton.jit
def inter_decays(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The decays from the chunk's start to each token, from each to its end, and over it all."""
    g_cumsum, g_cumsum_low, total, total_low = sums
    to_end = tl.exp2((total - g_cumsum) + (total_low - g_cumsum_low))
    return tl.exp2(g_cumsum + g_cumsum_low), to_end, tl.exp2(total + total_low)


@triton.jit
def intra_decays(g_cumsum: tl.tensor, low: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The decay from token j to token i, and 0 where i < j. Only fp32 needs `low`."""
    between = g_cumsum[:, None] - g_cumsum[None, :]
    if low is not None:
        between += low[:, None] - low[None, :]
    token = tl.arange(0, CHUNK)
    return tl.where(token[:, None] >= token[None, :], tl.exp2(between), 0.0)


@triton.jit
def l2norm_factors(tile: tl.tensor, L2NORM: tl.constexpr) -> tl.tensor:
    """What the in-kernel l2norm multiplies each row by."""
    if L2NORM:
        wide = tile.to(tl.float32)
        factors = tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)
    else:
        factors = tl.full([tile.shape[0]], 1.0, tl.float32)
    return factors


@triton.jit
def compute_once(vector: tl.tensor, scanned: tl.tensor) -> tl.tensor:
    """`vector`, tied to a finite result of a cumsum so that it is computed once.

    Otherwise Triton repeats its loads and arithmetic for every column that a thread holds.
    """
    return vector + 0.0 * scanned
