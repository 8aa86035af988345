"""The RMS norm that a patched model calls, which repeats its launches."""

import inspect

import pytest
import torch
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

import gdn_ops
from gdn_ops.norm import repeat
from gdn_ops.norm.forward_triton import norm_forward_kernel
from tests.support.compare import assert_same_bits
from tests.support.offline import compile_only

LAYOUTS = {
    "dense": lambda x: x[:, :, 0].contiguous(),
    "heads of a projection": lambda x: x[:, :, 0],
    "misaligned": lambda x: x.flatten()[1:257].view(2, 2, 64),
}


def draw(layout="dense", device="cpu"):
    x, weight = torch.randn(2, 2, 2, 64, device=device), torch.randn(64, device=device)
    return LAYOUTS[layout](x), weight


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kind, and its arguments in the kernel's order. Nothing runs."""
    seen, signature = [], inspect.signature(norm_forward_kernel.fn)

    def repeated(_, grid):
        return lambda *args: seen.append(("repeated", grid, args))

    monkeypatch.setattr(repeat, "_relaunches", {})
    monkeypatch.setattr(repeat, "is_on_current_gpu", lambda _: True)
    monkeypatch.setattr(CompiledKernel, "__getitem__", repeated)
    with compile_only(90), monkeypatch.context() as patch:
        compile_kernel = JITFunction.run

        def run(self, *args, grid, warmup, num_warps, **constants):
            seen.append(("full", grid, signature.bind(*args, **constants).args))
            options = {"grid": grid, "warmup": warmup, "num_warps": num_warps}
            return compile_kernel(self, *args, **options, **constants)

        patch.setattr(JITFunction, "run", run)
        yield seen


@pytest.mark.parametrize("layout", ["dense", "heads of a projection"])
def test_a_repeat_has_the_ops_arguments_and_its_own_tensors(launches, layout):
    for _ in range(3):
        x, weight = draw(layout)
        y = repeat.repeated_rms_norm(x, weight, 1e-5, True)
    (_, grid, first), _, (kind, same_grid, last) = launches
    assert (kind, same_grid) == ("repeated", grid)
    tensors = iter([x, weight, y])
    for want, got in zip(first, last, strict=True):
        assert got is next(tensors) if isinstance(want, torch.Tensor) else got == want


def test_what_is_not_repeated(launches):
    x, weight = draw()
    for _ in range(3):
        repeat.repeated_rms_norm(x, weight, 1e-5, True)
    launches.clear()
    repeat.repeated_rms_norm(x[:1], weight, 1e-5, True)
    repeat.repeated_rms_norm(x, weight, 1e-6, True)
    repeat.repeated_rms_norm(x, weight, 1e-5, False)
    assert repeat.repeated_rms_norm(x, weight.clone().requires_grad_(), 1e-5, True).requires_grad
    for _ in range(3):  # these are copied first
        repeat.repeated_rms_norm(*draw("misaligned"), 1e-5, True)
        repeat.repeated_rms_norm(x, weight.repeat(2)[::2], 1e-5, True)
        with pytest.raises(ValueError, match="weight must have shape"):
            repeat.repeated_rms_norm(x, weight[:32], 1e-5, True)
    assert [kind for kind, _, _ in launches] == ["full"] * 10


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_repeats_give_the_ops_bits(layout):
    for _ in range(4):
        x, weight = draw(layout, "cuda")
        want = gdn_ops.rms_norm(x, weight, eps=1e-5, zero_centered_weight=True)
        assert_same_bits(repeat.repeated_rms_norm(x, weight, 1e-5, True), want)
