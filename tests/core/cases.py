import torch

from tests.core.support import floats_of, make_core
from tests.every_op.case import Case, portable


def _packed(device):
    """With the head sizes of the delta rule's own case, whose compiled kernels it shares."""
    sizes = ((1, 9), (0, 3, 3, 8), (2, 4), (128, 128))
    return make_core(device, *sizes, torch.bfloat16) | portable(device)


_FLOATS = tuple(floats_of(make_core("meta")))
CASES = [Case("gated_delta_core", "packed", _packed, differentiable=_FLOATS, launches=4)]
