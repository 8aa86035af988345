"""The Hopper backward for per-channel gates: its two scans, and the order of its kernels."""
