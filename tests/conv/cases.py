import torch

from tests.every_op.case import Case

CHANNELS = 48


def _random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=device, dtype=dtype)


def _indices(device, values):
    return torch.tensor(values, dtype=torch.int32).to(device)


def dense(device):
    return {"x": _random(device, 2, 37, CHANNELS), "weight": _random(device, CHANNELS, 4)}


def _packed_inputs(device):
    return {
        "x": _random(device, 1, 70, CHANNELS + 16)[..., 8:-8],
        "weight": _random(device, CHANNELS, 4),
        "bias": _random(device, CHANNELS, dtype=torch.float32),
        "initial_state": _random(device, 3, CHANNELS, 3),
        "cu_seqlens": _indices(device, [0, 2, 2, 67]),
    }


def packed(device):
    return _packed_inputs(device) | {"output_final_state": True}


def _gradient_inputs(device):
    incoming = {"dy": _random(device, 1, 70, CHANNELS), "d_final": _random(device, 3, CHANNELS, 3)}
    return incoming | {"dy1": None, "dy2": None} | _packed_inputs(device)


def _gradient_in_parts(device):
    parts = {"dy": 8, "dy1": 16, "dy2": CHANNELS - 24}
    return _gradient_inputs(device) | {name: _random(device, 1, 70, n) for name, n in parts.items()}


def update(device):
    return {
        "x": _random(device, 1, 3, CHANNELS),
        "pool": _random(device, 5, CHANNELS, 3),
        "indices": _indices(device, [4, -1, 0]),
        "weight": _random(device, CHANNELS, 4),
        "bias": _random(device, CHANNELS),
    }


def update_by_columns(device):
    return update(device) | {"pool": _random(device, 5, 3, CHANNELS).mT}


def chains(device):
    return update(device) | {
        "x": _random(device, 1, 8, CHANNELS),
        "pool": _random(device, 5, CHANNELS, 6),
        "cu_seqlens": _indices(device, [0, 4, 5, 7]),
        "offsets": _indices(device, [3, 0, 1]),
    }


def trees(device):
    return update(device) | {
        "x": _random(device, 3, 3, CHANNELS),
        "pool": _random(device, 5, 3, CHANNELS, 3),
        "parents": _indices(device, [[-1, 0, 0], [-1, 0, 1], [-1, -1, 1]]),
        "source_pool": _random(device, 4, CHANNELS, 3),
        "sources": _indices(device, [1, -1, 3]),
    }


CASES = [
    Case("causal_conv1d", "dense", dense, differentiable=("x", "weight")),
    Case(
        "causal_conv1d", "packed", packed, differentiable=("x", "weight", "bias", "initial_state")
    ),
    Case("_causal_conv1d_gradients", "packed", _gradient_inputs, launches=2),
    Case("_causal_conv1d_gradients", "parts", _gradient_in_parts, launches=2),
    Case("causal_conv1d_update", "padded", update),
    Case("causal_conv1d_update", "by-columns", update_by_columns),
    Case("causal_conv1d_verify", "chains", chains),
    Case("causal_conv1d_verify", "trees", trees),
]
