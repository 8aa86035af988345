"""The chunked delta rule with a gate for each key channel: its forward, and with its backward.

"mixed" gates are finished, in fp32. "unbounded" ones are Kimi Linear's at its initial values. Ours
come raw, in bf16, with the l2norm and beta's sigmoid in the kernel too. The peers are given them
finished, and are not charged for that; those that need a bound have no such row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gdn_ops
from benchmarks.inputs import D, Inputs, Shape, draw_inputs
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

Rule = Callable[..., Any]
SHAPES = (Shape(32, 32, (8192,)), Shape(32, 32, (4096,) * 8), Shape(12, 12, (8192,)))


def mixed_gates(normal: Tensor) -> Tensor:
    """Above -5, with every fourth channel a thousand times weaker."""
    g = -5 * (2 * normal - 5).sigmoid()
    g[..., ::4] *= 1e-3
    return g


def _initial_parameters(heads: int) -> dict[str, Tensor]:
    steps = torch.empty(heads * D, device="cuda").uniform_(math.log(1e-3), math.log(0.1)).exp()
    rates = torch.empty(heads, device="cuda").uniform_(1, 16)
    return {"A_log": rates.log(), "dt_bias": steps.expm1().log()}


def ours(x: Inputs, **options: Any) -> Rule:
    options |= {"initial_state": x.state, "output_final_state": True, "cu_seqlens": x.cu_seqlens}
    return functools.partial(gdn_ops.chunk_gated_delta_rule, **options)


def portable(x: Inputs, **options: Any) -> Rule:
    return ours(x, backend="triton", **options)


def fla(x: Inputs, safe_gate: bool = False) -> Rule:
    from fla.ops.kda import chunk_kda

    options = {"initial_state": x.state, "output_final_state": True, "cu_seqlens": x.cu_seqlens}
    return functools.partial(chunk_kda, **options, safe_gate=safe_gate)


def cudnn(x: Inputs) -> Rule:
    from cudnn.linear_attention.ops import kimi_delta_attention

    options = {"initial_state": x.state.mT.contiguous(), "output_final_state": True}
    return lambda *tokens: kimi_delta_attention(
        *(tensor.squeeze(0) for tensor in tokens), x.cu_seqlens, **options
    )


def attention_gym(x: Inputs) -> Rule:
    from attn_gym.linear import chunk_kda

    state = x.state.mT.contiguous()
    return lambda *tokens: chunk_kda(
        *tokens, state, cu_seqlens=x.cu_seqlens, output_final_state=True
    )


def _call(bind: Callable[..., Rule], shape: Shape, gate: str, backward: bool) -> Call:
    x = draw_inputs(shape)
    normal = torch.randn(x.v.shape, device="cuda")
    parameters, options = _initial_parameters(shape.value_heads), {}
    if gate == "mixed":
        x = x._replace(g=mixed_gates(normal))
    elif bind in (ours, portable):
        x = x._replace(g=normal.bfloat16(), beta=x.beta.logit().bfloat16())
        options = {**parameters, "l2norm_qk": True, "sigmoid_beta": True}
    else:
        steps = F.softplus(normal + parameters["dt_bias"].view(-1, D))
        x = x._replace(g=-parameters["A_log"].exp()[:, None] * steps)
    rule = bind(x, **options)
    if not backward:
        return lambda: rule(*x[:5])
    leaves, d_output = [tensor.requires_grad_() for tensor in x[:5]], torch.randn_like(x.v)
    return lambda: torch.autograd.grad(rule(*leaves)[0].view_as(d_output), leaves, d_output)


def _row(shape: Shape, gate: str, backward: bool) -> Row:
    contenders: dict[str, Callable[..., Rule]] = {OURS: ours, f"{OURS} Triton": portable}
    if not backward:  # fla's backward tunes for more than eight minutes
        contenders["fla"] = fla
    if gate == "mixed":
        contenders |= {"cuDNN": cudnn, "attention-gym": attention_gym}
        contenders |= {} if backward else {"fla bounded": functools.partial(fla, safe_gate=True)}
    tensors = (6 if gate == "mixed" else 5) * (2 if backward else 1)
    return Row(
        "kda_train" if backward else "kda",
        f"{shape.name} {gate}",
        tensors * sum(shape.lengths) * shape.value_heads * D * 2,
        {
            name: functools.partial(_call, f, shape, gate, backward)
            for name, f in contenders.items()
        },
    )


ROWS = [
    _row(shape, gate, backward)
    for backward in (False, True)
    for shape in SHAPES
    for gate in ("mixed", "unbounded")
]
