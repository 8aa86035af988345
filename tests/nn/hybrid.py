"""The attention layer in fp64, and a block of three GDN layers and one attention layer."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from gdn_ops.nn import GatedAttention
from tests.attention.support import in_fp64
from tests.nn.support import TINY, integers, make_layer

ROTARY = 8


def make_attention_layer(device="cpu", dtype=torch.float32, sizes=(24, 6, 1, 32), **options):
    layer = GatedAttention(*sizes, device=device, dtype=dtype, **options)
    with torch.no_grad():
        layer.q_norm.weight.uniform_(-0.5, 0.5)
        layer.k_norm.weight.uniform_(-0.5, 0.5)
    return layer


def rotary(positions):
    """cos and sin, with each frequency twice."""
    angles = positions[..., None] * torch.logspace(0, -2, ROTARY // 2, device=positions.device)
    angles = torch.cat([angles, angles], -1)
    return angles.cos(), angles.sin()


def expected_attention_layer(layer, x, cos, sin, weights=None, **indices):
    w = weights or {name: p.detach().double() for name, p in layer.named_parameters()}
    dim, half = layer.head_dim, cos.shape[-1] // 2

    def heads(name, width):
        return (x.double() @ w[f"{name}_proj.weight"].T).unflatten(-1, (-1, width))

    def placed(name, rows):
        rows = rows / (rows.square().mean(-1, keepdim=True) + layer.q_norm.eps).sqrt()
        real, imaginary, rest = (rows * (1 + w[f"{name}_norm.weight"])).tensor_split(
            [half, 2 * half], -1
        )
        turn = torch.complex(cos.double(), sin.double())[..., None, :half]
        turned = torch.complex(real, imaginary) * turn
        return torch.cat([turned.real, turned.imag, rest], -1)

    q, gate = heads("q", 2 * dim).split(dim, -1)
    inputs = placed("q", q), placed("k", heads("k", dim)), heads("v", dim)
    output, _ = in_fp64(*inputs, causal=True, gate=gate, **indices)
    return output.flatten(-2) @ w["o_proj.weight"].T


class HybridBlock(torch.nn.Module):
    """Prefills with `cu_seqlens`, and decodes without."""

    def __init__(self, device="cpu", dtype=torch.float32, sizes=TINY, heads=(6, 1, 32)):
        super().__init__()
        self.linear = torch.nn.ModuleList(make_layer(device, dtype, sizes) for _ in range(3))
        self.attention = make_attention_layer(device, dtype, (sizes[0], *heads))

    def forward(self, x, cos, sin, pools, cache, slots, starts, cu_seqlens=None):
        for layer, pool in zip(self.linear, pools, strict=True):
            inputs = (F.rms_norm(x, x.shape[-1:]), pool, slots)
            x = x + (
                layer.decode(*inputs) if cu_seqlens is None else layer.prefill(*inputs, cu_seqlens)
            )
        inputs = (F.rms_norm(x, x.shape[-1:]), cos, sin, cache, slots, starts)
        if cu_seqlens is None:
            return x + self.attention.decode(*inputs)
        return x + self.attention.prefill(*inputs, cu_seqlens)

    def requests(self, method, tokens, sequences, pool_size, room):
        like = self.attention.q_norm.weight
        slots = torch.arange(sequences, device=like.device).flip(0)
        shape = (1, tokens) if method == "prefill" else (sequences, 1)
        x = torch.randn(*shape, self.attention.hidden_size, device=like.device, dtype=like.dtype)
        cos, sin = rotary(torch.rand(shape, device=like.device) * 9)
        pools = [layer.new_pool(pool_size) for layer in self.linear]
        cache = self.attention.new_cache(pool_size, room)
        cache.keys.normal_(), cache.values.normal_()
        edges = integers([tokens * n // sequences for n in range(sequences + 1)], like.device)
        inputs = (x, cos, sin, pools, cache, slots, slots % 5)
        return (*inputs, edges) if method == "prefill" else inputs

    def export(self, method, strict=False):
        """With dynamic token, sequence, slot and cache sizes."""
        sequences, size = Dim("sequences"), Dim("pool_size")
        each = {0: sequences}
        x = {1: Dim("tokens")} if method == "prefill" else each
        shapes = [x, x, x, [[{0: size}] * 2] * 3, [{0: size, 1: Dim("room")}] * 2, each, each]
        shapes += [{0: sequences + 1}] * (method == "prefill")
        inputs = self.requests(method, 70, 3, 5, 50)
        return torch.export.export(self, inputs, dynamic_shapes=shapes, strict=strict)
