"""A chunk's gates: from the op's raw arguments to the decays between its tokens."""

import triton
import triton.language as tl

from gdn_ops._runtime.gates import LOG2_E, LOWEST_GATE, log1p_exp


@triton.jit
def gate_step(raw: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The argument of the in-kernel gate's softplus."""
    if dt_bias is not None:
        raw += tl.load(dt_bias + head).to(tl.float32)
    return raw


@triton.jit
def log_decays(
    raw: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """Natural logarithms, zero after the sequence's end."""
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
        raw = -rate * log1p_exp(gate_step(raw, dt_bias, head))
    return tl.where(valid, tl.where(raw < LOWEST_GATE, LOWEST_GATE, raw), 0.0)


@triton.jit
def write_strengths(
    raw: tl.tensor, beta_scale: tl.tensor, valid: tl.tensor, SIGMOID: tl.constexpr
) -> tl.tensor:
    """beta, zero after the sequence's end."""
    if SIGMOID:
        raw = tl.sigmoid(raw)
    return tl.where(valid, raw * tl.cast(beta_scale, tl.float32), 0.0)


@triton.jit
def chunk_decays(
    g: tl.tensor, CHUNK: tl.constexpr, EXACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Decays from token j to i (0 if i < j), from the start, to the end, and over the chunk.

    After a few strong gates a running sum resolves only 1e-4. That is enough for 16-bit inputs.
    EXACT sums multiples of 2^-8, which fp32 does without rounding, apart from what they leave.
    """
    g *= LOG2_E
    coarse = tl.floor(g * 256.0 + 0.5) / 256.0 if EXACT else g
    running, total = tl.cumsum(coarse, 0), tl.sum(coarse, 0)
    between, to_end = running[:, None] - running[None, :], total - running
    if EXACT:
        running_rest, total_rest = tl.cumsum(g - coarse, 0), tl.sum(g - coarse, 0)
        between += running_rest[:, None] - running_rest[None, :]
        to_end += total_rest - running_rest
        running += running_rest
        total += total_rest
    token = tl.arange(0, CHUNK)
    decay = tl.where(token[:, None] >= token[None, :], tl.exp2(between), 0.0)
    return decay, tl.exp2(running), tl.exp2(to_end), tl.exp2(total)


@triton.jit
def row_factors(tile: tl.tensor, L2NORM: tl.constexpr) -> tl.tensor:
    """What the in-kernel l2norm multiplies each row by."""
    if L2NORM:
        wide = tile.to(tl.float32)
        factors = tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)
    else:
        factors = tl.full([tile.shape[0]], 1.0, tl.float32)
    return factors


@triton.jit
def once(vector: tl.tensor, scanned: tl.tensor) -> tl.tensor:
    """`vector`, tied to a finite result of a cumsum so that it is computed once.

    Otherwise Triton repeats its loads and arithmetic for every column that a thread holds.
    """
    return vector + 0.0 * scanned
