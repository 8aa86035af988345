"""The norms in plain PyTorch: the definition of correct, and the CPU path. All in fp32."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops.norm.formula import Formula, InputGradients, Inputs, OutputGradients, Outputs, Saved

WORD = 0xFFFFFFFF
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(seed: Tensor, counter: Sequence[Tensor]) -> Tensor:
    """Philox 4x32-10 on 32-bit words held in int64. The four results form a new last dimension."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed & WORD, (seed >> 32) & WORD
    for _ in range(10):
        even, odd = c0 * PHILOX_MULTIPLIERS[0], c2 * PHILOX_MULTIPLIERS[1]
        c0, c2 = ((odd >> 32) ^ c1 ^ key0) & WORD, ((even >> 32) ^ c3 ^ key1) & WORD
        c1, c3 = odd & WORD, even & WORD
        key0, key1 = key0 + PHILOX_KEY_STEPS[0], key1 + PHILOX_KEY_STEPS[1]
    return torch.stack((c0, c1, c2, c3), dim=-1)


def dropout_mask(seed: Tensor, rows: int, width: int, dropout_p: float, stream: int) -> Tensor:
    """The kernels' mask, bit for bit. Stream 0 is that of x, and stream 1 that of x1."""
    row = torch.arange(rows, device=seed.device)[:, None]
    group = torch.arange((width + 3) // 4, device=seed.device)
    counter = torch.broadcast_tensors(group, row & WORD, row >> 32, torch.full_like(row, stream))
    bits = philox(seed.reshape(()), counter).flatten(1)[:, :width]
    return (((bits >> 8) + 1).float() * 2.0**-24 > dropout_p).contiguous()


def _mask(like: Tensor, seed: Tensor | None, formula: Formula, stream: int) -> Tensor | None:
    if seed is None:
        return None
    width = like.shape[-1]
    mask = dropout_mask(seed, like.numel() // width, width, formula.dropout_p, stream)
    return mask.view(like.shape)


def _drop(values: Tensor, kept: Tensor | None, formula: Formula) -> Tensor:
    return values if kept is None else torch.where(kept, values / (1 - formula.dropout_p), 0.0)


def _scale_rows(values: Tensor, rowscale: Tensor | None) -> Tensor:
    if rowscale is None:
        return values
    return values * rowscale.float().reshape(*values.shape[:-1], 1)


def _apply_weight(values: Tensor, weight: Tensor | None, formula: Formula) -> Tensor:
    if weight is None:
        return values
    return values * (weight.float() + 1 if formula.zero_centered_weight else weight.float())


def _shift(values: Tensor, addend: Tensor | None) -> Tensor:
    return values if addend is None else values + addend.float()


def _activate(gate: Tensor, formula: Formula) -> Tensor:
    return F.silu(gate.float()) if formula.activation == "silu" else gate.float().sigmoid()


def _reduce_row(values: Tensor, formula: Formula) -> Tensor:
    return values.sum(-1, keepdim=True) if formula.kind == "l2" else values.mean(-1, keepdim=True)


def _center(values: Tensor, formula: Formula) -> Tensor:
    return values - values.mean(-1, keepdim=True) if formula.kind == "layer" else values


def _normalize(summed: Tensor, formula: Formula) -> tuple[Tensor, Tensor]:
    # The second centring removes the rounding error of the first mean.
    centered = _center(_center(summed, formula), formula)
    rstd = torch.rsqrt(_reduce_row(centered.square(), formula) + formula.eps)
    return centered * rstd, rstd


def _sum_rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).sum(0)


def _fill(results: Iterable[Tensor | None], values: Iterable[Tensor | None]) -> None:
    for result, value in zip(results, values, strict=True):
        if result is not None and value is not None:
            result.copy_(value)


def forward_reference(formula: Formula, inputs: Inputs, outputs: Outputs) -> None:
    kept, kept1 = _mask(inputs.x, inputs.seed, formula, 0), None
    summed = _drop(_scale_rows(inputs.x.float(), inputs.rowscale), kept, formula)
    if inputs.x1 is not None:
        kept1 = _mask(inputs.x, inputs.seed, formula, 1)
        summed = summed + _drop(inputs.x1.float(), kept1, formula)
    summed = _shift(summed, inputs.residual)
    normalized, _ = _normalize(summed, formula)
    y, y1 = _shift(_apply_weight(normalized, inputs.weight, formula), inputs.bias), None
    if inputs.gate is not None:
        y = y * _activate(inputs.gate, formula)
    if inputs.weight1 is not None:
        y1 = _shift(_apply_weight(normalized, inputs.weight1, formula), inputs.bias1)
    _fill(outputs, (y, y1, summed, kept, kept1))


def backward_reference(
    formula: Formula, saved: Saved, incoming: OutputGradients, gradients: InputGradients
) -> None:
    dy = incoming.y.float()
    kept, kept1 = _mask(dy, saved.seed, formula, 0), None
    if saved.x1 is not None or gradients.x1 is not None:
        kept1 = _mask(dy, saved.seed, formula, 1)
    if saved.summed is not None:
        summed = saved.summed.float()
    else:
        assert saved.x is not None
        summed = _drop(_scale_rows(saved.x.float(), saved.rowscale), kept, formula)
        if saved.x1 is not None:
            summed = summed + _drop(saved.x1.float(), kept1, formula)
    normalized, rstd = _normalize(summed, formula)

    dgate = dweight1 = dbias1 = drowscale = None
    if saved.gate is not None:
        gate = saved.gate.float()
        sigmoid = gate.sigmoid()
        derivative = sigmoid * (-gate).sigmoid()
        if formula.activation == "silu":
            derivative = sigmoid + gate * derivative
        dgate = dy * _apply_weight(normalized, saved.weight, formula) * derivative
        dy = dy * _activate(gate, formula)
    dnormalized = _apply_weight(dy, saved.weight, formula)
    if incoming.y1 is not None:
        dy1 = incoming.y1.float()
        dnormalized = dnormalized + _apply_weight(dy1, saved.weight1, formula)
        dweight1, dbias1 = _sum_rows(dy1 * normalized), _sum_rows(dy1)

    along_row = normalized * _reduce_row(dnormalized * normalized, formula)
    dsummed = _shift((_center(dnormalized, formula) - along_row) * rstd, incoming.summed)
    dscaled = _drop(dsummed, kept, formula)
    if gradients.rowscale is not None:
        assert saved.x is not None
        drowscale = (dscaled * saved.x.float()).sum(-1).reshape(gradients.rowscale.shape)
    values = InputGradients(
        x=_scale_rows(dscaled, saved.rowscale),
        x1=_drop(dsummed, kept1, formula),
        residual=dsummed,
        gate=dgate,
        weight=_sum_rows(dy * normalized),
        bias=_sum_rows(dy),
        weight1=dweight1,
        bias1=dbias1,
        rowscale=drowscale,
    )
    _fill(gradients, values)
