"""Everything between a layer's projections, forward only: bf16, heads of 128, one sequence."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gdn_ops
from benchmarks.prefill import D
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
    draw = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    channels = sum(QKV_WIDTHS)
    tokens = [draw(1, TOKENS, width) for width in (channels, HV * D, HV, HV)]
    return Inputs._make(
        [*tokens, draw(channels, WIDTH), draw(HV).float(), draw(HV).float(), draw(D)]
    )


def ours(function: Callable[..., Any] = gdn_ops.gated_delta_core, **options: Any) -> Call:
    return functools.partial(function, *draw_inputs(), H, output_final_state=True, **options)


def ours_compiled() -> Call:
    return ours(torch.compile(gdn_ops.gated_delta_core, fullgraph=True, dynamic=True))


def fla() -> Call:
    """As fla's own layer: q, k and v lie apart, since its delta rule would copy slices."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    x = draw_inputs()
    parts = [part.contiguous() for part in x.qkv.split(QKV_WIDTHS, -1)]
    weights, gate = x.conv_weight.split(QKV_WIDTHS), x.z.unflatten(-1, (HV, D))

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
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        return rms_norm_gated(o, gate, x.norm_weight, None), state

    return call


CONTENDERS: dict[str, Callable[[], Call]] = {
    OURS: ours,
    f"{OURS} compiled": ours_compiled,
    f"{OURS} Triton": functools.partial(ours, backend="triton"),
    "fla": fla,
}
ROWS = [Row("core", f"{H}/{HV} 1x{TOKENS}", TOKENS * (2 * H + 3 * HV) * D * 2, CONTENDERS)]
