"""The RMS norm that a patched model calls, which repeats its launches."""

import functools
import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

import gdn_ops
from gdn_ops.norm import repeat
from tests.harness.compare import assert_same_bits
from tests.harness.offline import compile_only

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
    seen = []

    def repeated(_, grid):
        return lambda *args: seen.append(("repeated", grid, args))

    monkeypatch.setattr(repeat, "_relaunches", {})
    monkeypatch.setattr(repeat, "is_on_current_gpu", lambda _: True)
    monkeypatch.setattr(CompiledKernel, "__getitem__", repeated)
    with compile_only(90), monkeypatch.context() as patch:
        compile_kernel = JITFunction.run

        def run(self, *args, grid, warmup, num_warps, **constants):
            seen.append(("full", grid, inspect.signature(self.fn).bind(*args, **constants).args))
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


def train(norm, x, weight, dy, trained=(0, 1)):
    leaves = [(x, weight)[n].requires_grad_() for n in trained]
    y = norm(x, weight, 1e-5, True)
    return y, *torch.autograd.grad(y, leaves, dy)


@pytest.mark.parametrize("trained", [(0, 1), (0,), (1,)])
def test_a_repeated_backward_has_the_ops_arguments_and_its_own_tensors(launches, trained):
    steps = []
    for _ in range(3):
        launches.clear()
        x, weight, dy = *draw("heads of a projection"), draw()[0]
        y, *gradients = train(repeat.repeated_rms_norm, x, weight, dy, trained)
        steps.append(launches.copy())
    tensors = []
    for (_, grid, first), (kind, same_grid, last) in zip(steps[0], steps[2], strict=True):
        assert (kind, same_grid) == ("repeated", grid)
        for want, got in zip(first, last, strict=True):
            if isinstance(want, torch.Tensor):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                tensors.append(got)
            else:
                assert got == want
    wanted = [x, weight, y, dy, x, weight, *gradients]
    if 1 in trained:
        wanted[-1:-1] = [tensors[-2]] * 2  # the shares, written and then read
    assert [x.data_ptr() for x in tensors] == [x.data_ptr() for x in wanted]


def test_a_checkpoint_may_be_recomputed_by_a_repeat(launches):
    norm = functools.partial(checkpoint, repeat.repeated_rms_norm, use_reentrant=False)
    for _ in range(3):
        launches.clear()
        train(norm, *draw(), draw()[0])
    assert [kind for kind, _, _ in launches] == ["repeated"] * 4


def test_which_backward_is_not_repeated(launches):
    x, weight = draw()
    for _ in range(3):
        train(repeat.repeated_rms_norm, x, weight, draw()[0])
    for _ in range(2):
        launches.clear()
        train(repeat.repeated_rms_norm, x, weight, torch.ones(()).expand_as(x))  # is copied first
        assert [kind for kind, _, _ in launches] == ["repeated", "full", "full"]
    y = repeat.repeated_rms_norm(x, weight, 1e-5, True)
    (dx,) = torch.autograd.grad(y, x, draw()[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dx.sum().backward()


def test_what_is_not_repeated(launches):
    x, weight = draw()
    for _ in range(3):
        repeat.repeated_rms_norm(x, weight, 1e-5, True)
    launches.clear()
    repeat.repeated_rms_norm(x[:1], weight, 1e-5, True)
    repeat.repeated_rms_norm(x, weight, 1e-6, True)
    repeat.repeated_rms_norm(x, weight, 1e-5, False)
    with torch.profiler.profile():
        repeat.repeated_rms_norm(x, weight, 1e-5, True)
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


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("trained", [(0, 1), (0,)])
def test_repeats_give_the_ops_gradients(layout, trained):
    def op(x, weight, eps, zero_centered):
        return gdn_ops.rms_norm(x, weight, eps=eps, zero_centered_weight=zero_centered)

    for _ in range(4):
        step = (*draw(layout, "cuda"), draw("dense", "cuda")[0], trained)
        assert_same_bits(train(repeat.repeated_rms_norm, *step), train(op, *step))
