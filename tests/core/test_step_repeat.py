"""An eager `decode_step` repeats the launches of an earlier one with the same metadata."""

import gc
import weakref

import pytest
import torch
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

import gdn_ops
from gdn_ops.core.step import repeat
from tests.core.step_support import make_step
from tests.harness.compare import assert_same_bits
from tests.harness.offline import compile_only


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kind, grid and arguments by name, with addresses for tensors. Nothing runs."""
    seen = []

    def repeated(kernel, grid):
        names = kernel.src.fn.arg_names
        return lambda *args, stream: seen.append(
            ("repeated", grid[0], dict(zip(names, args, strict=True)))
        )

    def run(self, *, grid, warmup, **arguments):
        values = {name: arguments[name] for name in self.arg_names}
        values = {n: x.data_ptr() if torch.is_tensor(x) else x for n, x in values.items()}
        seen.append(("full", grid[0], values))
        kernel = object.__new__(CompiledKernel)
        kernel.src, kernel.module = type("Source", (), {"fn": self}), None
        return kernel

    monkeypatch.setattr(repeat, "_steps", {})
    monkeypatch.setattr(repeat, "is_on_current_gpu", lambda _: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(CompiledKernel, "__getitem__", repeated)
    with compile_only(90), monkeypatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        yield seen


@pytest.mark.parametrize("options", [{}, {"bias": True, "layout": "K padded"}])
def test_a_repeat_has_the_arguments_that_the_op_would_give(launches, options):
    gdn_ops.decode_step(**(first := make_step("cpu", **options)))
    pool = weakref.ref(first.pop("pool"))
    gc.collect()
    assert pool() is None

    step = make_step("cpu", **options)
    versions = [step[name]._version for name in ("conv_pool", "pool")]
    y = gdn_ops.decode_step(**step)
    assert [step[name]._version - 1 for name in ("conv_pool", "pool")] == versions
    want = torch.ops.gdn.decode_step(**step)
    assert (y.shape, y.stride(), y.dtype) == (want.shape, want.stride(), want.dtype)
    advance, finish = launches[2][2], launches[3][2]
    assert advance["staged"] == finish["staged"] and finish["y"] == y.data_ptr()
    for (kind, grid, got), (_, same_grid, full) in zip(launches[2:4], launches[4:], strict=True):
        fresh = {"staged": None, "y": None}
        assert (kind, grid, got | fresh) == ("repeated", same_grid, full | fresh)


def test_what_is_not_repeated(launches):
    step = make_step("cpu", pool_dtype=torch.bfloat16)
    gdn_ops.decode_step(**step)
    shifted = step["pool"].new_zeros(step["pool"].numel() + 1)[1:].view(step["pool"].shape)
    for change in ({"scale": 0.3}, {"indices": step["indices"].long()}, {"pool": shifted}):
        gdn_ops.decode_step(**step | change)
    for _ in range(2):
        gdn_ops.decode_step(**step, stochastic_rounding=True)
        gdn_ops.decode_step(**step | {"A_log": step["A_log"].repeat(2)[::2]})  # it is copied first
        with torch.profiler.profile():
            gdn_ops.decode_step(**step)
        with pytest.raises(ValueError, match="z must have shape"):
            gdn_ops.decode_step(**step | {"z": step["z"][:1]})
    assert [kind for kind, _, _ in launches] == ["full"] * 20


@pytest.mark.gpu
def test_repeats_give_the_ops_bits():
    for _ in range(3):
        step = make_step("cuda")
        twin = step | {name: step[name].clone() for name in ("conv_pool", "pool")}
        assert_same_bits(gdn_ops.decode_step(**step), torch.ops.gdn.decode_step(**twin))
        assert_same_bits(step["pool"], twin["pool"])
        assert_same_bits(step["conv_pool"], twin["conv_pool"])
    assert repeat._steps
