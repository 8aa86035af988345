"""The raw gates in plain PyTorch, for the references."""

import torch.nn.functional as F
from torch import Tensor


def log_decay(
    g: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
) -> Tensor:
    """From fp32 `[tokens, HV]` or `[tokens, HV, K]`, to `[tokens, HV, 1 or K]`."""
    g = g if g.dim() == 3 else g[..., None]
    if A_log is None:
        return g
    raw = g if dt_bias is None else g + dt_bias.float().reshape(g.shape[1:])
    rate = A_log.float().exp()[:, None]
    if lower_bound is not None:
        return lower_bound * (rate * raw).sigmoid()
    return -rate * F.softplus(raw, softplus_beta, softplus_threshold)
