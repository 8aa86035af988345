import functools

import torch

from gdn_ops.attention.arguments import DIFFERENTIABLE
from tests.attention.support import make_attention
from tests.every_op.case import Case, on_hopper


def _packed(device):
    """Every query sees a key, because the generic tests cannot compare infinities."""
    arguments = make_attention(device, "packed-paged", (3, 7), (600, 19), gated=True, spare=0.0)
    return arguments | {"cu_seqlens": torch.tensor([0, 5, 15], device=device)}


def _backward(device, dim=64):
    """Packed self-attention. Its log-sums are made up, and high enough for any score."""
    arguments = make_attention(device, "packed", (3, 70), (3, 70), dim=dim, gated=True, spare=0.0)
    arguments["cu_seqlens"] = torch.tensor([0, 5, 78], device=device)
    d_output, output = (torch.randn_like(arguments["q"]) for _ in range(2))
    lse = torch.full((1, output.shape[2], output.shape[1]), 6.0, device=device)
    return {"d_output": d_output, "output": output, "lse": lse, "deterministic": True} | arguments


CASES = [
    Case("gqa_attention", "packed-paged", _packed, differentiable=DIFFERENTIABLE, launches=0),
    Case(
        "gqa_attention",
        "portable",
        lambda device: _packed(device) | {"backend": "triton"},
        ("cuda",),
        launches=2,
    ),
    Case("_attention_backward", "packed", _backward, launches=4),
    on_hopper("_attention_backward", functools.partial(_backward, dim=128)),
]
