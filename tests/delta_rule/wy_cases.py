import torch

from tests.every_op.case import Case

T, H, HV, K, V, CHUNK = 70, 1, 2, 32, 48, 32
KEYED = ("k", "beta", "g_cumsum")
RECOMPUTED = ("k", "v", "beta", "g_cumsum", "A")


def maker(*names, packed=True, **constants):
    def make(device):
        def random(*shape):
            return torch.randn(1, T, *shape, device=device, dtype=torch.bfloat16) * K**-0.5

        def uniform():
            return torch.rand(1, T, HV, device=device)

        draw = {
            "k": lambda: random(H, K),
            "v": lambda: random(HV, V),
            "beta": uniform,
            "g": lambda: -uniform(),
            "g_cumsum": lambda: -uniform(),
            "A": lambda: random(HV, CHUNK),
            "d_sums": uniform,
            "dA": lambda: random(HV, CHUNK),
            "dw": lambda: random(HV, K),
            "du": lambda: random(HV, V),
        }
        edges = torch.tensor([0, 2, 2, 67], dtype=torch.int32).to(device) if packed else None
        return {name: draw[name]() for name in names} | {"cu_seqlens": edges} | constants

    return make


CASES = [
    Case("chunk_gate_cumsum", "packed", maker("g"), differentiable=("g",)),
    Case("wy_inverse", "packed", maker(*KEYED, chunk_size=CHUNK), differentiable=KEYED),
    Case("recompute_w_u", "dense", maker(*RECOMPUTED, packed=False)),
    Case("recompute_w_u", "packed", maker(*RECOMPUTED), differentiable=RECOMPUTED),
    Case(
        "_chunk_gate_cumsum_backward",
        "packed",
        maker("d_sums", "g", chunk_size=64),
    ),
    Case("_wy_inverse_backward", "packed", maker("dA", "A", *KEYED, chunk_size=CHUNK)),
    Case("_recompute_w_u_backward", "packed", maker("dw", "du", *RECOMPUTED)),
]
