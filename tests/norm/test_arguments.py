"""Bad arguments to the norms are refused by name, eagerly and when traced."""

import pytest
import torch

import gdn_ops
from gdn_ops.adapters import sglang
from gdn_ops.nn.norm import GatedRMSNorm, L2Norm, LayerNorm, RMSNorm

X, ROW = torch.ones(3, 8), torch.ones(8)
SEED = torch.ones(1, dtype=torch.int64)
BAD_CALLS = [
    ("l2norm", {"x": [1.0]}, TypeError, "x must be a tensor, got list"),
    ("l2norm", {"x": X.long()}, TypeError, "x must have dtype .* got torch.int64"),
    ("l2norm", {"x": X[0, 0]}, ValueError, r"x must have shape \[..., D\] .* got \[\]"),
    ("l2norm", {"x": X[:, :0]}, ValueError, r"D from 1 to 262144, got \[3, 0\]"),
    ("l2norm", {"x": torch.ones(262145)}, ValueError, r"D from 1 to 262144, got \[262145\]"),
    ("l2norm", {"eps": -1.0}, ValueError, "eps must be finite and at least 0, got -1.0"),
    ("l2norm", {"eps": float("nan")}, ValueError, "eps must be finite"),
    ("l2norm", {"out_dtype": torch.int8}, TypeError, "out_dtype must be .* got torch.int8"),
    ("l2norm", {"backend": "fast"}, ValueError, "backend must be one of"),
    ("l2norm", {"backend": "triton"}, ValueError, "needs CUDA tensors"),
    ("gated_rms_norm", {"gate": None}, TypeError, "gate must be a tensor, got NoneType"),
    ("gated_rms_norm", {"gate": ROW}, ValueError, r"gate must have shape .* \[3, 8\], got \[8\]"),
    ("gated_rms_norm", {"gate": X.double()}, TypeError, "gate must have dtype"),
    ("gated_rms_norm", {"gate": X, "weight": X}, ValueError, r"weight must have shape \[D\]"),
    ("gated_rms_norm", {"gate": X, "activation": "relu"}, ValueError, "activation must be one of"),
    ("layer_norm", {"weight": 1.0}, TypeError, "weight must be a tensor or None, got float"),
    ("layer_norm", {"bias": ROW[:4]}, ValueError, r"bias must have shape \[D\] = \[8\], got \[4\]"),
    ("layer_norm", {"weight1": ROW.int()}, TypeError, "weight1 must have dtype"),
    ("layer_norm", {"bias1": ROW}, ValueError, "bias1 needs weight1"),
    ("layer_norm", {"residual": X[:2]}, ValueError, "residual must have shape"),
    ("rms_norm", {"x1": X.T}, ValueError, "x1 must have shape"),
    ("rms_norm", {"rowscale": ROW}, ValueError, "rowscale must have one element for each row"),
    ("rms_norm", {"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1, got 1.5"),
    ("rms_norm", {"dropout_p": -0.1}, ValueError, "dropout_p must be from 0 to 1"),
    ("rms_norm", {"out_dtype": "bf16"}, TypeError, "out_dtype must be a dtype or None, got str"),
]
bad_calls = pytest.mark.parametrize(
    ("name", "arguments", "error", "message"), BAD_CALLS, ids=[call[3] for call in BAD_CALLS]
)


@bad_calls
def test_function(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(gdn_ops, name)(**{"x": X, **arguments})


@bad_calls
def test_function_when_traced(name, arguments, error, message):
    torch.compiler.reset()
    function = torch.compile(getattr(gdn_ops, name), backend="eager")
    with pytest.raises(Exception, match=message):
        function(**{"x": X, **arguments})


def test_tensors_on_two_devices():
    with pytest.raises(ValueError, match="weight must be on the device of x, cpu, got meta"):
        gdn_ops.rms_norm(X, ROW.to("meta"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dropout_p": 0.5}, ValueError, "needs seed"),
        ({"seed": SEED}, ValueError, "seed needs dropout_p"),
        ({"dropout_p": 0.5, "seed": SEED.int()}, TypeError, "seed must have dtype"),
        ({"dropout_p": 0.5, "seed": SEED[:0]}, ValueError, "seed must have shape"),
    ],
)
def test_seed_of_the_op(arguments, error, message):
    with pytest.raises(error, match=message):
        torch.ops.gdn.layer_norm(X, **arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: L2Norm(eps=-1.0), ValueError, "eps must be"),
        (lambda: L2Norm(output_dtype=torch.int8), TypeError, "output_dtype must be"),
        (lambda: GatedRMSNorm(8, activation="relu"), ValueError, "activation must be"),
        (lambda: GatedRMSNorm(0), ValueError, "hidden_size must be from 1"),
        (lambda: LayerNorm((2, 4)), TypeError, "hidden_size must be an int, got tuple"),
        (lambda: RMSNorm(8, dropout_p=2.0), ValueError, "dropout_p must be"),
        (lambda: RMSNorm(8, backend="fast"), ValueError, "backend must be"),
        (lambda: RMSNorm(4, elementwise_affine=False)(X), ValueError, r"\[..., 4\], got \[3, 8\]"),
        (lambda: sglang.l2norm(X, 1e-6, torch.int8), TypeError, "output_dtype must be"),
        (lambda: sglang.norm_infer(ROW, None, None, 1e-6), ValueError, r"shape \[M, D\]"),
    ],
)
def test_modules_and_adapters(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("residual_out", "error", "message"),
    [
        (lambda out: out, ValueError, "another tensor than out"),
        (lambda out: ROW, ValueError, "residual_out must have shape"),
        (lambda out: out.long(), TypeError, "residual_out must have dtype"),
        (lambda out: out.to("meta"), ValueError, "residual_out must be on the device"),
        (lambda out: ROW.expand(3, 8), ValueError, "residual_out must not be an expanded"),
    ],
)
def test_a_bad_destination_leaves_the_other_unwritten(residual_out, error, message):
    out = torch.zeros(3, 8)
    with pytest.raises(error, match=message):
        sglang.rms_norm_fn(X, None, None, out=out, residual_out=residual_out(out))
    assert not out.any()
