"""Inputs for the layer's core, and its results in fp64."""

import torch
import torch.nn.functional as F

from tests.conv.oracle import convolve
from tests.delta_rule import oracle
from tests.delta_rule.chunk_support import RATES


def make_core(device, rows=(1, 9), edges=None, heads=(1, 2), dims=(16, 32), dtype=torch.float32):
    """Every tensor argument. qkv, z, a and b are slices of one projection's output."""
    (H, HV), (K, V) = heads, dims
    C, N = 2 * H * K + HV * V, rows[0] if edges is None else len(edges) - 1

    def draw(*shape, dtype=dtype):
        return torch.randn(shape, device=device, dtype=dtype)

    widths = {"qkv": C, "z": HV * V, "a": HV, "b": HV}
    pieces = draw(*rows, sum(widths.values())).split(list(widths.values()), -1)
    return dict(zip(widths, pieces, strict=True)) | {
        "conv_weight": draw(C, 4),
        "A_log": torch.tensor(RATES[:HV], device=device).log(),
        "dt_bias": draw(HV, dtype=torch.float32),
        "norm_weight": draw(V),
        "num_key_heads": H,
        "conv_bias": draw(C),
        "initial_conv_state": draw(N, C, 3),
        "initial_state": draw(N, HV, K, V, dtype=torch.float32),
        "cu_seqlens": None if edges is None else torch.tensor(edges, device=device).int(),
        "output_final_state": True,
    }


def floats_of(arguments):
    return {
        name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()
    }


def core_in_fp64(qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, num_key_heads, **options):
    edges = None if options.get("cu_seqlens") is None else options["cu_seqlens"].tolist()
    conv = (conv_weight, options.get("conv_bias"), options.get("initial_conv_state"))
    qkv, window = convolve(qkv, *conv, edges)
    keys, v = qkv.tensor_split([-z.shape[-1]], -1)
    q, k = oracle.unit_rows(keys.unflatten(-1, (2, num_key_heads, -1))).unbind(2)
    if a.dim() == 4:
        g = oracle.channel_log_decay(a, A_log, dt_bias, options.get("lower_bound"))
    else:
        g = oracle.log_decay(a, A_log, dt_bias)
    beta = b.double().sigmoid()
    rule = (q, k, v.unflatten(-1, (len(A_log), -1)), g, options.get("beta_scale", 1.0) * beta)
    o, state = oracle.delta_rule(*rule, options.get("scale"), options.get("initial_state"), edges)
    o = o / (o.square().mean(-1, keepdim=True) + options.get("norm_eps", 1e-6)).sqrt()
    activate = torch.sigmoid if options.get("gate_activation") == "sigmoid" else F.silu
    return (o * norm_weight.double()).flatten(-2) * activate(z.double()), window[..., 1:], state
