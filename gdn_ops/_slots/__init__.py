"""Copies states out of and into a pool's slots. Stored programs of the layer's prefill call it."""

from gdn_ops._slots import ops  # noqa: F401
