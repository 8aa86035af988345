"""What the per-channel kernels need beyond the scalar gate's, and the records between them.

A *record* holds what `channels.prepare_triton` defines, for one chunk and head. Its matrices are
swizzled tiles, so the scan copies it as it is, and their rows past the chunk's tokens are zero.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Variant

_KEYS_BYTES, _SCORES_BYTES = 2 * CHUNK * DIM, 2 * CHUNK * CHUNK

READS = 0
WRITES = READS + _KEYS_BYTES
GAINS = WRITES + _KEYS_BYTES  # fp32
IS_SPLIT = GAINS + 4 * DIM
QUERIES = GAINS + 1024  # a chunk without output needs nothing from here on
SCORES = QUERIES + _KEYS_BYTES
HIGH_BYTES = SCORES + _SCORES_BYTES
# Only a split chunk has the rest. These two count from its start.
LOW_WRITES, LOW_SCORES, LOW_BYTES = 0, _KEYS_BYTES, _KEYS_BYTES + _SCORES_BYTES
CHUNK_RECORD_BYTES = HIGH_BYTES + LOW_BYTES

# In quarters of an SM for each head of a sequence. Records are stored if a sequence earns the
# first, and then for each that earns the second.
FUSED_QUARTERS, RECORDED_QUARTERS = 6, 2


@dataclasses.dataclass(frozen=True)
class ChannelVariant(Variant):
    is_bounded: bool = False

    # Segments and parts read records again. With fewer SMs a head, memory already bounds the scan.
    sms_for_segments: ClassVar[int] = 8
    sms_for_parts: ClassVar[int] = 8
    # Records start afresh at a checkpoint, while segments count their chunks from the first token.
    segments_take_checkpoints: ClassVar[bool] = False


class Channels(NamedTuple):
    records: Any  # [places, HV] of them, and then an int32 for each token
    places: Any  # for chunks. Each sequence and each checkpoint may leave one unused
    g_head_stride: Any
    lower_bound: Any


class Routes(NamedTuple):
    """Both addresses are 0 unless the device must choose between records and the fused kernel."""

    listed: Any  # as `route_cute.Recorded` has it
    fused_tasks: Any
    most_recorded: Any  # sequences
