"""Inputs for the chunked delta rule, and its results and gradients in fp64."""

import pytest
import torch
import torch.nn.functional as F

import gdn_ops
from gdn_ops.delta_rule.arguments import DIFFERENTIABLE
from tests.delta_rule.oracle import channel_log_decay, delta_rule, log_decay, unit_rows

RATES = (1e-3, 0.1, 3.0, 30.0)  # of decay, by value head: weak gates alone hide most faults


def make_chunk(
    device,
    rows=(1, 150),
    edges=None,
    heads=(2, 4),
    dims=(128, 128),
    dtype=torch.bfloat16,
    fused=False,
    rates=RATES,
):
    """Random arguments. `fused` leaves the l2norm and both gates to the kernel, beta up to 2."""
    (H, HV), (K, V) = heads, dims
    sequences = rows[0] if edges is None else len(edges) - 1
    rate = torch.tensor([rates[head % len(rates)] for head in range(HV)], device=device)

    def draw(*shape):
        return torch.randn(shape, device=device)

    q, k, g, beta = draw(*rows, H, K), draw(*rows, H, K), draw(*rows, HV), draw(*rows, HV)
    if fused:
        gates = {"g": g.to(dtype), "beta": beta.to(dtype), "A_log": rate.log(), "dt_bias": draw(HV)}
        gates |= {"l2norm_qk": True, "sigmoid_beta": True, "beta_scale": 2.0}
    else:
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        gates = {"g": -rate * (0.5 + 0.5 * g.sigmoid()), "beta": beta.sigmoid()}
    return gates | {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": draw(*rows, HV, V).to(dtype),
        "initial_state": draw(sequences, HV, K, V),
        "cu_seqlens": None if edges is None else torch.tensor(edges, device=device).int(),
        "output_final_state": True,
    }


def make_channel_chunk(device, gate="given", **options):
    """With a gate for each channel: "given" as log decays, or raw, "softplus" or "bounded".

    Every fourth channel is a thousand times weaker than its head's others.
    """
    arguments = make_chunk(device, fused=gate != "given", **options)
    g, K = arguments["g"], arguments["k"].shape[-1]
    noise = torch.randn(*g.shape, K, device=device)
    is_weak = torch.arange(K, device=device) % 4 == 0
    if gate == "given":
        return arguments | {"g": g[..., None] * noise.sigmoid() * torch.where(is_weak, 2e-3, 2.0)}
    dt_bias = (torch.randn(g.shape[-1], K, device=device) - 7.0 * is_weak).flatten()
    arguments |= {"g": noise.to(g.dtype), "dt_bias": dt_bias}
    if gate == "bounded":
        return arguments | {"A_log": 0.1 * arguments["A_log"], "lower_bound": -5.0}
    return arguments


def make_probe(device, edges, beta=0.5, g=0.0, tokens=None, dtype=torch.bfloat16, heads=(2, 4)):
    """q = k = e0 and v = 1, so every channel reads 0.5, 0.75, ... or, at beta = 2, 2, 0, ..."""
    tokens = edges[-1] if tokens is None else tokens
    arguments = make_chunk(device, (1, tokens), edges, heads, dtype=dtype) | {"scale": 1.0}
    for name, value in {"q": 0, "k": 0, "v": 1, "g": g, "beta": beta, "initial_state": 0}.items():
        arguments[name].fill_(value)
    arguments["q"][..., 0] = arguments["k"][..., 0] = 1
    return arguments


def in_fp64(q, k, v, g, beta, initial_state=None, cu_seqlens=None, A_log=None, **options):
    if options.get("l2norm_qk"):
        q, k = unit_rows(q), unit_rows(k)
    if A_log is not None and g.dim() == 4:
        g = channel_log_decay(g, A_log, options.get("dt_bias"), options.get("lower_bound"))
    elif A_log is not None:
        g = log_decay(g, A_log, options.get("dt_bias"))
    beta = beta.double().sigmoid() if options.get("sigmoid_beta") else beta.double()
    beta = beta * options.get("beta_scale", 1.0)
    edges = None if cu_seqlens is None else cu_seqlens.tolist()
    return delta_rule(q, k, v, g, beta, options.get("scale"), initial_state, edges)


def run(target, arguments):
    q, v = arguments["q"], arguments["v"]
    heads = [(128, 128)] if arguments["g"].dim() == 4 else [(128, 128), (96, 192)]
    if target.backend == "cute" and (q.itemsize != 2 or (q.shape[-1], v.shape[-1]) not in heads):
        pytest.skip("the Hopper kernels take 16-bit heads of 128, or OLMo's")
    return gdn_ops.chunk_gated_delta_rule(**arguments, backend=target.backend)


def draw_cotangents(arguments):
    v = arguments["v"]
    edges = arguments["cu_seqlens"]
    shape = (len(v) if edges is None else len(edges) - 1, v.shape[2], arguments["k"].shape[3])
    return torch.randn_like(v), 0.1 * torch.randn(*shape, v.shape[3], device=v.device)


def differentiate(function, arguments, cotangents, convert=lambda x: x):
    """The results as "o" and "state", and each argument's gradient. A cotangent may be None."""
    names = [name for name in DIFFERENTIABLE if arguments.get(name) is not None]
    leaves = {name: convert(arguments[name].detach()).requires_grad_() for name in names}
    results = function(**arguments | leaves)
    used = [(x, d.to(x.dtype)) for x, d in zip(results, cotangents, strict=True) if d is not None]
    outputs, given = zip(*used, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
    return dict(zip(("o", "state", *names), (*results, *gradients), strict=True))


def everything(target, arguments, cotangents):
    return differentiate(lambda **leaves: run(target, leaves), arguments, cotangents)


def everything_in_fp64(arguments, cotangents):
    return differentiate(in_fp64, arguments, cotangents, torch.Tensor.double)


def head_axis(name):
    return {"state": 1, "initial_state": 1, "A_log": None, "dt_bias": None}.get(name, 2)


def in_a_wider_tensor(x, before, after):
    flat = x.flatten(2)
    wide = flat.new_full((*flat.shape[:2], before + flat.shape[2] + after), torch.nan)
    return wide[..., before : before + flat.shape[2]].copy_(flat).unflatten(2, x.shape[2:])


LAYOUTS = {
    "slice of a projection": lambda x: in_a_wider_tensor(x, 128, 128),
    "misaligned": lambda x: in_a_wider_tensor(x, 3, 2),
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "every other element": lambda x: torch.stack([x, -x], -1)[..., 0],
    "tokens last": lambda x: x.transpose(1, -1).contiguous().transpose(1, -1),
}
