import torch

from tests.core.support import floats_of, make_core
from tests.delta_rule.chunk_support import make_chunk
from tests.delta_rule.prefill_support import make_delta_rule
from tests.every_op.case import Case, on_hopper, portable


def _packed(device):
    """With the head sizes of the delta rule's own case, whose compiled kernels it shares."""
    sizes = ((1, 9), (0, 3, 3, 8), (2, 4), (128, 128))
    return make_core(device, *sizes, torch.bfloat16) | portable(device)


def _normed(rule):
    v = rule["v"]
    gate, weight = torch.randn_like(v).flatten(-2), v.new_ones(v.shape[-1])
    return {"gate": gate, "weight": weight, "eps": 1e-6, "activation": "silu"} | rule


def _normed_rule(device):
    return _normed(make_chunk(device, (1, 70), (0, 3, 3, 68), fused=True))


def _normed_prefill(device):
    return _normed(make_delta_rule(device, heads=(2, 4), dims=(128, 128)))


_FLOATS = tuple(floats_of(make_core("meta")))
CASES = [
    Case("gated_delta_core", "packed", _packed, differentiable=_FLOATS, launches=4),
    on_hopper("_normed_delta_rule", _normed_rule),
    on_hopper("_normed_prefill", _normed_prefill),
]
