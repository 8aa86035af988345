"""The WY representation of a chunk, stage by stage. Private: use the functions of `gdn_ops`."""

from gdn_ops.delta_rule.wy.functions import chunk_gate_cumsum, recompute_w_u, wy_inverse

__all__ = ["chunk_gate_cumsum", "recompute_w_u", "wy_inverse"]
