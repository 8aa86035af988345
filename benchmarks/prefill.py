"""The chunked delta rule's forward: bf16, heads of 128 or OLMo's, packed, with fp32 states."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gdn_ops
from benchmarks.inputs import D, Inputs, Shape, draw_inputs, other_kinds
from benchmarks.row import OURS, Row
from benchmarks.timer import Call, peak_mib

RAGGED = tuple((37 * i * i + 101 * i) % 1900 + 17 for i in range(32))
CHECKED_TOKENS = 2048  # of a row of that length, against fp64

Forward = Callable[[Inputs], Callable[[], tuple[Tensor, Any]]]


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


def flashinfer(x: Inputs, **options: Any) -> Callable[[], Any]:
    """It takes plain decays, transposed states and outputs that the caller made."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    q, k, v, g, beta = (tensor[0] for tensor in x[:5])
    x = Inputs(q, k, v, g.exp(), beta, x.state.mT.contiguous(), x.cu_seqlens)
    buffers = {"output": torch.empty_like(v), "output_state": torch.empty_like(x.state)}
    longest = int(x.cu_seqlens.diff().max())
    return _bind(chunk_gated_delta_rule, x, **buffers, max_seqlen=longest, **options)


def cudnn(x: Inputs) -> Callable[[], Any]:
    """It takes equal head counts, and is not charged for repeating q and k."""
    from cudnn.linear_attention.ops import gated_delta_net

    group, state = x.v.shape[2] // x.k.shape[2], x.state.mT.contiguous()
    tokens = [*(tensor[0].repeat_interleave(group, 1) for tensor in x[:2]), *(y[0] for y in x[2:5])]
    options = {"initial_state": state, "output_final_state": True}
    return lambda: gated_delta_net(*tokens, x.cu_seqlens, **options)


def attention_gym(x: Inputs) -> Callable[[], Any]:
    from attn_gym.linear import chunk_gdn

    state = x.state.mT.contiguous()
    return lambda: chunk_gdn(*x[:5], state, cu_seqlens=x.cu_seqlens, output_final_state=True)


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
    torch.manual_seed(0)  # the same input for every contender
    x = draw_inputs(shape)
    extras: dict[str, float] = {}
    if name.startswith(OURS):
        output_mib = x.v.nbytes / 2**20
        call = forward(x)
        call()  # so that no compiler's memory is counted
        scratch_mib = peak_mib(call) - output_mib - x.state.nbytes / 2**20
        extras |= {"scratch MiB": scratch_mib, "scratch / output": scratch_mib / output_mib}
    if shape.lengths == (CHECKED_TOKENS,):
        want = _recurrence_in_fp64(x)
        errors, sizes = (y.norm(dim=(0, 2)) for y in (forward(x)()[0].view_as(want) - want, want))
        extras["error"] = (errors.norm() / sizes.norm()).item()
        extras["worst head's"] = (errors / sizes).max().item()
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
    "cuDNN": cudnn,
    "attention-gym": attention_gym,
}
SHAPES = [
    *(Shape(16, 32, lengths) for lengths in [(2048,), (8192,), (32768,), (4096,) * 8, RAGGED]),
    Shape(16, 64, (8192,)),
    Shape(2, 8, (32768,)),
    Shape(16, 32, (327680,)),
    *other_kinds(Shape(16, 32, (8192,))),
    *other_kinds(Shape(16, 32, (CHECKED_TOKENS,))),
]


def traffic_of(shape: Shape) -> int:
    H, HV, lengths, _ = shape
    return sum(lengths) * (H + HV) * D * 4 + 2 * len(lengths) * HV * D * D * 4


def _row(shape: Shape) -> Row:
    return Row(
        "prefill",
        shape.name,
        traffic_of(shape),
        {name: functools.partial(_call, f, shape) for name, f in CONTENDERS.items()},
        {name: functools.partial(_extras, name, f, shape) for name, f in CONTENDERS.items()},
        large=sum(shape.lengths) > 2**16,
    )


OLMO, OLMO_K, OLMO_V = Shape(30, 30, (8192,), "beta to 2"), 96, 192


def draw_olmo() -> Inputs:
    q, k, v, g, beta, _, edges = draw_inputs(OLMO)
    q, k = (F.normalize(x[..., :OLMO_K].float(), dim=-1).bfloat16() for x in (q, k))
    v = torch.cat([v, v.roll(1, 2)[..., : OLMO_V - D]], -1)
    state = torch.randn(1, OLMO.value_heads, OLMO_K, OLMO_V, device=v.device)
    return Inputs(q, k, v, g, beta, state, edges)


def _olmo_call(contender: str) -> Call:
    return CONTENDERS[contender](draw_olmo())


def _olmo_row() -> Row:
    """Of the peers, only fla is measured on these heads."""
    (tokens,), heads = OLMO.lengths, OLMO.value_heads
    traffic = tokens * heads * (OLMO_K + OLMO_V) * 4 + 2 * heads * OLMO_K * OLMO_V * 4
    calls = {x: functools.partial(_olmo_call, x) for x in (OURS, f"{OURS} Triton", "fla")}
    return Row("prefill", f"{heads} of {OLMO_K}x{OLMO_V} 1x{tokens}", traffic, {**calls})


ROWS = [*map(_row, SHAPES), _olmo_row()]
