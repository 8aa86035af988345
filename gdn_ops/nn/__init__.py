"""Modules built on the ops."""

from gdn_ops.nn import norm as _norm
from gdn_ops.nn.gated_delta_net import GatedDeltaNet
from gdn_ops.nn.norm import *  # noqa: F403
from gdn_ops.nn.state_pool import StatePool

__all__ = ["GatedDeltaNet", "StatePool"]
__all__ += _norm.__all__
