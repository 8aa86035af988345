"""The gated delta rule token by token in fp64. It shares no code with the package."""

import itertools

import torch
import torch.nn.functional as F


def unit_rows(x):
    x = x.double()
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def log_decay(a, A_log, dt_bias=None, softplus_beta=1.0, softplus_threshold=700.0):
    x = a.double() if dt_bias is None else a.double() + dt_bias.double()
    return -A_log.double().exp() * F.softplus(x, softplus_beta, softplus_threshold)


def channel_log_decay(a, A_log, dt_bias=None, lower_bound=None):
    """`a` is `[..., HV, K]`."""
    x = a.double() if dt_bias is None else a.double() + dt_bias.double().view(a.shape[-2:])
    if lower_bound is None:
        return log_decay(x, A_log[:, None])
    return lower_bound * torch.sigmoid(A_log.double().exp()[:, None] * x)


def delta_rule(q, k, v, g, beta, scale=None, initial_state=None, edges=None):
    """Return (output, final state), differentiably. `edges` is cu_seqlens as a list."""
    B, T, HV, V = v.shape
    K = k.shape[-1]
    zeros = {"dtype": torch.float64, "device": v.device}
    scale = K**-0.5 if scale is None else scale
    q, k = (x.double().repeat_interleave(HV // k.shape[2], 2) for x in (q, k))
    q, k, v, g, beta = (x.double().flatten(0, 1).unbind() for x in (q, k, v, g, beta))
    edges = [n * T for n in range(B + 1)] if edges is None else edges
    rows, finals = [torch.zeros(HV, V, **zeros)] * (B * T), []
    for n, (start, end) in enumerate(itertools.pairwise(edges)):
        S = torch.zeros(HV, K, V, **zeros) if initial_state is None else initial_state[n].double()
        for t in range(start, end):
            S = S * g[t].exp().view(HV, -1, 1)
            correction = beta[t][:, None] * (v[t] - (k[t][:, None] @ S)[:, 0])
            S = S + k[t][:, :, None] * correction[:, None]
            rows[t] = scale * (q[t][:, None] @ S)[:, 0]
        finals.append(S)
    return _stack(rows, (B, T, HV, V), zeros), _stack(finals, (len(edges) - 1, HV, K, V), zeros)


def _stack(pieces, shape, options):
    return torch.stack(pieces).view(shape) if pieces else torch.zeros(shape, **options)
