import torch

from tests.every_op.case import Case


def _pool(device):
    return torch.randn(5, 2, 32, 16, device=device).mT


def _slots(device):
    return torch.arange(-1, 5, 2, device=device)


def _gather(device):
    fresh = torch.arange(3, device=device) == 1
    return {"pool": _pool(device), "slots": _slots(device), "fresh": fresh}


def _scatter(device):
    pool = torch.randn(5, 96, 3, device=device, dtype=torch.bfloat16)
    return {"states": torch.randn(3, 96, 3, device=device), "pool": pool, "slots": _slots(device)}


def _scatter_reference(device):
    states, base = torch.randn(3, 8, 3, device=device), torch.randn(2, 5, 8, 3, device=device)
    view = {"base": base, "offset": 120, "shape": [5, 8, 3], "strides": [24, 3, 1]}
    return {"states": states, **view, "slots": _slots(device)}


CASES = [
    Case("_gather_slots", "recurrent", _gather),
    Case("_scatter_slots", "conv", _scatter),
    Case("_scatter_slots_reference", "view", _scatter_reference, devices=("cpu",), launches=0),
]
