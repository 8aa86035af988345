"""Moves a transformers model onto gdn_ops. It needs this package's `transformers` extra."""

from gdn_ops.adapters.transformers._patch import patch

__all__ = ["patch"]
