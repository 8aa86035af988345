import torch

from tests.every_op.case import Case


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


def _seed(device):
    return torch.full((1,), 2**40 + 7, device=device)


def _add_rms(device):
    return {
        "x": _randn(device, 2, 9, 256),
        "weight": _randn(device, 256),
        "residual": _randn(device, 2, 9, 256),
    }


def _every_option(device):
    return {
        **{name: _randn(device, 2, 9, 100) for name in ("x", "x1", "residual")},
        **{name: _randn(device, 100) for name in ("weight", "bias", "weight1", "bias1")},
        "rowscale": _randn(device, 2, 9),
        "seed": _seed(device),
        "dropout_p": 0.25,
        "zero_centered_weight": True,
        "residual_in_fp32": True,
        "return_dropout_mask": True,
    }


def _add_rms_backward(device):
    return {
        **dict.fromkeys(("dy1", "x", "x1", "weight1", "rowscale", "seed")),
        **{name: _randn(device, 2, 9, 256) for name in ("dy", "dsummed", "summed")},
        "weight": _randn(device, 256),
        "kind": "rms",
        "eps": 1e-6,
        "dropout_p": 0.0,
        "zero_centered_weight": False,
        "gradient_dtypes": [1, 1, 0, 0, 0, 0, 0, 0],
        "backend": "auto",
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
    Case("rms_norm", "residual", _add_rms, differentiable=("x", "weight", "residual")),
    Case(
        "layer_norm",
        "every-option",
        _every_option,
        differentiable=("x", "x1", "residual", "weight", "bias", "weight1", "bias1", "rowscale"),
    ),
    Case("_layer_norm_backward", "residual", _add_rms_backward, launches=2),
]
