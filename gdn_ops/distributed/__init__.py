"""gdn_ops on `torch.distributed`. Importing this teaches DTensor how to shard the ops."""

from gdn_ops.distributed.context import context_parallel_conv1d, context_parallel_delta_rule
from gdn_ops.distributed.plans import ContextParallel, HeadParallel
from gdn_ops.distributed.rules import register_rules as _register_rules

__all__ = [
    "ContextParallel",
    "HeadParallel",
    "context_parallel_conv1d",
    "context_parallel_delta_rule",
]

_register_rules()
