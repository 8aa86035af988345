"""The chunked delta rule in CuTe DSL, for Hopper."""
