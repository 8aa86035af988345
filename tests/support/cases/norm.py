import torch

from tests.support.cases import Case


def _randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=device)


def _heads_of_projection(device):
    return _randn(device, 2, 9, 1024)[..., 256:768].view(2, 9, 4, 128)


def _gated(device):
    return {
        "x": _randn(device, 2, 9, 4, 128),
        "gate": _heads_of_projection(device),
        "weight": _randn(device, 128),
    }


CASES = [
    Case("l2norm", "sliced", lambda d: {"x": _heads_of_projection(d)}, differentiable=("x",)),
    Case(
        "_l2norm_backward",
        "sliced",
        lambda d: {
            "dy": _randn(d, 2, 9, 4, 128),
            "x": _heads_of_projection(d),
            "eps": 1e-6,
            "backend": "auto",
        },
    ),
    Case("gated_rms_norm", "silu", _gated, differentiable=("x", "gate", "weight")),
    Case(
        "_gated_rms_norm_backward",
        "silu",
        lambda d: {
            "dy": _randn(d, 2, 9, 4, 128),
            **_gated(d),
            "eps": 1e-6,
            "activation": "silu",
            "weight_needs_grad": True,
            "backend": "auto",
        },
        launches=2,
    ),
    Case(
        "_dropout_mask",
        "odd",
        lambda d: {
            "seed": torch.full((1,), 2**40 + 7, device=d),
            "rows": 5,
            "width": 30,
            "dropout_p": 0.25,
            "stream": 1,
        },
        launches=0,
    ),
]
