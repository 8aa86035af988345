"""The convolution in plain PyTorch: the definition of correct, and the CPU path."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._pools.routing import Routing
from gdn_ops._pools.slots import read_slots
from gdn_ops.conv.arguments import Conv, ConvBackward, ConvPrefill, ConvUpdate, ConvVerify


def _with_history(tokens: Tensor, state: Tensor | None, width: int) -> Tensor:
    """`[..., W + T, C]` in fp32: the state's columns, zero-padded to W, and then the tokens."""
    rows = tokens.float() if state is None else torch.cat([state.mT.float(), tokens.float()], -2)
    return F.pad(rows, (0, 0, width + tokens.shape[-2] - rows.shape[-2], 0))


def _inputs_by_tap(rows: Tensor, width: int) -> list[Tensor]:
    """For each tap, the view of `rows` that it multiplies."""
    return [rows.narrow(-2, tap + 1, rows.shape[-2] - width) for tap in range(width)]


def _convolve(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    inputs = _inputs_by_tap(rows, weight.shape[1])
    total = torch.zeros_like(inputs[0])
    if bias is not None:
        total += bias
    for tap, shifted in zip(weight.float().T, inputs, strict=True):
        total.addcmul_(shifted, tap)
    return total


def conv_reference(call: Conv) -> tuple[Tensor, Tensor | None]:
    x, weight, (y, final_state) = call.x, call.weight, call.new_outputs()
    tokens, outputs = x.flatten(0, 1), y.zero_().flatten(0, 1)
    for n, (start, end) in enumerate(Sequences.of(x, call.cu_seqlens).spans()):
        state = None if call.initial_state is None else call.initial_state[n]
        rows = _with_history(tokens[start:end], state, weight.shape[1])
        z = _convolve(rows, weight, call.bias)
        outputs[start:end] = F.silu(z) if call.activation == "silu" else z
        if final_state is not None:
            final_state[n] = rows[-call.final_width :].T
    return y, final_state


def conv_backward_reference(backward: ConvBackward) -> list[Tensor]:
    dy, d_final, call = torch.cat(backward.parts, -1), backward.d_final, backward.forward
    x, weight, bias, initial_state = call.x, call.weight, call.bias, call.initial_state
    channels, width = weight.shape
    dx, d_weight, d_bias, d_initial = gradients = backward.new_gradients()
    d_tokens = dx.zero_().flatten(0, 1)
    tokens, dy = x.flatten(0, 1), dy.flatten(0, 1)
    sums = x.new_zeros(width + 1, channels, dtype=torch.float32)
    for n, (start, end) in enumerate(Sequences.of(x, call.cu_seqlens).spans()):
        state = None if initial_state is None else initial_state[n]
        rows = _with_history(tokens[start:end], state, width)
        dz = dy[start:end].float()
        if call.activation == "silu":
            z = _convolve(rows, weight, bias)
            dz = dz * z.sigmoid() * (1 + z * (-z).sigmoid())
        d_rows = torch.zeros_like(rows)
        if d_final is not None:
            d_rows[-d_final.shape[2] :] = d_final[n].T
        for tap, d_shifted in zip(weight.float().T, _inputs_by_tap(d_rows, width), strict=True):
            d_shifted.addcmul_(dz, tap)
        for tap, shifted in enumerate(_inputs_by_tap(rows, width)):
            sums[tap] += (shifted * dz).sum(0)
        sums[width] += dz.sum(0)
        d_tokens[start:end] = d_rows[width:]
        if state is not None:
            d_initial[n] = d_rows[width - state.shape[1] : width].T
    d_weight.copy_(sums[:width].T)
    if bias is not None:
        d_bias.copy_(sums[width])
    return gradients


def conv_update_reference(call: ConvUpdate) -> Tensor:
    """x and the result are `[N, T, C]`."""
    x, pool, indices, weight = call.x, call.pool, call.indices, call.weight
    live = (indices >= 0) & (indices < pool.shape[0])
    slots = indices[live]
    rows = _with_history(x[live], pool[slots], weight.shape[1])
    z = _convolve(rows, weight, call.bias)
    y = x.new_zeros(x.shape)
    y[live] = (F.silu(z) if call.activation == "silu" else z).to(x.dtype)
    pool[slots] = rows[:, -pool.shape[2] :].mT.to(pool.dtype)
    return y


def conv_prefill_reference(call: ConvPrefill) -> Tensor:
    def advance(state: Tensor, span: slice) -> tuple[Tensor, Any]:
        x = call.x.flatten(0, 1)[None, span]
        return conv_reference(Conv(x, call.weight, call.bias, state, None, call.activation, True))

    return Routing.of(call).follow(advance, call.x, call.pool)


def conv_verify_reference(call: ConvVerify) -> Tensor:
    x, y, width = call.x.flatten(0, 1), call.x.new_zeros(call.x.shape), call.weight.shape[1]
    for n, (start, end) in enumerate(Sequences.of(call.x, call.cu_seqlens).spans()):
        if (slot := int(call.indices[n])) < 0 or start == end:
            continue
        (source,) = read_slots(call.read_pool, call.read_slots[n, None])
        offset = 0 if call.offsets is None else int(call.offsets[n])
        windows, kept = {-1: source[:, offset : offset + width - 1]}, call.pool[slot]
        for t in range(end - start):
            parent = t - 1 if call.parents is None else max(int(call.parents[n, t]), -1)
            rows = _with_history(x[start + t, None], windows[parent], width)
            z = _convolve(rows, call.weight, call.bias)[0]
            y.flatten(0, 1)[start + t] = F.silu(z) if call.activation == "silu" else z
            windows[t] = rows[1 - width :].T
            (kept[t] if kept.dim() == 3 else kept[:, t : t + width - 1]).copy_(windows[t])
    return y
