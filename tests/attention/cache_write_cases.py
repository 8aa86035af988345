import torch

from tests.every_op.case import Case


def _scatter(device):
    pool = torch.randn(5, 96, 3, device=device, dtype=torch.bfloat16)
    slots = torch.arange(-1, 5, 2, device=device)
    return {"states": torch.randn(3, 96, 3, device=device), "pool": pool, "slots": slots}


CASES = [Case("_scatter_slots", "conv", _scatter)]
