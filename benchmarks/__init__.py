"""Times gdn_ops beside its peers. Run `python -m benchmarks`."""
