"""The WY stages in fp64, chunk by chunk and differentiably. They share no code with the package."""

import itertools

import torch


def _by_chunk(stage, tensors, width, edges, size):
    """Apply `stage` to each chunk's `[heads, tokens, ...]` slices; other tokens give zeros."""
    B, T, HV = tensors[-1].shape[:3]
    edges = [n * T for n in range(B + 1)] if edges is None else edges
    flat = [x.double().repeat_interleave(HV // x.shape[2], 2).flatten(0, 1) for x in tensors]
    result = flat[0].new_zeros(B * T, HV, *width)
    for start, end in itertools.pairwise(edges):
        for first in range(start, end, size):
            chunk = slice(first, min(first + size, end))
            result[chunk] = stage(*(x[chunk].transpose(0, 1) for x in flat)).transpose(0, 1)
    return result.unflatten(0, (B, T))


def gate_sums(g, edges=None, size=64):
    return _by_chunk(lambda g: g.cumsum(1), [g], (), edges, size)


def inverse(k, beta, G, edges=None, size=64):
    def stage(k, beta, G):
        identity = torch.eye(k.shape[1], dtype=k.dtype, device=k.device)
        decay = (G[:, :, None] - G[:, None]).tril(-1).exp().tril(-1)
        lower = beta[:, :, None] * (k @ k.mT) * decay
        A = torch.linalg.solve_triangular(identity + lower, identity, upper=False)
        return torch.nn.functional.pad(A, (0, size - k.shape[1]))

    return _by_chunk(stage, [k, beta, G], (size,), edges, size)


def w_u(k, v, beta, G, A, edges=None):
    def mix(x, factor, A):
        return A[..., : x.shape[1]] @ (x * factor[..., None])

    return tuple(
        _by_chunk(mix, [x, factor, A], x.shape[3:], edges, A.shape[3])
        for x, factor in ((k, beta.double() * G.double().exp()), (v, beta))
    )
