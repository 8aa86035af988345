import torch

from gdn_ops.attention.arguments import DIFFERENTIABLE
from tests.attention.support import make_attention
from tests.every_op.case import Case


def _packed(device):
    """Every query sees a key, because the generic tests cannot compare infinities."""
    arguments = make_attention(device, "packed-paged", (3, 7), (600, 19), gated=True, spare=0.0)
    return arguments | {"cu_seqlens": torch.tensor([0, 5, 15], device=device)}


def _backward(device):
    arguments = _packed(device) | {"gate": None}
    q = arguments["q"]
    lse = torch.full((1, q.shape[2], q.shape[1]), 6.0, device=device)
    return {"d_output": torch.randn_like(q), "output": torch.randn_like(q), "lse": lse} | arguments


CASES = [
    Case("gqa_attention", "packed-paged", _packed, differentiable=DIFFERENTIABLE, launches=0),
    Case(
        "gqa_attention",
        "portable",
        lambda device: _packed(device) | {"backend": "triton"},
        ("cuda",),
        launches=2,
    ),
    # On a GPU it adds with atomics, so the generic tests would not get the same bits twice.
    Case("_gqa_attention_backward", "packed-paged", _backward, ("cpu",), launches=0),
]
