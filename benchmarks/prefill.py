"""The chunked delta rule's forward: bf16, heads of 128, packed, fp32 initial and final state."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gdn_ops
from benchmarks.row import OURS, Row
from benchmarks.timer import Call, peak_mib

D = 128
RAGGED = tuple((37 * i * i + 101 * i) % 1900 + 17 for i in range(32))


class Shape(NamedTuple):
    key_heads: int
    value_heads: int
    lengths: tuple[int, ...]

    @property
    def name(self) -> str:
        count, equal = len(self.lengths), len(set(self.lengths)) == 1
        tokens = f"{count}x{self.lengths[0]}" if equal else f"{count} ragged"
        return f"{self.key_heads}/{self.value_heads} {tokens}"


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor
    cu_seqlens: Tensor


Forward = Callable[[Inputs], Callable[[], tuple[Tensor, Any]]]


@functools.cache  # peers cache their chunk tables by this tensor's identity
def _edges(lengths: tuple[int, ...]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


def draw_inputs(shape: Shape) -> Inputs:
    H, HV, lengths = shape
    T, draw = sum(lengths), functools.partial(torch.randn, device="cuda")
    q, k = (F.normalize(draw(1, T, H, D), dim=-1).bfloat16() for _ in range(2))
    g = F.logsigmoid(draw(1, T, HV)) / 16
    g[..., ::4] *= 1e-3  # every fourth head remembers for some 20,000 tokens
    v, beta, state = draw(1, T, HV, D), draw(1, T, HV), draw(len(lengths), HV, D, D)
    return Inputs(q, k, v.bfloat16(), g, beta.sigmoid(), state, _edges(lengths))


def _bind(function: Callable[..., Any], x: Inputs, **more: Any) -> Callable[[], Any]:
    options = {"initial_state": x.state, "output_final_state": True, "cu_seqlens": x.cu_seqlens}
    return lambda: function(*x[:5], **options, **more)


def ours(x: Inputs) -> Callable[[], Any]:
    return _bind(gdn_ops.chunk_gated_delta_rule, x)


def ours_compiled(x: Inputs) -> Callable[[], Any]:
    return _bind(torch.compile(gdn_ops.chunk_gated_delta_rule, fullgraph=True, dynamic=True), x)


def portable(x: Inputs) -> Callable[[], Any]:
    return _bind(gdn_ops.chunk_gated_delta_rule, x, backend="triton")


def invariant(x: Inputs) -> Callable[[], Any]:
    return _bind(gdn_ops.chunk_gated_delta_rule, x, batch_invariant=True)


def fla(x: Inputs) -> Callable[[], Any]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return _bind(chunk_gated_delta_rule, x)


def flashqla(x: Inputs) -> Callable[[], Any]:
    from flash_qla import chunk_gated_delta_rule

    return _bind(chunk_gated_delta_rule, x, scale=D**-0.5)


def flashinfer(x: Inputs) -> Callable[[], Any]:
    """It takes plain decays, transposed states and outputs that the caller made."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    q, k, v, g, beta = (tensor[0] for tensor in x[:5])
    x = Inputs(q, k, v, g.exp(), beta, x.state.mT.contiguous(), x.cu_seqlens)
    buffers = {"output": torch.empty_like(v), "output_state": torch.empty_like(x.state)}
    return _bind(chunk_gated_delta_rule, x, **buffers, max_seqlen=int(x.cu_seqlens.diff().max()))


def _recurrence_in_fp64(x: Inputs) -> Tensor:
    group = x.v.shape[2] // x.k.shape[2]
    queries, keys = (tensor[0].double().repeat_interleave(group, 1) for tensor in x[:2])
    state, outputs = x.state[0].double(), []
    for q, k, v, g, beta in zip(queries, keys, x.v[0], x.g[0].double(), x.beta[0], strict=True):
        state = state * g.exp()[:, None, None]
        correction = beta[:, None] * (v - (k[:, None] @ state)[:, 0])
        state = state + k[:, :, None] * correction[:, None]
        outputs.append((q[:, None] @ state)[:, 0])
    return torch.stack(outputs) * D**-0.5


def _extras(name: str, forward: Forward, shape: Shape) -> dict[str, float]:
    x = draw_inputs(shape)
    extras: dict[str, float] = {}
    if name.startswith(OURS):
        output_mib = x.v.nbytes / 2**20
        call = forward(x)
        call()  # so that no compiler's memory is counted
        scratch_mib = peak_mib(call) - output_mib - x.state.nbytes / 2**20
        extras |= {"scratch MiB": scratch_mib, "scratch / output": scratch_mib / output_mib}
    if shape.lengths == (2048,):
        want = _recurrence_in_fp64(x)
        extras["error"] = ((forward(x)()[0].view_as(want) - want).norm() / want.norm()).item()
    return extras


def _call(forward: Forward, shape: Shape) -> Call:
    return forward(draw_inputs(shape))


CONTENDERS: dict[str, Forward] = {
    OURS: ours,
    f"{OURS} compiled": ours_compiled,
    f"{OURS} Triton": portable,
    f"{OURS} invariant": invariant,
    "fla": fla,
    "FlashQLA": flashqla,
    "FlashInfer": flashinfer,
}
SHAPES = [
    *(Shape(16, 32, lengths) for lengths in [(2048,), (8192,), (32768,), (4096,) * 8, RAGGED]),
    Shape(16, 64, (8192,)),
    Shape(2, 8, (32768,)),
    Shape(16, 32, (327680,)),
]


def _row(shape: Shape) -> Row:
    H, HV, lengths = shape
    return Row(
        "prefill",
        shape.name,
        sum(lengths) * (H + HV) * D * 4 + 2 * len(lengths) * HV * D * D * 4,
        {name: functools.partial(_call, f, shape) for name, f in CONTENDERS.items()},
        {name: functools.partial(_extras, name, f, shape) for name, f in CONTENDERS.items()},
        large=sum(lengths) > 2**16,
    )


ROWS = [_row(shape) for shape in SHAPES]
