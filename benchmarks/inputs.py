"""The delta rule's inputs: bf16, heads of 128, packed, with q and k normalised.

By default they are like a trained model's. Keys share a direction, tokens come in runs, and some
heads have a long memory. Independent random keys hide what a kernel does among similar ones.
"""

import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

D = 128
COSINES = (0.3, 0.8)  # between two keys of the first head, and of the last
RUN_EVERY, LONGEST_RUN = 512, 96  # tokens
# Kinds of input beside the default, with the cosine of all their heads' keys if they have one.
KINDS = {"random": 0.0, "cosine 0.6": 0.6, "cosine 0.9": 0.9, "padded": 0.0, "beta to 2": None}


class Shape(NamedTuple):
    key_heads: int
    value_heads: int
    lengths: tuple[int, ...]
    kind: str = ""  # one of KINDS or of `recordings()`

    @property
    def name(self) -> str:
        count, equal = len(self.lengths), len(set(self.lengths)) == 1
        tokens = f"{count}x{self.lengths[0]}" if equal else f"{count} ragged"
        return f"{self.key_heads}/{self.value_heads} {tokens} {self.kind}".strip()


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor
    cu_seqlens: Tensor


def recordings() -> dict[str, Path]:
    """Files of a model's own (q, k, v, g, beta) at 16/32 heads, by the kind that each becomes."""
    folder = os.environ.get("GDN_OPS_RECORDINGS")
    return {path.stem: path for path in sorted(Path(folder).glob("*.pt"))} if folder else {}


def other_kinds(shape: Shape) -> list[Shape]:
    return [shape._replace(kind=kind) for kind in (*KINDS, *recordings())]


def similar_rows(tokens: int, heads: int, cosines: tuple[float, float], device: str) -> Tensor:
    """Unit rows `[1, tokens, heads, D]`, whose mean cosine rises from head to head."""
    shared, own = (
        F.normalize(torch.randn(1, n, heads, D, device=device), dim=-1) for n in (1, tokens)
    )
    cosine = torch.linspace(*cosines, heads, device=device)[:, None]
    return F.normalize(cosine.sqrt() * shared + (1 - cosine).sqrt() * own, dim=-1)


def with_runs(tokens: int, device: str) -> Tensor:
    """For each position the token that stands there: its own, or the first of its run."""
    position = torch.arange(tokens, device=device)
    block, count = position // RUN_EVERY, tokens // RUN_EVERY + 1
    start = (
        torch.randint(RUN_EVERY - LONGEST_RUN, (count,), device=device)[block] + block * RUN_EVERY
    )
    length = torch.randint(2, LONGEST_RUN + 1, (count,), device=device)[block]
    return torch.where((position > start) & (position < start + length), start, position)


def draw_tokens(shape: Shape, device: str = "cuda") -> list[Tensor]:
    """q, k, v, g and beta."""
    H, HV, lengths, kind = shape
    T, draw = sum(lengths), functools.partial(torch.randn, device=device)
    position = torch.arange(T, device=device)
    if kind and kind not in KINDS:
        return [x[:, position % x.shape[1]] for x in torch.load(recordings()[kind], device)]
    cosine = KINDS.get(kind)
    q = similar_rows(T, H, COSINES if cosine is None else (0.0, 0.0), device).bfloat16()
    k = similar_rows(T, H, COSINES if cosine is None else (cosine, cosine), device).bfloat16()
    g = F.logsigmoid(draw(1, T, HV)) / 16
    g[..., ::4] *= 1e-3  # every fourth head remembers for some 20,000 tokens
    beta = draw(1, T, HV).sigmoid() * (2 if kind == "beta to 2" else 1)
    if cosine is None:
        position = with_runs(T, device)
    elif kind == "padded":
        position = position.clamp(max=T - T // 4)
    return [x[:, position] for x in (q, k, draw(1, T, HV, D).bfloat16(), g, beta)]


@functools.cache  # peers cache their chunk tables by this tensor's identity
def _edges(lengths: tuple[int, ...]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


def draw_inputs(shape: Shape) -> Inputs:
    state = torch.randn(len(shape.lengths), shape.value_heads, D, D, device="cuda")
    return Inputs._make([*draw_tokens(shape), state, _edges(shape.lengths)])


def raw_gates(g: Tensor, beta: Tensor) -> tuple[tuple[Tensor, ...], float]:
    """The a, b, A_log and dt_bias that a layer would make these of, and its beta_scale."""
    beta_scale = 2.0 if beta.max() > 1 else 1.0
    a, b = (-g).expm1().log(), (beta / beta_scale).logit(1e-6)
    return (a.bfloat16(), b.bfloat16(), *g.new_zeros(2, g.shape[-1])), beta_scale
