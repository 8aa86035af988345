"""What the scans are compiled for, and what they are called with beyond the forward's arguments."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from gdn_ops.delta_rule.chunked.sm90.channels.variant import ChannelVariant

DIRECTIONS = 2
INVERSE_SHAPE = (10, 16, 16)  # the blocks of a chunk's lower triangle


@dataclasses.dataclass(frozen=True)
class ScansVariant(ChannelVariant):
    # Both scans store something for every chunk, so a later part would only repeat the earlier.
    sms_for_parts: ClassVar[int] = 2**20


class ScanAddresses(NamedTuple):
    """In bytes, and 0 for a tensor that is absent."""

    records: Any
    inverses: Any
    d_output: Any
    d_final: Any  # fp32, like the next, which is dense
    d_initial: Any
    corrections: Any  # these three as in `Scanned`
    states: Any
    d_states: Any


class Slots(NamedTuple):
    """Of one scan's states, as in `Sequences.state_slots`."""

    number: Any
    skips_zeros: Any  # 0 or 1


class ScanSizes(NamedTuple):
    max_chunks: Any
    states: Slots
    d_states: Slots
    d_output: Any  # strides in elements, by token and head
    d_final: Any  # all four


class Scans(NamedTuple):
    at: ScanAddresses
    sizes: ScanSizes
