"""The Hopper backward for per-channel gates, after its scans: each chunk on its own."""
