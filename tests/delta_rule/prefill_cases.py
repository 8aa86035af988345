from tests.delta_rule.prefill_support import make_conv, make_delta_rule
from tests.every_op.case import Case, into, on_hopper, portable


def _delta_rule(device):
    return make_delta_rule(device, heads=(2, 4), dims=(128, 128)) | portable(device)


CASES = [
    Case("gated_delta_rule_prefill", "mixed", _delta_rule, launches=4),
    on_hopper("gated_delta_rule_prefill", _delta_rule),
    Case("causal_conv1d_prefill", "mixed", make_conv, launches=2),
    # Its Triton kernels are those above, and take long to compile and trace.
    into(Case("gated_delta_rule_prefill", "mixed", _delta_rule, ("cpu",))),
    into(on_hopper("gated_delta_rule_prefill", _delta_rule)),
]
