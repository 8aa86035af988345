"""SGLang's norm functions: signatures, the return rule and the destinations."""

import inspect
import itertools

import pytest
import torch

from gdn_ops.adapters import sglang
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import REFERENCE, TRITON, on
from tests.norm import oracle

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LAYER_NORM = (
    "x, weight, bias, residual=None, x1=None, weight1=None, bias1=None, eps=1e-06, dropout_p=0.0, "
    "rowscale=None, prenorm=False, residual_in_fp32=False, zero_centered_weight=False, "
    "is_rms_norm=False, return_dropout_mask=False, out_dtype=None, out=None, residual_out=None"
)
SIGNATURES = {
    **dict.fromkeys(("l2norm_fwd", "l2norm", "l2_norm"), "x, eps=1e-06, output_dtype=None"),
    "L2Norm": "eps=1e-06, output_dtype=None",
    "layer_norm_fn": LAYER_NORM,
    "rms_norm_fn": LAYER_NORM.replace("is_rms_norm=False, ", ""),
    "norm_infer": "x, weight, bias, eps, is_rms_norm=False, out=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(sglang, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


@pytest.mark.parametrize("name", ["l2norm_fwd", "l2norm", "l2_norm", "L2Norm"])
def test_l2norm_of_a_column_slice(name):
    x, function = torch.randn(5, 40).bfloat16()[:, 8:24], getattr(sglang, name)
    y = function(0.5, FP32)(x) if name == "L2Norm" else function(x, 0.5, FP32)
    assert_within(y, oracle.l2norm(x.double(), 0.5), oracle.LIMITS[FP32], per=0)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_return_rule(name):
    flags = itertools.product([False, True], repeat=5)
    for has_residual, has_weight1, prenorm, has_masks, has_residual_out in flags:
        tensors = {
            key: torch.randn(2, 3, 16) for key in ("x", "x1", "residual")[: 2 + has_residual]
        }
        tensors |= {
            key: torch.randn(16)
            for key in ("weight", "bias", "weight1", "bias1")[: 2 + 2 * has_weight1]
        }
        tensors["rowscale"] = torch.randn(6)
        options = {
            "eps": 0.1,
            "prenorm": prenorm,
            "zero_centered_weight": True,
            "dropout_p": 0.25 * has_masks,
        }
        residual_out = torch.full((2, 3, 16), torch.nan) if has_residual_out else None
        got = getattr(sglang, f"{name}_fn")(
            **tensors, **options, return_dropout_mask=has_masks, residual_out=residual_out
        )

        extras = has_weight1 + (prenorm or has_residual) + 2 * has_masks
        assert len(got) == 1 + extras if extras else isinstance(got, torch.Tensor)
        got, masks = (got[:-2], got[-2:]) if has_masks else (oracle.as_tuple(got), (None, None))
        doubles = {key: tensor.double() for key, tensor in tensors.items()}
        want = oracle.fused_norm(name, **doubles, **options, masks=masks)
        for pair in zip(got, want, strict=True):
            assert_within(*pair, oracle.LIMITS[FP32])
        if has_residual_out:
            summed = oracle.fused_norm(name, **doubles, **options | {"prenorm": True}, masks=masks)[
                -1
            ]
            assert_within(residual_out, summed, oracle.LIMITS[FP32])


def test_dtypes_of_the_results():
    x = torch.randn(3, 16).bfloat16()

    def dtypes(**options):
        return [t.dtype for t in sglang.rms_norm_fn(x, None, None, prenorm=True, **options)]

    assert dtypes() == [BF16, BF16]
    assert dtypes(residual_in_fp32=True, out_dtype=FP16) == [FP16, FP32]
    assert dtypes(residual=x.half(), residual_in_fp32=True) == [BF16, FP16]
    assert dtypes(out=x.float(), out_dtype=FP16) == [FP32, BF16]


@on(REFERENCE, TRITON)
def test_strided_destinations_are_written_and_rounded_once(target):
    x, residual = torch.randn(2, 2, 3, 128, device=target.device).bfloat16()
    buffer = torch.zeros(3, 2, 128, 3, device=target.device)
    out, residual_out, between = buffer.transpose(0, 1).unbind(-1)
    y, summed = sglang.rms_norm_fn(x, None, None, residual, out=out, residual_out=residual_out)
    assert y is out and summed is residual_out and not between.any()
    want = oracle.fused_norm("rms_norm", x.double(), residual=residual.double())
    for pair in zip((out, residual_out), want, strict=True):
        assert_within(*pair, oracle.LIMITS[FP32])


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("rows", [(0, 4), (4, 0), (1, 5)], ids=["in place", "crossed", "shifted"])
def test_destinations_may_alias_the_inputs(target, rows):
    buffer = torch.randn(9, 128, device=target.device)
    x, residual = buffer[:4], buffer[4:8]
    want = sglang.layer_norm_fn(x, None, None, residual)
    out, residual_out = (buffer[first : first + 4] for first in rows)
    sglang.layer_norm_fn(x, None, None, residual, out=out, residual_out=residual_out)
    assert_same_bits((out, residual_out), want)


def test_gradients_pass_through_a_destination_that_aliases_x():
    def in_place(x, weight):
        hidden = x * 1
        return sglang.rms_norm_fn(hidden, weight, None, out=hidden)

    tensors = {"x": torch.randn(4, 16), "weight": torch.randn(16)}
    oracle.assert_matches_fp64(in_place, lambda **t: oracle.fused_norm("rms_norm", **t), tensors)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norm_infer(name):
    x, (weight, bias), out = torch.randn(16, 5).T, torch.randn(2, 16), torch.empty(5, 16)
    y = sglang.norm_infer(x, weight, bias, 0.1, name == "rms_norm")
    (want,) = oracle.fused_norm(name, x.double(), weight.double(), bias.double(), eps=0.1)
    assert_within(y, want, oracle.LIMITS[FP32])
    assert sglang.norm_infer(x, weight, bias, 0.1, name == "rms_norm", out) is out
    assert_same_bits(out, y)
