"""The norms in fp64, differentiably. It shares no code with the package."""

import torch
import torch.nn.functional as F

from tests.harness.compare import assert_within

# Half a unit in the last place for the 16-bit types; a few roundings for fp32.
LIMITS = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2e-6, torch.float64: 2e-6}


def l2norm(x, eps=1e-6):
    return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()


def gated_rms_norm(x, gate, weight=None, eps=1e-6, activation="silu"):
    return F.rms_norm(x, x.shape[-1:], weight, eps) * getattr(F, activation)(gate)


def fused_norm(
    name,
    x,
    weight=None,
    bias=None,
    residual=None,
    x1=None,
    weight1=None,
    bias1=None,
    rowscale=None,
    eps=1e-6,
    dropout_p=0.0,
    zero_centered_weight=False,
    prenorm=False,
    masks=(None, None),
):
    """The float results of `layer_norm` or `rms_norm`, as a tuple, given the dropout masks."""
    s = x if rowscale is None else x * rowscale.reshape(*x.shape[:-1], 1)
    s = s if masks[0] is None else s * masks[0] / (1 - dropout_p)
    if x1 is not None:
        s = s + (x1 if masks[1] is None else x1 * masks[1] / (1 - dropout_p))
    s = s if residual is None else s + residual
    n = getattr(F, name)(s, s.shape[-1:], eps=eps)

    def affine(w, b):
        return n * (1 if w is None else w + zero_centered_weight) + (0 if b is None else b)

    results = [affine(weight, bias)]
    if weight1 is not None:
        results.append(affine(weight1, bias1))
    if prenorm or residual is not None:
        results.append(s)
    return tuple(results)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def leaves(tensors, dtype=None):
    return {name: t.detach().to(dtype or t.dtype).requires_grad_() for name, t in tensors.items()}


def paired_with_fp64(function, oracle, tensors):
    """Each result and gradient of `function(**tensors)` by name, beside that of the oracle."""
    ours, exact = leaves(tensors), leaves(tensors, torch.float64)
    got, want = as_tuple(function(**ours)), as_tuple(oracle(**exact))
    incoming = [torch.randn_like(result) for result in got]
    got += torch.autograd.grad(got, list(ours.values()), incoming)
    want += torch.autograd.grad(want, list(exact.values()), [t.double() for t in incoming])
    names = [f"result {i}" for i in range(len(incoming))] + [f"d{name}" for name in tensors]
    return dict(zip(names, zip(got, want, strict=True), strict=True))


def assert_matches_fp64(function, oracle, tensors):
    for name, (got, want) in paired_with_fp64(function, oracle, tensors).items():
        assert_within(got, want, LIMITS[got.dtype], per=0 if got.dim() > 1 else None, name=name)
