"""`gdn::layer_norm` and `gdn::rms_norm`, which share a schema, and their one backward op."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.library import triton_op

from gdn_ops._runtime.checks import check_out_dtype
from gdn_ops.norm.execute import (
    PARAMETER_DTYPES,
    check_inputs,
    or_empty,
    run_backward,
    run_forward,
)
from gdn_ops.norm.formula import Formula, InputGradients, Inputs, OutputGradients, Outputs, Saved

# The forward ops' leading arguments, in their order.
DIFFERENTIABLE = ("x", "weight", "bias", "residual", "x1", "weight1", "bias1", "rowscale")
# A schema cannot hold a list of dtypes, so the backward op takes positions in this.
GRADIENT_DTYPES = (None, *PARAMETER_DTYPES)


@triton_op("gdn::_layer_norm_backward", mutates_args=())
def layer_norm_backward(
    dy: Tensor,
    dy1: Tensor | None,
    dsummed: Tensor | None,
    x: Tensor | None,
    x1: Tensor | None,
    summed: Tensor | None,
    weight: Tensor | None,
    weight1: Tensor | None,
    rowscale: Tensor | None,
    seed: Tensor | None,
    center: bool,
    eps: float,
    dropout_p: float,
    zero_centered_weight: bool,
    gradient_dtypes: list[int],
    backend: str,
) -> list[Tensor]:
    """The gradients of those of `DIFFERENTIABLE` whose entry of `gradient_dtypes` is not 0."""
    shapes = dict.fromkeys(("x", "x1", "residual"), dy.shape)
    if rowscale is not None:
        shapes["rowscale"] = rowscale.shape
    wanted = {
        name: dy.new_empty(shapes.get(name, dy.shape[-1:]), dtype=GRADIENT_DTYPES[code])
        for name, code in zip(DIFFERENTIABLE, gradient_dtypes, strict=True)
        if code
    }
    run_backward(
        Formula(
            "layer" if center else "rms",
            eps,
            dropout_p=dropout_p,
            zero_centered_weight=zero_centered_weight,
        ),
        Saved(x, x1, summed, weight=weight, weight1=weight1, rowscale=rowscale, seed=seed),
        OutputGradients(dy, dy1, dsummed),
        InputGradients(*map(wanted.get, InputGradients._fields)),
        backend,
    )
    return list(wanted.values())


def _plan_gradients(inputs: Inputs) -> tuple[list[int], dict[str, str]]:
    """The backward op's `gradient_dtypes`, and for each input the one whose gradient it takes.

    Terms that enter the sum untouched have one gradient, which is written once for each dtype.
    """
    untouched = {"residual"}
    if inputs.seed is None:
        untouched |= {"x1"} if inputs.rowscale is not None else {"x", "x1"}
    codes, sources = [], {}
    writers: dict[torch.dtype, str] = {}
    for name in DIFFERENTIABLE:
        tensor = getattr(inputs, name)
        if tensor is not None and tensor.requires_grad:
            sources[name] = writers.setdefault(tensor.dtype, name) if name in untouched else name
        codes.append(GRADIENT_DTYPES.index(tensor.dtype) if sources.get(name) == name else 0)
    return codes, sources


def _differentiate(
    ctx: Any, dy: Tensor | None, dy1: Tensor | None, dsummed: Tensor | None, *masks: None
) -> tuple[Tensor | None, ...]:
    x, x1, summed, *others = ctx.saved_tensors
    if dy is None:
        dy = torch.zeros_like(x if summed is None else summed)
    dy1, dsummed = dy1 if ctx.has_y1 else None, dsummed if ctx.has_sum else None
    codes = list(ctx.gradient_dtypes)
    if dy1 is None:
        codes[DIFFERENTIABLE.index("weight1")] = codes[DIFFERENTIABLE.index("bias1")] = 0
    results = layer_norm_backward(
        dy, dy1, dsummed, x, x1, summed, *others, *ctx.options, codes, ctx.backend
    )
    written = [name for name, code in zip(DIFFERENTIABLE, codes, strict=True) if code]
    by_name = dict(zip(written, results, strict=True))
    gradients = [by_name.get(ctx.sources.get(name)) for name in DIFFERENTIABLE]
    return *gradients, *[None] * (ctx.arguments - len(gradients))


def _define(name: str, kind: Literal["layer", "rms"]) -> None:
    @triton_op(f"gdn::{name}", mutates_args=())
    def norm(
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        x1: Tensor | None = None,
        weight1: Tensor | None = None,
        bias1: Tensor | None = None,
        rowscale: Tensor | None = None,
        seed: Tensor | None = None,
        eps: float = 1e-6,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
        out_dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        formula = Formula(kind, eps, dropout_p=dropout_p, zero_centered_weight=zero_centered_weight)
        inputs = Inputs(x, x1, residual, None, weight, bias, weight1, bias1, rowscale, seed)
        check_inputs(formula, inputs)
        check_out_dtype("out_dtype", out_dtype)

        def result(wanted: bool, dtype: torch.dtype | None) -> Tensor | None:
            return x.new_empty(x.shape, dtype=dtype) if wanted else None

        sum_dtype = (
            torch.float32 if residual_in_fp32 else (x if residual is None else residual).dtype
        )
        masks = return_dropout_mask and seed is not None
        y = x.new_empty(x.shape, dtype=out_dtype)
        y1 = result(weight1 is not None, out_dtype)
        summed = result(prenorm or residual is not None, sum_dtype)
        kept, kept1 = result(masks, torch.bool), result(masks and x1 is not None, torch.bool)
        run_forward(formula, inputs, Outputs(y, y1, summed, kept, kept1), backend)
        return y, or_empty(y1, x), or_empty(summed, x), or_empty(kept, x), or_empty(kept1, x)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        x, weight, bias, residual, x1, weight1, bias1, rowscale, seed, *options = inputs
        eps, dropout_p, zero_centered_weight, prenorm, *_, ctx.backend = options
        _, y1, summed, kept, kept1 = output
        ctx.arguments = len(inputs)
        ctx.options = (kind == "layer", eps, dropout_p, zero_centered_weight)
        ctx.gradient_dtypes, ctx.sources = _plan_gradients(
            Inputs(x, x1, residual, None, weight, bias, weight1, bias1, rowscale, seed)
        )
        ctx.has_y1, ctx.has_sum = weight1 is not None, prenorm or residual is not None
        absent = [tensor for tensor, has in ((y1, ctx.has_y1), (summed, ctx.has_sum)) if not has]
        ctx.mark_non_differentiable(kept, kept1, *absent)
        ctx.set_materialize_grads(False)
        terms: tuple[Tensor | None, ...]
        if residual is None:
            terms = (x, x1, None)
        else:  # one tensor to keep and to read, in place of two or three
            terms = (x if "rowscale" in ctx.sources else None, None, summed)
        ctx.save_for_backward(*terms, weight, weight1, rowscale, seed)

    norm.register_autograd(_differentiate, setup_context=save)


_define("layer_norm", "layer")
_define("rms_norm", "rms")
