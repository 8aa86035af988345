"""Grouped-query attention, for the full-attention layers of hybrid models."""

from typing import Any

from gdn_ops.attention.functions import gqa_attention

__all__ = ["gqa_attention"]


def __getattr__(name: str) -> Any:
    """`PackGQA` is imported on first use, because it needs CuTe DSL."""
    if name != "PackGQA":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gdn_ops.attention.pack_gqa_cute import PackGQA

    return PackGQA
