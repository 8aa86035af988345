"""The FLOPs of the fused steps. A token's write to the state counts here, even if deferred."""

from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.ops import deferred_step_op, step_op, verify_op
from gdn_ops.delta_rule.products import rule_flops


@step_op.register_flops
@deferred_step_op.register_flops
@verify_op.register_flops
def _flops(step: Step) -> int:
    conv = 2 * step.qkv.numel() * step.conv_weight.shape[1]
    return conv + rule_flops(step.z.numel(), step.pool.shape[2])
