"""The Hopper forward for a gate on each key channel."""
