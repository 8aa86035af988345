"""The norms under torch.compile and export, beyond what every op is put through."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gdn_ops
from gdn_ops.adapters import sglang
from gdn_ops.nn.norm import GatedRMSNorm, L2Norm, LayerNorm, RMSNorm
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.offline import compile_only
from tests.harness.targets import REFERENCE, TRITON, on
from tests.norm.oracle import as_tuple

TENSORS = (
    "weight",
    "bias",
    "residual",
    "x1",
    "weight1",
    "bias1",
    "rowscale",
    "out",
    "residual_out",
)
SETTINGS = {
    "dropout_p": 0.25,
    "prenorm": True,
    "residual_in_fp32": True,
    "zero_centered_weight": True,
    "is_rms_norm": True,
    "return_dropout_mask": True,
    "out_dtype": torch.float16,
}
OPTIONS = (*TENSORS, *SETTINGS)
# Any two options differ in some bit of their position, so these hold every pair in all four states.
COMBINATIONS = [(), OPTIONS] + [
    tuple(option for position, option in enumerate(OPTIONS) if (position >> bit) & 1 == wanted)
    for bit, wanted in itertools.product(range(4), (0, 1))
]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("chosen", COMBINATIONS, ids=range(len(COMBINATIONS)))
def test_options_trace_whole_and_match_eager(chosen):
    def run(function):
        torch.manual_seed(0)
        shapes = {"rowscale": (6,)} | dict.fromkeys(("weight", "bias", "weight1", "bias1"), (16,))
        names = ["x", *(name for name in TENSORS if name in chosen)]
        names += ["weight1"] * ("bias1" in names)
        tensors = {name: torch.randn(shapes.get(name, (2, 3, 16))) for name in names}
        inputs = [t.requires_grad_() for name, t in tensors.items() if not name.endswith("out")]
        settings = {name: value for name, value in SETTINGS.items() if name in chosen}
        results = as_tuple(function(**{"weight": None, "bias": None, **tensors, **settings}))
        loss = sum(t.float().sin().sum() for t in results if t is not None)
        return results, torch.autograd.grad(loss, inputs), tensors

    compiled = torch.compile(sglang.layer_norm_fn, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(compiled), run(sglang.layer_norm_fn))


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_inductor_draws_a_new_mask_each_call_and_keeps_it_for_backward(target, checkpointed):
    def summed(x):
        return gdn_ops.rms_norm(x, dropout_p=0.5, prenorm=True)[1]

    def twice(x, other):
        if checkpointed:
            return [checkpoint(summed, t, use_reentrant=False) for t in (x, other, other)]
        return [summed(t) for t in (x, other, other)]

    compiled = torch.compile(twice, fullgraph=True)

    def step():
        x = torch.ones(3, 128, device=target.device, requires_grad=True)
        result, left, right = compiled(x, torch.ones_like(x))
        result.sum().backward()
        assert_same_bits(x.grad, result)
        assert not torch.equal(left, right)
        return result

    torch.manual_seed(5)
    first, second = step(), step()
    torch.manual_seed(5)
    assert_same_bits(step(), first)
    assert not torch.equal(first, second)


@on(REFERENCE, TRITON)
def test_inductor_writes_destinations_that_alias_inputs(target):
    def update(buffer):
        x, residual = buffer[0, :, :128], buffer[1, :, :128]
        sglang.rms_norm_fn(x, None, None, residual, out=x, residual_out=residual)

    got = torch.randn(2, 5, 256, device=target.device)
    want = got.clone()
    torch.compile(update, fullgraph=True)(got)
    update(want)
    torch.testing.assert_close(got, want)


class Norms(torch.nn.Module):
    """Every module, on slices of a projection."""

    def __init__(self, device):
        super().__init__()
        self.layer = LayerNorm(512, device=device)
        self.l2 = L2Norm()
        self.gated = GatedRMSNorm(128, device=device)
        self.rms = RMSNorm(128, zero_centered_weight=True, device=device)

    def forward(self, x):
        hidden, summed = self.layer(x, x.sin())
        q, gate = (half.unflatten(-1, (2, 128)) for half in (hidden * summed).chunk(2, -1))
        return self.rms(self.gated(self.l2(q), gate), gate)[0]


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_any_batch_and_length(strict):
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    with compile_only(90):
        example = torch.empty(2, 5, 512, device="meta")
        program = torch.export.export(
            Norms("meta"), (example,), dynamic_shapes=(dims,), strict=strict
        )
    assert program.module()(torch.empty(3, 70, 512, device="meta")).shape == (3, 70, 2, 128)


def test_one_training_graph_serves_every_row_count():
    compiled = torch.compile(Norms("meta"), backend="aot_eager", fullgraph=True, dynamic=True)

    def gradient(*shape):
        x = torch.empty(*shape, 512, device="meta", requires_grad=True)
        return torch.autograd.grad(compiled(x).sum(), x)[0]

    with compile_only(90):
        gradient(3, 5)
        with torch.compiler.set_stance("fail_on_recompile"):
            for shape in [(2, 17), (7, 65537)]:
                assert gradient(*shape).shape == (*shape, 512)


@on(TRITON)
def test_inductor_trains_with_dynamic_shapes(target):
    module = Norms(target.device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for shape in [(3, 5), (2, 1500)]:
        x = torch.randn(*shape, 512, device=target.device, requires_grad=True)
        incoming = torch.randn(*shape, 2, 128, device=target.device)
        inputs = [x, *module.parameters()]
        got, want = (
            (y, *torch.autograd.grad(y, inputs, incoming)) for y in (compiled(x), module(x))
        )
        for pair in zip(got, want, strict=True):
            assert_within(*pair, 1e-5)
