"""The causal convolution in fp64, by torch's own conv1d. It shares no code with the package."""

import itertools

import torch
import torch.nn.functional as F

# The relative error of fp32 arithmetic whose result is rounded once to this dtype.
ONE_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 3e-6}


def convolve(x, weight, bias=None, initial_state=None, edges=None, activation="silu"):
    """Return (y, final state of W columns), differentiably. `edges` is cu_seqlens as a list."""
    B, T, C = x.shape
    W = weight.shape[1]
    edges = [n * T for n in range(B + 1)] if edges is None else edges
    columns = x.double().flatten(0, 1).T
    bias = None if bias is None else bias.double()
    pieces, finals = [], []
    for n, (start, end) in enumerate(itertools.pairwise(edges)):
        past = columns[:, :0] if initial_state is None else initial_state[n].double()
        seen = torch.cat([F.pad(past, (W - past.shape[1], 0)), columns[:, start:end]], 1)
        z = F.conv1d(seen, weight.double()[:, None], bias, groups=C)[:, 1:]
        pieces.append(F.silu(z) if activation == "silu" else z)
        finals.append(seen[:, -W:])
    y = F.pad(torch.cat(pieces, 1), (edges[0], B * T - edges[-1]))
    return y.T.reshape(B, T, C), torch.stack(finals)
