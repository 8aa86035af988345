"""The backward pass: its portable kernels, and the passes that the Hopper kernel shares."""
