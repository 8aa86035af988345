"""The delta rule's backward on Hopper, in CuTe DSL."""
