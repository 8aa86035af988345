"""`gdn::gated_delta_core`: the conv, the delta rule and the gated norm in turn.

It is a composite of those three ops. Export keeps it as one node, while autograd, fake tensors and
Inductor see the three, so it needs no backward op or fake of its own and hides no Triton kernel.
"""

from torch import Tensor

from gdn_ops._runtime.autocast import autocast_dtype
from gdn_ops._runtime.ops import define_composite
from gdn_ops.core.arguments import Core
from gdn_ops.core.autograd import conv_and_rule
from gdn_ops.delta_rule.ops import choose_chunked_backend
from gdn_ops.norm.arguments import GatedNorm
from gdn_ops.norm.ops import gated_norm_op


@define_composite("gated_delta_core")
def core_op(call: Core) -> tuple[Tensor, Tensor | None, Tensor]:
    heads, portable = call.check(), call.backend
    if portable == "cute":  # only the rule has such a kernel
        like = call.qkv.new_empty(0, dtype=autocast_dtype(call.qkv))
        by_channel = call.a.dim() == 4
        choose_chunked_backend("cute", like, heads.K, heads.V, by_channel)  # raises before a stage
        portable = "triton"
    o, conv_state, state = conv_and_rule(call, heads, portable)
    gate = call.z.unflatten(-1, (heads.HV, heads.V))
    norm = GatedNorm(o, gate, call.norm_weight, call.norm_eps, call.gate_activation, portable)
    return gated_norm_op(norm).flatten(-2), conv_state, state
