"""The WY stages and their gradients in plain PyTorch: the definition of correct, and the CPU path.

Each gathers its inputs into `[chunks, heads, chunk_size, ...]`, works on all chunks at once in
fp32, and scatters the results back to their tokens.
"""

import torch
from torch import Tensor

from gdn_ops._device.triton.gates import LOWEST_GATE
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops.delta_rule.wy.arguments import (
    GateCumsum,
    Inverse,
    InverseBackward,
    Recompute,
    RecomputeBackward,
)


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

    def scatter_gradients(self, gradients: list[Tensor], outs: list[Tensor]) -> list[Tensor]:
        """The first is that of k, which is summed over the value heads of each key head."""
        dk, *others = gradients
        dk = dk.unflatten(1, (outs[0].shape[2], -1)).sum(2)
        return [self.scatter(*pair) for pair in zip([dk, *others], outs, strict=True)]

    def decays(self, g_cumsum: Tensor) -> Tensor:
        """exp(G_i - G_j) below the diagonal, and zero elsewhere."""
        sums = self.gather(g_cumsum)
        exponents = sums[..., :, None] - sums[..., None, :]
        return exponents.exp().tril(-1).where(self.valid[:, None, :, None], 0.0)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def gate_cumsum_reference(call: GateCumsum, d_sums: Tensor | None, result: Tensor) -> Tensor:
    """Fill `result` with the sums, or with the gradient of g if given `d_sums`."""
    chunks = _Chunks(call.g, call.cu_seqlens, call.chunk_size)
    gates = chunks.gather(call.g)
    if d_sums is None:
        return chunks.scatter(gates.clamp(min=LOWEST_GATE.value).cumsum(2), result)
    later = chunks.gather(d_sums).flip(2).cumsum(2).flip(2)
    return chunks.scatter(later.masked_fill(gates < LOWEST_GATE.value, 0.0), result)


def inverse_reference(call: Inverse) -> Tensor:
    k, beta, g_cumsum, chunk_size = call.k, call.beta, call.g_cumsum, call.chunk_size
    chunks = _Chunks(k, call.cu_seqlens, chunk_size)
    keys = chunks.gather_keys(k, beta.shape[2])
    lower = chunks.gather(beta)[..., None] * _matmul(keys, keys.mT) * chunks.decays(g_cumsum)
    identity = torch.eye(chunk_size, dtype=lower.dtype, device=k.device).expand_as(lower)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
    return chunks.scatter(inverse, call.new_output())


def inverse_backward_reference(backward: InverseBackward) -> list[Tensor]:
    dA, A, call = backward
    k, beta, g_cumsum = call.k, call.beta, call.g_cumsum
    chunks = _Chunks(k, call.cu_seqlens, call.chunk_size)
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
    return chunks.scatter_gradients(gradients, backward.new_gradients())


def recompute_reference(call: Recompute) -> tuple[Tensor, Tensor]:
    k, v, beta, g_cumsum, A = call.k, call.v, call.beta, call.g_cumsum, call.A
    chunks = _Chunks(k, call.cu_seqlens, A.shape[3])
    matrix, betas = chunks.gather_matrix(A), chunks.gather(beta)[..., None]
    decay = chunks.gather(g_cumsum).exp()[..., None]
    keys = (chunks.gather_keys(k, v.shape[2]) * (betas * decay)).to(k.dtype).float()
    values = (chunks.gather(v) * betas).to(v.dtype).float()
    w, u = call.new_outputs()
    return chunks.scatter(_matmul(matrix, keys), w), chunks.scatter(_matmul(matrix, values), u)


def recompute_backward_reference(backward: RecomputeBackward) -> list[Tensor]:
    dw, du, call = backward
    k, v, beta, g_cumsum, A = call.k, call.v, call.beta, call.g_cumsum, call.A
    chunks = _Chunks(k, call.cu_seqlens, A.shape[3])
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
    return chunks.scatter_gradients(gradients, backward.new_gradients())
