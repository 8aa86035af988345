"""fla's conv and norms."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from gdn_ops.adapters import fla
from tests.conv.oracle import ONE_ROUNDING, convolve
from tests.delta_rule import oracle
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.signatures import signature
from tests.harness.targets import REFERENCE, TRITON, on

LIMIT = ONE_ROUNDING[torch.float32]


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (
            fla.causal_conv1d,
            "x, weight=None, bias=None, residual=None, initial_state=None, "
            "output_final_state=False, activation=None, backend='triton', cu_seqlens=None, "
            "cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, **kwargs",
        ),
        (
            fla.causal_conv1d_update,
            "x, cache, residual=None, weight=None, bias=None, activation=None",
        ),
        (
            fla.ShortConvolution,
            "hidden_size, kernel_size, bias=False, activation='silu', backend='triton', "
            "device=None, dtype=None, **kwargs",
        ),
        (
            fla.ShortConvolution.forward,
            "self, x, residual=None, mask=None, cache=None, output_final_state=False, "
            "cu_seqlens=None, chunk_indices=None, **kwargs",
        ),
        (
            fla.ShortConvolution.step,
            "self, x, residual, cache, output_final_state=False, cu_seqlens=None",
        ),
        (
            fla.FusedRMSNormGated,
            "hidden_size, elementwise_affine=True, eps=1e-05, activation='swish', device=None, "
            "dtype=None",
        ),
        (
            fla.FusedRMSNormGated.forward,
            "self, x, g, residual=None, prenorm=False, residual_in_fp32=False",
        ),
        (fla.l2norm, "x, eps=1e-06, output_dtype=None"),
    ],
)
def test_signatures_are_fla_s(function, parameters):
    assert signature(function) == parameters


def assert_results_and_gradients(gots, wants, leaves, limit=LIMIT):
    gots, wants = (
        [*results, *torch.autograd.grad(sum(x.sin().sum() for x in results), leaves)]
        for results in (gots, wants)
    )
    for got, want in zip(gots, wants, strict=True):
        assert_within(got, want, limit)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("activation", [None, "swish"])
def test_every_option_of_the_conv(target, activation):
    shapes, edges = [(1, 9, 2, 4), (8, 3), (8,), (1, 9, 2, 4), (3, 8, 3)], [0, 1, 1, 9]
    leaves = [torch.randn(shape, device=target.device, requires_grad=True) for shape in shapes]
    x, weight, bias, residual, state = leaves
    hints = {"cu_seqlens_cpu": torch.tensor(edges), "chunk_indices": x, "seq_idx": x}
    cu_seqlens = torch.tensor(edges, device=target.device)
    got = fla.causal_conv1d(*leaves, True, activation, "mix", cu_seqlens, **hints)
    y, final = convolve(x.flatten(2), weight, bias, state, edges, activation and "silu")
    assert_results_and_gradients(got, (y.view(x.shape) + residual, final), leaves)


def test_the_conv_has_no_activation_by_default_and_results_typed_as_x():
    x, weight, state = torch.randn(2, 5, 8).half(), torch.randn(8, 4), torch.randn(2, 8, 4)
    y, final = fla.causal_conv1d(x, weight)
    assert final is None
    assert_within(y, convolve(x, weight, activation=None)[0], ONE_ROUNDING[torch.half])
    results = fla.causal_conv1d(x, weight, None, x.float(), state, True)
    assert [each.dtype for each in results] == [torch.half] * 2


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 3, 8), (3, 1, 2, 4)])
def test_the_update_advances_its_cache(target, shape):
    with torch.device(target.device):
        (x, residual), weight, bias = torch.randn(2, *shape), torch.randn(8, 4), torch.randn(8)
        cache = torch.randn(3, 8, 4)
    want, final = convolve(x.view(3, 1, 8), weight, bias, cache)
    y, returned = fla.causal_conv1d_update(x, cache, residual, weight, bias, "silu")
    assert returned is cache
    assert_within(y, want.view(shape) + residual, LIMIT)
    assert_same_bits(cache, final.float())


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_the_module_prefills_and_then_decodes_in_place(target, packed):
    conv = fla.ShortConvolution(8, 4, bias=True, device=target.device)
    x = torch.randn(2, 5, 8, device=target.device)
    want, final = convolve(x, conv.weight[:, 0], conv.bias)

    def run(start, stop, **options):
        piece = x[:, start:stop]
        if packed:
            options["cu_seqlens"] = torch.arange(3, device=target.device) * (stop - start)
        y, state = conv(piece.reshape(1, -1, 8) if packed else piece, **options)
        assert_within(y.view(piece.shape), want[:, start:stop], LIMIT)
        return state

    first = run(0, 1, output_final_state=True)
    before, cache = first.clone(), run(1, 3, cache=first, output_final_state=True)
    assert_same_bits(first, before)
    assert run(3, 4, cache=cache) is None
    assert_same_bits([run(4, 5, cache=cache, output_final_state=True), cache], [final.float()] * 2)


@torch.no_grad()
def test_as_many_tokens_as_sequences_need_not_be_one_each():
    conv, x, cache = fla.ShortConvolution(8, 4), torch.randn(1, 2, 8), torch.randn(2, 8, 4)
    before, want = cache.clone(), convolve(x, conv.weight[:, 0], None, cache, [0, 0, 2])[0]
    assert_within(conv(x, cache=cache, cu_seqlens=torch.tensor([0, 0, 2]))[0], want, LIMIT)
    assert_same_bits(cache, before)


def test_the_module_trains_on_one_token_and_masks_a_copy():
    conv, mask = fla.ShortConvolution(8, 2, activation=None), torch.tensor([[1], [0]])
    x, cache = torch.randn(2, 1, 8, requires_grad=True), torch.randn(2, 8, 2)
    before = cache.clone()
    want = convolve(x * mask[..., None], conv.weight[:, 0], None, cache, activation=None)
    got = conv(x, mask=mask, cache=cache, output_final_state=True)
    assert_results_and_gradients(got, want, [x, conv.weight])
    assert_same_bits(cache, before)
    assert conv.state_size == 16 and list(conv.state_dict()) == ["weight"]


@torch.no_grad()
def test_a_step_without_a_cache_starts_from_zeros():
    conv, x = fla.ShortConvolution(8, 4), torch.randn(1, 3, 8)
    y, cache = conv.step(x, None, None, True, torch.arange(4))
    want, final = convolve(x, conv.weight[:, 0], edges=[0, 1, 2, 3])
    assert_within(y, want, LIMIT)
    assert_same_bits(cache, final.float())


@on(REFERENCE, TRITON)
@pytest.mark.parametrize(("activation", "gate"), [("swish", F.silu), ("sigmoid", torch.sigmoid)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_the_gated_norm(target, activation, gate, has_residual):
    norm = fla.FusedRMSNormGated(60, eps=0.1, activation=activation, device=target.device)
    torch.nn.init.normal_(norm.weight)
    inputs = torch.randn(3, 2, 3, 60, device=target.device, requires_grad=True)
    got = norm(inputs[0], inputs[1].flatten(0, 1), inputs[2] if has_residual else None, True)
    x, g, residual = inputs.double()
    summed = x + residual * has_residual
    y = summed / (summed.square().mean(-1, keepdim=True) + 0.1).sqrt() * norm.weight * gate(g)
    assert_results_and_gradients(got, (y, summed), [inputs, norm.weight])


def test_the_dtypes_of_the_gated_norm():
    norm, x = fla.FusedRMSNormGated(8, elementwise_affine=False), torch.randn(2, 8).bfloat16()
    assert not norm.state_dict() and norm(x, x, x.float()).dtype == torch.bfloat16
    for residual, in_fp32, dtype in [
        (None, False, torch.bfloat16),
        (None, True, torch.float32),
        (x.half(), True, torch.float16),
    ]:
        assert [each.dtype for each in norm(x, x, residual, True, in_fp32)] == [x.dtype, dtype]


def test_l2norm():
    x = torch.randn(3, 60).bfloat16()
    assert_within(fla.l2norm(x, output_dtype=torch.float32), oracle.unit_rows(x), LIMIT)
    assert_within(fla.l2norm(torch.ones(1, 3), 1.0), torch.full((1, 3), 0.5), LIMIT)


X, WEIGHT, CACHE = torch.ones(2, 1, 8), torch.ones(8, 4), torch.zeros(2, 8, 4)
VALID = {
    "causal_conv1d": {"x": X, "weight": WEIGHT},
    "causal_conv1d_update": {"x": X, "cache": CACHE, "weight": WEIGHT},
    "ShortConvolution": {"hidden_size": 8, "kernel_size": 4},
    "FusedRMSNormGated": {"hidden_size": 8},
}


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("causal_conv1d", {"weight": None}, TypeError),
        ("causal_conv1d", {"weight": torch.ones(8, 5)}, ValueError),
        ("causal_conv1d", {"residual": X[:1]}, ValueError),
        ("causal_conv1d", {"activation": "gelu"}, ValueError),
        ("causal_conv1d", {"backend": "cute"}, ValueError),
        ("causal_conv1d", {"cu_seqlens_cpu": torch.tensor([0, 1])}, ValueError),
        ("causal_conv1d", {"cp_context": object()}, NotImplementedError),
        ("causal_conv1d", {"seq_idx": torch.zeros(2, 1)}, NotImplementedError),
        ("causal_conv1d", {"initial_states": CACHE}, TypeError),
        ("causal_conv1d_update", {"cache": CACHE[:1]}, ValueError),
        ("causal_conv1d_update", {"x": torch.ones(2, 2, 8)}, ValueError),
        ("causal_conv1d_update", {"residual": X[:1]}, ValueError),
        ("causal_conv1d_update", {"weight": WEIGHT.clone().requires_grad_()}, ValueError),
        ("ShortConvolution", {"kernel_size": 5}, ValueError),
        ("ShortConvolution", {"activation": "gelu"}, ValueError),
        ("ShortConvolution", {"dilation": 2}, TypeError),
        ("FusedRMSNormGated", {"activation": "gelu"}, ValueError),
    ],
)
def test_an_option_that_cannot_be_honoured_names_itself(name, options, error):
    with pytest.raises(error, match=rf"\b{next(iter(options))}\b"):
        getattr(fla, name)(**VALID[name] | options)
    assert not CACHE.any()


@torch.no_grad()
def test_the_modules_refuse_by_name_too():
    conv, norm = fla.ShortConvolution(8, 4), fla.FusedRMSNormGated(8)
    with pytest.raises(ValueError, match="mask must be None"):
        conv(X[:1], mask=X[:1, 0], cu_seqlens=torch.tensor([0, 1]))
    with pytest.raises(TypeError, match="'initial_states'"):
        conv(X, cache=CACHE, initial_states=CACHE)
    with pytest.raises(ValueError, match="g must have the rows of x"):
        norm(X, X[:1])
    norm.bias = torch.nn.Parameter(torch.ones(8))
    with pytest.raises(NotImplementedError, match="bias"):
        norm(X, X)


@torch.no_grad()
def test_a_layer_of_them_compiles_and_exports_with_dynamic_counts():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = fla.ShortConvolution(120, 4), fla.FusedRMSNormGated(60)

        def forward(self, x, cache, cu_seqlens):
            y, _ = self.conv(x, cache=cache, cu_seqlens=cu_seqlens)
            v, g = y.unflatten(-1, (2, 60)), fla.fused_gdn_gate(x[..., :2], x[0, 0, :2])
            k = fla.l2norm(v)
            o, _ = fla.chunk_gdn(k, k, v.bfloat16(), g, g.exp(), cu_seqlens=cu_seqlens)
            return self.norm(o, v), cache.clone()

    def inputs(*edges):
        torch.manual_seed(0)
        cache = torch.randn(len(edges) - 1, 120, 4)
        return torch.randn(1, edges[-1], 120), cache, torch.tensor(edges)

    layer, sequences = Layer(), Dim("sequences")
    shapes = ({1: Dim("tokens")}, {0: sequences}, {0: sequences + 1})
    exported = torch.export.export(layer, inputs(0, 2, 4, 9), dynamic_shapes=shapes).module()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for traced in (exported, compiled):
        for edges in [(0, 1, 2, 3, 4, 5), (0, 2, 3, 4, 5, 7)]:
            assert_same_bits(traced(*inputs(*edges)), layer(*inputs(*edges)))
