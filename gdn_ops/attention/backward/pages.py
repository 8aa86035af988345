"""Gradients through a paged cache, which the kernels see as a contiguous copy."""

from collections.abc import Callable

import torch
from torch import Tensor

from gdn_ops.attention.arguments import AttentionBackward, Gradients


def through_pages(
    call: AttentionBackward, differentiate: Callable[[AttentionBackward], Gradients]
) -> Gradients:
    """Sequences may share pages, whose gradients are then summed."""
    forward = call.forward
    assert forward.page_table is not None
    pages = forward.page_table.clamp(0, forward.k.shape[0] - 1).long()

    def scatter(gathered: Tensor) -> Tensor:
        sums = gathered.new_zeros(forward.k.shape, dtype=torch.float32)
        by_page = gathered.unflatten(1, (pages.shape[1], -1)).float()
        return sums.index_put((pages,), by_page, accumulate=True).to(gathered.dtype)

    k, v = (x[pages].flatten(1, 2) for x in (forward.k, forward.v))
    gradients = differentiate(call._replace(forward=forward._replace(k=k, v=v, page_table=None)))
    return gradients._replace(k=scatter(gradients.k), v=scatter(gradients.v))
