"""The flash-attention forward for Hopper, in CuTe DSL."""
