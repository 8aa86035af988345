"""The chunked delta rule for Hopper, in CuTe DSL. Only the `*_cute` modules import the DSL."""
