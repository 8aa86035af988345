"""Checks on the values of a model's inputs, which hold in compiled and exported models too."""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from gdn_ops._runtime.arming import assert_on_device


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by torch 2.11, `torch.compiler.is_exporting` is true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def require(holds: Tensor, message: str, got: Tensor | None = None, may_sync: bool = True) -> None:
    """Raise `ValueError` unless all of `holds` is true, or else assert that on the device."""
    if is_tracing(holds) or not (may_sync or holds.is_cpu):
        assert_on_device(holds.all(), message)
    elif not holds.all():
        raise ValueError(message if got is None else f"{message}, got {got}")
