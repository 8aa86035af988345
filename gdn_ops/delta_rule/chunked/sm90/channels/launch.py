"""What `forward.launch` does differently for per-channel gates."""

import torch

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    CHUNK_RECORD_BYTES,
    Channels,
    ChannelVariant,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Sizes, Variant


def load_kernel(variant: Variant, call: DeltaRule) -> Kernel:
    from gdn_ops.delta_rule.chunked.sm90.channels.kernel_cute import compile_channels

    by_channel = ChannelVariant(**vars(variant), is_bounded=call.lower_bound is not None)
    return cached_kernel(compile_channels, by_channel, 90)


def new_arguments(call: DeltaRule, sizes: Sizes, launch: Launch) -> Channels:
    """The records follow the scalar gate's addresses, and the rest its numbers."""
    places = sizes.tokens // CHUNK + sizes.sequences + sizes.checkpoints
    size = places * sizes.value_heads * CHUNK_RECORD_BYTES + 4 * sizes.tokens
    records = launch.empty(call.v, (size,), torch.uint8)
    return Channels(records, places, call.g.stride(1), float(call.lower_bound or 0))
