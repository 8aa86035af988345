"""Checks on the values of a model's inputs, which hold in compiled and exported models too."""

from torch import Tensor
from transformers.utils.import_utils import is_tracing

from gdn_ops._runtime import torch_private


def require(holds: Tensor, message: str, got: Tensor | None = None, may_sync: bool = True) -> None:
    """Raise `ValueError` unless all of `holds` is true, or else assert that on the device."""
    if is_tracing(holds) or not (may_sync or holds.is_cpu):
        torch_private.assert_on_device(holds.all(), message)
    elif not holds.all():
        raise ValueError(message if got is None else f"{message}, got {got}")
