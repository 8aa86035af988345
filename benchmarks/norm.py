"""The norms, forward and backward, in bf16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

import gdn_ops
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

EPS = 1e-6
Norm = Callable[[Tensor, Tensor, Tensor], Any]  # of x, the residual or gate, and the weight


def ours() -> dict[str, Norm]:
    return {
        "RMS": lambda x, _, w: gdn_ops.rms_norm(x, w),
        "add + RMS": lambda x, r, w: gdn_ops.rms_norm(x, w, residual=r),
        "l2norm": lambda x, *_: gdn_ops.l2norm(x),
        "gated RMS": gdn_ops.gated_rms_norm,
    }


def fla() -> dict[str, Norm]:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.modules.norm.l2norm import l2norm
    from fla.modules.norm.layernorm import rms_norm

    return {
        "RMS": lambda x, _, w: rms_norm(x, w, None, eps=EPS),
        "add + RMS": lambda x, r, w: rms_norm(x, w, None, residual=r, eps=EPS, prenorm=True),
        "l2norm": lambda x, *_: l2norm(x),
        "gated RMS": lambda x, gate, w: rms_norm_gated(x, gate, w, None),
    }


def quack() -> dict[str, Norm]:
    from quack.rmsnorm import rmsnorm

    return {
        "RMS": lambda x, _, w: rmsnorm(x, w),
        "add + RMS": lambda x, r, w: rmsnorm(x, w, residual=r, prenorm=True),
    }


def liger() -> dict[str, Norm]:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return {
        "RMS": lambda x, _, w: LigerRMSNormFunction.apply(x, w, EPS),
        "add + RMS": lambda x, r, w: LigerFusedAddRMSNormFunction.apply(x, r, w, EPS),
    }


def _unit_rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS)


@functools.cache
def inductor() -> dict[str, Norm]:
    # A backward that is run again and again must not reuse its saved tensors' memory.
    torch._functorch.config.donated_buffer = False
    plain: dict[str, Norm] = {
        "RMS": lambda x, _, w: (_unit_rms(x.float()) * w).bfloat16(),
        "add + RMS": lambda x, r, w: ((_unit_rms(x.float() + r) * w).bfloat16(), x + r),
        "l2norm": lambda x, _, w: _unit_length(x.float()).bfloat16(),
        "gated RMS": lambda x, g, w: (_unit_rms(x.float()) * w * F.silu(g.float())).bfloat16(),
    }
    return {kind: torch.compile(function, dynamic=False) for kind, function in plain.items()}


CONTENDERS: dict[str, Callable[[], dict[str, Norm]]] = {
    OURS: ours,
    "fla": fla,
    "quack": quack,
    "Liger": liger,
    "Inductor": inductor,
}


def draw_inputs(rows: int, width: int) -> list[Tensor]:
    shapes = ((rows, width), (rows, width), (width,))
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def forward_call(contender: str, kind: str, rows: int, width: int) -> Call:
    return functools.partial(CONTENDERS[contender]()[kind], *draw_inputs(rows, width))


def backward_call(contender: str, kind: str, rows: int, width: int) -> Call:
    norm, inputs = CONTENDERS[contender]()[kind], draw_inputs(rows, width)

    # Backward runs on the stream of its forward, which must be the one that the timer captures.
    @functools.cache
    def prepare(stream: torch.cuda.Stream) -> Call:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        results = norm(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        incoming = [torch.randn_like(result) for result in results]
        return lambda: torch.autograd.grad(
            results, leaves, incoming, retain_graph=True, allow_unused=True
        )

    return lambda: prepare(torch.cuda.current_stream())()


def row(backward: bool, kind: str, rows: int, width: int, passes: int, peers: str) -> Row:
    suite, make = ("norm-backward", backward_call) if backward else ("norm", forward_call)
    contenders: dict[str, Callable[[], Call]] = {
        name: functools.partial(make, name, kind, rows, width) for name in (OURS, *peers.split())
    }
    return Row(suite, f"{kind} {rows}x{width}", passes * rows * width * 2, contenders)


forward_row, backward_row = functools.partial(row, False), functools.partial(row, True)
ROWS = [
    forward_row("RMS", 16384, 4096, passes=2, peers="fla quack Inductor"),
    forward_row("add + RMS", 16384, 2048, passes=4, peers="fla quack Inductor"),
    forward_row("RMS", 32, 2048, passes=2, peers="fla quack Inductor"),
    forward_row("l2norm", 262144, 128, passes=2, peers="fla Inductor"),
    forward_row("gated RMS", 262144, 128, passes=3, peers="fla Inductor"),
    backward_row("RMS", 16384, 4096, passes=3, peers="fla quack Liger Inductor"),
    backward_row("add + RMS", 16384, 2048, passes=4, peers="fla quack Liger Inductor"),
    backward_row("l2norm", 262144, 128, passes=3, peers="fla"),
    backward_row("gated RMS", 262144, 128, passes=5, peers="fla"),
]
