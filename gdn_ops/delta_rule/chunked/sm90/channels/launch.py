"""What `forward.launch` does differently for per-channel gates."""

from typing import Any

import torch

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel
from gdn_ops._runtime.replay import Address, Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    CHUNK_RECORD_BYTES,
    FUSED_QUARTERS,
    RECORDED_QUARTERS,
    Channels,
    ChannelVariant,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, RECORD_BYTES, Sizes, Variant


def load_kernel(variant: Variant, call: DeltaRule) -> Kernel:
    from gdn_ops.delta_rule.chunked.sm90.channels.kernel_cute import compile_channels

    by_channel = ChannelVariant(**vars(variant), is_bounded=call.lower_bound is not None)
    return cached_kernel(compile_channels, by_channel, 90)


def new_arguments(
    call: DeltaRule, sizes: Sizes, launch: Launch, recorded: int | None = None
) -> Channels:
    """With room for the records of so many sequences, or of all."""
    recorded = sizes.sequences if recorded is None else recorded
    places = sizes.tokens // CHUNK + recorded + sizes.checkpoints if recorded else 0
    size = places * sizes.value_heads * CHUNK_RECORD_BYTES + 4 * sizes.tokens
    records = launch.empty(call.v, (size,), torch.uint8)
    return Channels(records, places, call.g.stride(1), float(call.lower_bound or 0))


def new_forward_arguments(
    call: DeltaRule, sizes: Sizes, launch: Launch
) -> tuple[list[Any], list[Any]]:
    """What follows the scalar gate's addresses, and what follows its numbers."""
    quarters = 4 * sizes.blocks // sizes.value_heads
    tables: list[Address | None] = [None, None]
    if call.cu_seqlens is None or sizes.sequences == 1 or sizes.blocks < sizes.value_heads:
        recorded = sizes.sequences if quarters >= FUSED_QUARTERS * sizes.sequences else 0
    else:
        recorded = min(sizes.sequences, quarters // RECORDED_QUARTERS)
        tasks = (sizes.sequences + 1) * RECORD_BYTES
        scratch = launch.empty(call.v, (tasks + 4 * (recorded + 1),), torch.uint8)
        tables = [(scratch, tasks), (scratch, 0)]
    records, *numbers = new_arguments(call, sizes, launch, recorded)
    return [records, *tables], [*numbers, recorded]
