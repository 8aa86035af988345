"""Everything between a layer's projections, with and without its backward: bf16, one sequence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gdn_ops
from benchmarks.inputs import COSINES, D, similar_rows, with_runs
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

H, HV, TOKENS, WIDTH = 16, 32, 8192, 4
QKV_WIDTHS = (H * D, H * D, HV * D)


class Inputs(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor


def draw_inputs() -> Inputs:
    """Model-like, as in `benchmarks.inputs`. The conv keeps the keys about as similar."""
    draw = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    channels, position = sum(QKV_WIDTHS), with_runs(TOKENS, "cuda")
    qkv, z, a, b = (draw(1, TOKENS, width) for width in (channels, HV * D, HV, HV))
    qkv[..., : 2 * H * D] = torch.cat(
        [similar_rows(TOKENS, H, COSINES, "cuda").flatten(2) * D**0.5 for _ in "qk"], -1
    )
    A_log = torch.tensor([6e-5, 0.06, 0.06, 0.06], device="cuda").log().repeat(HV // 4)
    parameters = (draw(channels, WIDTH), A_log, draw(HV).float(), draw(D))
    return Inputs._make([*(x[:, position] for x in (qkv, z, a, b)), *parameters])


class Forward(NamedTuple):
    call: Callable[[], tuple[Any, ...]]  # y comes first, in the shape of z
    inputs: Sequence[Tensor]


def ours(
    final_state: bool, function: Callable[..., Any] = gdn_ops.gated_delta_core, **options: Any
) -> Forward:
    x = draw_inputs()
    return Forward(functools.partial(function, *x, H, output_final_state=final_state, **options), x)


def ours_compiled(final_state: bool) -> Forward:
    return ours(final_state, torch.compile(gdn_ops.gated_delta_core, fullgraph=True, dynamic=True))


def fla(final_state: bool) -> Forward:
    """As fla's own layer: q, k and v lie apart, since its delta rule would copy slices."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    x = draw_inputs()
    parts = [part.contiguous() for part in x.qkv.split(QKV_WIDTHS, -1)]
    weights = [weight.clone() for weight in x.conv_weight.split(QKV_WIDTHS)]

    def call() -> tuple[Tensor, Tensor]:
        q, k, v = (
            causal_conv1d(part, weight, activation="silu")[0].unflatten(-1, (-1, D))
            for part, weight in zip(parts, weights, strict=True)
        )
        o, state = chunk_gated_delta_rule(
            q,
            k,
            v,
            x.a,
            x.b,
            A_log=x.A_log,
            dt_bias=x.dt_bias,
            output_final_state=final_state,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        y = rms_norm_gated(o, x.z.unflatten(-1, (HV, D)), x.norm_weight, None)
        return y.flatten(-2), state

    return Forward(call, [*parts, *weights, x.z, x.a, x.b, x.A_log, x.dt_bias, x.norm_weight])


CONTENDERS: dict[str, Callable[[bool], Forward]] = {
    OURS: ours,
    f"{OURS} compiled": ours_compiled,
    f"{OURS} Triton": functools.partial(ours, backend="triton"),
    "fla": fla,
}


def _prefill(contender: str) -> Call:
    return CONTENDERS[contender](True).call


def _training_step(contender: str) -> Call:
    call, inputs = CONTENDERS[contender](False)
    leaves = [x.requires_grad_() for x in inputs]
    dy = torch.randn(1, TOKENS, HV * D, device=leaves[0].device, dtype=torch.bfloat16)
    return lambda: torch.autograd.grad(call()[0], leaves, dy)


ROWS = [
    Row(
        suite,
        f"{H}/{HV} 1x{TOKENS}",
        TOKENS * heads * D * 2,
        {name: functools.partial(make_call, name) for name in CONTENDERS},
    )
    # A forward moves qkv, z and y. A backward moves qkv, z and the gradients of all three.
    for suite, make_call, heads in [
        ("core", _prefill, 2 * H + 3 * HV),
        ("core_train", _training_step, 6 * H + 8 * HV),
    ]
]
