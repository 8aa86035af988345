"""SGLang's norms, with their signatures."""

import torch
from torch import Tensor

from gdn_ops import norm
from gdn_ops.nn import norm as modules
from gdn_ops.norm.execute import check_out_dtype

__all__ = ["L2Norm", "l2_norm", "l2norm", "l2norm_fwd"]


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """`gdn_ops.l2norm`. Unlike the original, it has a backward."""
    check_out_dtype("output_dtype", output_dtype)
    return norm.l2norm(x, eps=eps, out_dtype=output_dtype)


l2_norm = l2norm
l2norm_fwd = l2norm


class L2Norm(modules.L2Norm):
    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__(eps, output_dtype)
