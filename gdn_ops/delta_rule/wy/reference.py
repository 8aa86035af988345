"""The WY stages and their gradients in plain PyTorch: the definition of correct, and the CPU path.

Each gathers its inputs into `[chunks, heads, chunk_size, ...]`, works on all chunks at once in
fp32, and scatters the results back to their tokens.
"""

import torch
from torch import Tensor

from gdn_ops._device.triton.gates import LOWEST_GATE
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops.delta_rule.wy.layout import new_gate_sums, new_inverse, new_like, new_w_u


class _Chunks:
    """Moves tensors between `[B, T, heads, ...]` and zero-padded chunks."""

    def __init__(self, batch: Tensor, cu_seqlens: Tensor | None, size: int) -> None:
        spans = Sequences.of(batch, cu_seqlens).spans()
        bounds = [(first, end) for start, end in spans for first in range(start, end, size)]
        firsts, ends = batch.new_tensor(bounds, dtype=torch.int64).view(-1, 2).T
        tokens = firsts[:, None] + torch.arange(size, device=batch.device)
        self.valid = tokens < ends[:, None]
        self.tokens = tokens[self.valid]

    def gather(self, x: Tensor) -> Tensor:
        chunks = x.new_zeros(*self.valid.shape, *x.shape[2:], dtype=torch.float32)
        chunks[self.valid] = x.flatten(0, 1)[self.tokens].float()
        return chunks.transpose(1, 2)

    def gather_keys(self, k: Tensor, value_heads: int) -> Tensor:
        return self.gather(k).repeat_interleave(value_heads // k.shape[2], 1)

    def gather_matrix(self, A: Tensor) -> Tensor:
        return self.gather(A).where(self.valid[:, None, None], 0.0)

    def scatter(self, chunks: Tensor, out: Tensor) -> Tensor:
        out.zero_().flatten(0, 1)[self.tokens] = chunks.transpose(1, 2)[self.valid].to(out.dtype)
        return out

    def scatter_gradients(self, gradients: list[Tensor], *inputs: Tensor) -> list[Tensor]:
        """The first input is k, whose gradient is summed over the value heads of each key head."""
        dk, *others = gradients
        dk = dk.unflatten(1, (inputs[0].shape[2], -1)).sum(2)
        return [self.scatter(*pair) for pair in zip([dk, *others], new_like(*inputs), strict=True)]

    def decays(self, g_cumsum: Tensor) -> Tensor:
        """exp(G_i - G_j) below the diagonal, and zero elsewhere."""
        sums = self.gather(g_cumsum)
        exponents = sums[..., :, None] - sums[..., None, :]
        return exponents.exp().tril(-1).where(self.valid[:, None, :, None], 0.0)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def gate_cumsum_reference(
    g: Tensor, d_sums: Tensor | None, cu_seqlens: Tensor | None, chunk_size: int
) -> Tensor:
    """Return the sums, or the gradient of g if given `d_sums`."""
    chunks = _Chunks(g, cu_seqlens, chunk_size)
    gates = chunks.gather(g)
    if d_sums is None:
        return chunks.scatter(gates.clamp(min=LOWEST_GATE.value).cumsum(2), new_gate_sums(g))
    later = chunks.gather(d_sums).flip(2).cumsum(2).flip(2)
    return chunks.scatter(later.masked_fill(gates < LOWEST_GATE.value, 0.0), g.new_empty(g.shape))


def wy_inverse_reference(
    k: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    cu_seqlens: Tensor | None,
    chunk_size: int,
    out_dtype: torch.dtype,
) -> Tensor:
    chunks = _Chunks(k, cu_seqlens, chunk_size)
    keys = chunks.gather_keys(k, beta.shape[2])
    lower = chunks.gather(beta)[..., None] * _matmul(keys, keys.mT) * chunks.decays(g_cumsum)
    identity = torch.eye(chunk_size, dtype=lower.dtype, device=k.device).expand_as(lower)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
    return chunks.scatter(inverse, new_inverse(beta, chunk_size, out_dtype))


def wy_inverse_backward_reference(
    dA: Tensor, A: Tensor, k: Tensor, beta: Tensor, g_cumsum: Tensor, cu_seqlens: Tensor | None
) -> list[Tensor]:
    chunks = _Chunks(k, cu_seqlens, A.shape[3])
    keys, betas = chunks.gather_keys(k, beta.shape[2]), chunks.gather(beta)[..., None]
    transposed = chunks.gather(A).mT
    d_lower = -_matmul(_matmul(transposed, chunks.gather(dA).tril(-1)), transposed)
    d_undecayed = d_lower * chunks.decays(g_cumsum)
    d_gram, by_beta = betas * d_undecayed, d_undecayed * _matmul(keys, keys.mT)
    by_exponent = betas * by_beta
    gradients = [
        _matmul(d_gram + d_gram.mT, keys),
        by_beta.sum(3),
        by_exponent.sum(3) - by_exponent.sum(2),
    ]
    return chunks.scatter_gradients(gradients, k, beta, g_cumsum)


def recompute_w_u_reference(
    k: Tensor, v: Tensor, beta: Tensor, g_cumsum: Tensor, A: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    chunks = _Chunks(k, cu_seqlens, A.shape[3])
    matrix, betas = chunks.gather_matrix(A), chunks.gather(beta)[..., None]
    decay = chunks.gather(g_cumsum).exp()[..., None]
    keys = (chunks.gather_keys(k, v.shape[2]) * (betas * decay)).to(k.dtype).float()
    values = (chunks.gather(v) * betas).to(v.dtype).float()
    w, u = new_w_u(k, v)
    return chunks.scatter(_matmul(matrix, keys), w), chunks.scatter(_matmul(matrix, values), u)


def recompute_w_u_backward_reference(
    dw: Tensor,
    du: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    A: Tensor,
    cu_seqlens: Tensor | None,
) -> list[Tensor]:
    chunks = _Chunks(k, cu_seqlens, A.shape[3])
    matrix, betas = chunks.gather_matrix(A), chunks.gather(beta)[..., None]
    decay = chunks.gather(g_cumsum).exp()[..., None]
    keys, values = chunks.gather_keys(k, v.shape[2]) * decay, chunks.gather(v)
    dw, du = chunks.gather(dw), chunks.gather(du)
    d_keys, d_values = _matmul(matrix.mT, dw), _matmul(matrix.mT, du)
    through_w = (d_keys * keys).sum(3)
    gradients = [
        d_keys * betas * decay,
        d_values * betas,
        through_w + (d_values * values).sum(3),
        through_w * betas[..., 0],
        (_matmul(dw, keys.mT) + _matmul(du, values.mT)) * betas.mT,
    ]
    return chunks.scatter_gradients(gradients, k, v, beta, g_cumsum, A)
