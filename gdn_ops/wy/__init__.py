"""The WY representation of a chunk, stage by stage. Private: use the functions of `gdn_ops`."""

__all__: list[str] = []
