"""Copies states out of and into the slots of a pool, for the layer's prefill. Private."""
