"""The Hopper backward, after FlashAttention-3's. docs/internals.md describes it."""
