"""The chunked delta rule. Private: use the functions of `gdn_ops`."""

from gdn_ops.chunk.functions import chunk_gated_delta_rule

__all__ = ["chunk_gated_delta_rule"]
