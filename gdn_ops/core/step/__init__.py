"""Whole decode steps, deferred writes and speculation. Private: use the functions of `gdn_ops`."""

from gdn_ops.core.step.functions import (
    accept_drafts,
    decode_step,
    deferred_decode_step,
    flush_ring,
    new_ring,
    verify_drafts,
)

__all__ = [
    "accept_drafts",
    "decode_step",
    "deferred_decode_step",
    "flush_ring",
    "new_ring",
    "verify_drafts",
]
