"""The steps on Hopper, in CuTe DSL: one launch, with a block for each sequence and key head."""
