"""The layer's core over whole sequences. Private: use the functions of `gdn_ops`."""

from gdn_ops.core import flops  # noqa: F401 (registers rules of the ops)
from gdn_ops.core.functions import gated_delta_core

__all__ = ["gated_delta_core"]
