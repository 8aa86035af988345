"""Copies of the arguments that the kernels cannot read where they lie."""

from typing import Any

from gdn_ops._runtime.launch import with_aligned_rows
from gdn_ops.attention.arguments import DIFFERENTIABLE, INDICES, Attention


def kernel_layout(call: Attention) -> Attention:
    changes: dict[str, Any] = {}
    for name in (*DIFFERENTIABLE, *INDICES):
        if (x := getattr(call, name)) is not None:
            changes[name] = x.contiguous() if name in INDICES else with_aligned_rows(x)
    return call._replace(**changes)
