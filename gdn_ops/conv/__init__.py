"""The causal depthwise convolution. Private: use the functions of `gdn_ops`."""

__all__: list[str] = []
