"""GatedAttention against fp64, whole and from its cache."""

import itertools

import pytest
import torch

from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import CUTE, REFERENCE, TRITON, on
from tests.nn.hybrid import expected_attention_layer, make_attention_layer, rotary
from tests.nn.support import integers

LIMITS = {torch.float32: 2e-6, torch.bfloat16: 1.2e-2}


def layer_for(target):
    dtype = torch.float32 if target.backend == "reference" else torch.bfloat16
    layer = make_attention_layer(target.device, dtype, (24, 12, 2, 96), backend=target.backend)
    return layer, LIMITS[dtype], lambda *shape: torch.randn(*shape, 24).to(target.device, dtype)


def test_it_has_the_parameters_of_qwen():
    layer = make_attention_layer("meta", sizes=(2048, 16, 2, 256))
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "q_proj.weight": (8192, 2048),
        "k_proj.weight": (512, 2048),
        "v_proj.weight": (512, 2048),
        "o_proj.weight": (2048, 4096),
        "q_norm.weight": (256,),
        "k_norm.weight": (256,),
    }


@on(REFERENCE, TRITON, CUTE)
@pytest.mark.parametrize("edges", [None, [0, 20, 20, 37]])
def test_forward_and_its_gradients(target, edges):
    layer, limit, draw = layer_for(target)
    x, (cos, sin) = draw(1 if edges else 2, 37), rotary(torch.arange(37, device=target.device))
    indices = {"cu_seqlens": integers(edges, target.device)} if edges else {}
    weights = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
    got = layer(x, cos, sin, **indices)
    want = expected_attention_layer(layer, x, cos, sin, weights, **indices)
    assert_within(got, want, limit)
    cotangent = torch.randn_like(got)
    got.backward(cotangent), want.backward(cotangent.double())
    for name, parameter in layer.named_parameters():
        assert_within(parameter.grad, weights[name].grad, 2 * limit, name=name)


@pytest.mark.parametrize("slots", [[3, -1, 0], [[5, 1, 2], [-1, 3, 3], [0, 4, -1]]], ids=str)
@on(REFERENCE, TRITON, CUTE)
def test_prefill_in_two_parts_and_decode_equal_the_whole(target, slots):
    """The middle sequence is padding, and the last starts later than the first."""
    layer, limit, draw = layer_for(target)
    x, slots = draw(3, 40), integers(slots, target.device)
    cos, sin = rotary(torch.arange(40, device=target.device).expand(3, 40))
    want = expected_attention_layer(layer, x, cos, sin)
    want[1] = 0
    cache = layer.new_cache(6, 40 if slots.dim() == 1 else 16)
    cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)

    def pieces(x, starts, counts):
        return torch.cat([row[s : s + n] for row, s, n in zip(x, starts, counts, strict=True)])

    starts = [0, 0, 0]
    for method, counts in [("packed", (17, 2, 0)), ("dense", (15,) * 3), ("decode", (1,) * 3)]:
        inputs = [pieces(each, starts, counts) for each in (x, cos, sin)]
        state = (cache, slots, integers(starts, target.device))
        if method == "packed":
            edges = integers([0, *itertools.accumulate(counts)], target.device)
            padded = [torch.cat([each, each[:2]])[None] for each in inputs]
            got = layer.prefill(*padded, *state, edges)[0, :-2]
        elif method == "dense":
            got = layer.prefill(*(each.unflatten(0, (3, -1)) for each in inputs), *state)
        else:
            got = layer.decode(*inputs, *state)
        assert_within(got.view(-1, 24), pieces(want, starts, counts), limit, name=method)
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
    assert cache.keys.isfinite().all(3).all(2).sum() == starts[0] + starts[2]


@pytest.mark.parametrize(
    ("table", "starts"),
    [([[1, -1]], [2]), ([[1, 4]], [2]), ([[1]], [2]), ([[1]], [-1]), ([[0, 1], [2, 1]], [4, 4])],
    ids=["no page", "past the cache", "overflow", "negative start", "two writers"],
)
def test_compiled_code_asserts_that_a_sequence_owns_its_pages(table, starts):
    layer, x = make_attention_layer(), torch.randn(len(table), 3, 24)
    cache, prefill = layer.new_cache(4, 4), torch.compile(layer.prefill, backend="aot_eager")
    with pytest.raises(RuntimeError, match="slots must give each sequence pages of the cache"):
        prefill(x, *rotary(torch.arange(3)), cache, integers(table), integers(starts))
    assert not cache.values.any()


def test_sequences_may_share_pages_that_neither_writes():
    layer, x = make_attention_layer(), torch.randn(1, 6, 24)
    cache, (cos, sin) = layer.new_cache(3, 4), rotary(torch.arange(6))
    layer.prefill(x[:, :4], cos[:4], sin[:4], cache, integers([0]), integers([0]))
    table, starts = integers([[0, 1, -1], [0, 2, 9]]), integers([4, 4])
    y = layer.prefill(x[[0, 0], 4:], cos[4:], sin[4:], cache, table, starts)
    assert_within(y, layer(x, cos, sin)[[0, 0], 4:], 1e-5)


def test_decode_takes_three_shapes_and_an_empty_batch():
    layer, slots = make_attention_layer(), integers([1, 0])
    inputs, cache = (torch.randn(2, 24), *rotary(slots)), layer.new_cache(2, 4)
    want = layer.decode(*inputs, cache, slots, slots)
    for dim in (0, 1):
        got = layer.decode(*(x.unsqueeze(dim) for x in inputs), cache, slots, slots)
        assert_same_bits(got, want.unsqueeze(dim))
    assert layer.decode(*(x[:0] for x in inputs), cache, slots[:0], slots[:0]).shape == (0, 24)


def test_autocast_serves_fp32_parameters():
    layer, slots = make_attention_layer(), integers([0])
    inputs = torch.randn(1, 9, 24), *rotary(torch.arange(9))
    cache = layer.new_cache(1, 9, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        results = layer(*inputs), layer.prefill(*inputs, cache, slots, slots)
    for got in results:
        assert_within(got, expected_attention_layer(layer, *inputs), LIMITS[torch.bfloat16])
