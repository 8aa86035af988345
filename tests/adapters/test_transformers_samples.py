"""Padding, and each way to mark packed samples: a patched model is right, or says why not."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.adapters.transformers_models import (
    LIMIT,
    assert_same_results,
    cache_of,
    draw_tokens,
    logits_and_gradients,
    one_by_one,
    packing_marks,
    patch,
    stock_and_patched,
    stock_model,
    transformers,
)
from tests.harness.compare import assert_within, relative_error
from tests.harness.interpreter import interpreted

ROWS = [[3, 4, 2], [1, 2, 6]]
REAL = torch.tensor([[1] * 7 + [0] * 2, [0] + [1] * 8]).bool()
MARKS = packing_marks(ROWS)
NUMBERS = (MARKS["seq_idx"] + 1) * REAL
CAUSAL = torch.ones(9, 9, dtype=torch.bool).tril()
BLOCKS = (CAUSAL & (NUMBERS[:, :, None] == NUMBERS[:, None]) & REAL[:, None])[:, None]
CONVENTIONS = {
    "numbers": {"attention_mask": NUMBERS},
    "numbers and positions": {"attention_mask": NUMBERS, "position_ids": MARKS["position_ids"]},
    "all at once": {"attention_mask": NUMBERS, "cu_seq_lens_k": MARKS["cu_seq_lens_q"].clone()}
    | MARKS,
    "4-D": {"attention_mask": BLOCKS},
    "4-D bias": {"attention_mask": torch.where(BLOCKS, 0.0, -1e9)},
    "dict": {"attention_mask": {"full_attention": BLOCKS, "linear_attention": None}},
    "dict and seq_idx": {
        "attention_mask": {"full_attention": None, "linear_attention": REAL},
        "seq_idx": MARKS["seq_idx"],
    },
    "3-D positions": {
        "attention_mask": REAL,
        "position_ids": MARKS["position_ids"].expand(3, -1, -1),
    },
}
GAPS = {
    "left": [[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1]],
    "right": [[1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0, 0]],
    "one gap": [[0, 1, 1, 1, 0, 0, 0], [1, 1, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1, 1]],
    "several": [[0, 1, 0, 1, 0, 1, 1], [1, 0, 1, 1, 1, 0, 0], [1, 1, 0, 1, 0, 1, 1]],
}


def assert_as_if_alone(patched, stock, inputs, run=None):
    ids, run = draw_tokens(2, 9), patched if run is None else run
    want = logits_and_gradients(stock, one_by_one(stock, ROWS), input_ids=ids, attention_mask=REAL)
    got = logits_and_gradients(patched, lambda **_: run(ids, **inputs), attention_mask=REAL)
    assert_same_results(got, want)


def traced(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_samples_are_as_if_alone(convention):
    stock, patched = stock_and_patched("qwen3_5")
    assert_as_if_alone(patched, stock, CONVENTIONS[convention])


@pytest.mark.slow
def test_a_block_mask_of_flex_attention_marks_samples():
    stock, patched = stock_and_patched("qwen3_5", layer_types=["linear_attention"] * 3)
    mask = create_block_mask(lambda b, _, q, k: BLOCKS[b, 0, q, k], 2, None, 9, 9, "cpu")
    ids, alone = draw_tokens(2, 9), lambda x: stock(x[None], use_cache=False).logits[0]
    got = patched(ids, {"full_attention": mask, "linear_attention": None}, use_cache=False).logits
    assert_within(got[0, 3:7], alone(ids[0, 3:7]), LIMIT)
    assert_within(got[1, 3:], alone(ids[1, 3:]), LIMIT)


@pytest.mark.slow
@pytest.mark.parametrize("convention", ["numbers", "4-D", "3-D positions"])
def test_a_compiled_model_needs_a_mark_that_it_can_count(convention):
    stock, patched = stock_and_patched("qwen3_5")
    inputs, compiled = CONVENTIONS[convention], traced(patched)
    with pytest.raises(RuntimeError, match="marks packed samples, but .* need cu_seq_lens_q"):
        compiled(draw_tokens(2, 9), **inputs)
    assert_as_if_alone(patched, stock, inputs | {"seq_idx": MARKS["seq_idx"]}, compiled)


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_packed_call_fills_a_cache():
    stock, patched = stock_and_patched("qwen3_5")
    ids, last = draw_tokens(2, 10), torch.arange(10) >= torch.tensor([[7], [3]])
    cache = cache_of(traced(patched)(ids[:, :9], seq_idx=MARKS["seq_idx"], use_cache=True))
    with pytest.raises(ValueError, match="the cache holds packed samples"):
        patched(ids[:, 9:], past_key_values=cache)
    got = patched(ids[:, 9:], last, past_key_values=cache).logits
    assert_within(got, stock(ids, last).logits[:, 9:], LIMIT, per=0)


def test_positions_of_an_image_that_a_shift_takes_through_zero_start_no_sample():
    stock, patched = stock_and_patched("qwen3_5")
    ids, positions = draw_tokens(1, 6), torch.arange(-2, 4).expand(3, 1, -1)
    got, want = (model(ids, position_ids=positions).logits for model in (patched, stock))
    assert_within(got, want, LIMIT)


def test_tokens_past_the_last_boundary_are_one_more_sample():
    stock, patched = stock_and_patched("qwen3_5")
    ids = draw_tokens(1, 9)
    got = patched(ids, cu_seq_lens_q=torch.tensor([0, 3, 7])).logits
    assert_within(got, one_by_one(stock, [[3, 4, 2]])(ids).logits, LIMIT, per=1)


TREE = CAUSAL.clone()
TREE[6:, 3:6] = False  # two branches after a prefix of three


@pytest.mark.parametrize(
    "inputs, message",
    [
        *(
            ({"cu_seq_lens_q": torch.tensor(edges)}, r"must count row after row.*got tensor")
            for edges in ([0, 4, 9], [0, 4, 18], [2, 9, 18], [0, 9, 5, 18], [0, 9, 19])
        ),
        ({"cu_seq_lens_k": MARKS["cu_seq_lens_q"]}, "cu_seq_lens_k needs cu_seq_lens_q"),
        (MARKS | {"cu_seq_lens_k": MARKS["cu_seq_lens_q"] + 1}, "must equal cu_seq_lens_q"),
        (MARKS | {"cu_seq_lens_q": torch.tensor([0, 9, 18])}, "samples that seq_idx marks"),
        (
            {"attention_mask": NUMBERS, "cu_seq_lens_q": torch.tensor([0, 9, 18])},
            "samples that attention_mask marks",
        ),
        ({"attention_mask": REAL * 0.5}, "must hold 0 at padding"),
        ({"attention_mask": REAL.long() - 1}, "must hold 0 at padding"),
        ({"attention_mask": BLOCKS[:, 0]}, r"must have 4 dimensions.*got \[2, 9, 9\]"),
        ({"attention_mask": TREE[None, None]}, "cannot skip tokens or branch"),
        ({"attention_mask": CAUSAL[None, None]} | MARKS, "no token see another sample"),
        ({"attention_mask": NUMBERS, "is_causal": False}, "need causal attention"),
    ],
)
def test_marks_that_cannot_be_honoured(inputs, message):
    with pytest.raises(ValueError, match=message):
        patch(stock_model("qwen3_5"))(draw_tokens(2, 9), **inputs)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2, 2]])}, "only 0 and 1 once the cache"),
        ({"position_ids": torch.tensor([[3, 4, 0, 1]])}, "position_ids marks .* an empty cache"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "seq_idx marks .* an empty cache"),
        ({"attention_mask": TREE[None, None, 4:8, 1:8]}, "attention_mask marks .* an empty cache"),
    ],
)
def test_no_sample_starts_in_a_call_that_continues_a_cache(inputs, message):
    patched = patch(stock_model("qwen3_5"))
    cache = cache_of(patched(draw_tokens(1, 3)))
    with pytest.raises(ValueError, match=message):
        patched(draw_tokens(1, 4), past_key_values=cache, **inputs)


@torch.no_grad()
def test_the_mask_of_a_static_cache_must_reach_the_new_tokens():
    patched = patch(stock_model("qwen3_5"))
    cache = transformers.StaticCache(patched.config, 12)
    patched(draw_tokens(2, 8), REAL[:, :8], past_key_values=cache)
    with pytest.raises(ValueError, match="a column for each cached and new token"):
        patched(draw_tokens(2, 1), REAL[:, :8], past_key_values=cache)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_a_packed_cache_is_continued_only_with_its_earlier_samples_hidden(kind):
    stock, patched = stock_and_patched("qwen3_5")
    ids, last = draw_tokens(2, 10), torch.arange(10) >= torch.tensor([[7], [3]])
    if kind == "static":
        cache = transformers.StaticCache(stock.config, 12)
    else:
        cache = transformers.DynamicCache(config=stock.config)
    patched(ids[:, :9], past_key_values=cache, seq_idx=MARKS["seq_idx"])
    for mask in (None, torch.ones_like(ids), last[[1, 1]]):
        with pytest.raises(ValueError, match="the cache holds packed samples"):
            patched(ids[:, 9:], mask, past_key_values=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    got = patched(ids[:, 9:].flip(0), last.flip(0), past_key_values=cache).logits.flip(0)
    assert_within(got, stock(ids, last).logits[:, 9:], LIMIT, per=0)

    if kind == "static":
        cache.reset()
        patched(ids[:, :9], past_key_values=cache)
        got = patched(ids[:, 9:], past_key_values=cache).logits
        assert_within(got, stock(ids).logits[:, 9:], LIMIT, per=0)


@pytest.mark.parametrize(
    "gaps, compiled",
    [
        *((gaps, False) for gaps in GAPS),
        pytest.param("right", True, marks=pytest.mark.slow),
        pytest.param("one gap", True, marks=pytest.mark.slow),
    ],
)
def test_logits_and_gradients_at_padding(gaps, compiled):
    stock, patched = stock_and_patched("qwen3_5")
    ids, mask = draw_tokens(3, 7), torch.tensor(GAPS[gaps])
    run = traced(patched) if compiled else patched
    got = logits_and_gradients(patched, lambda: run(ids, mask))
    assert_same_results(got, logits_and_gradients(stock, lambda: stock(ids, mask)))


@pytest.mark.slow
@pytest.mark.parametrize("gaps", ["right", "one gap"])
@torch.no_grad()
def test_the_triton_kernels_give_the_logits_at_padding(gaps):
    stock, ids, mask = stock_model("qwen3_5"), draw_tokens(3, 7), torch.tensor(GAPS[gaps])
    patched = patch(copy.deepcopy(stock).half())
    with interpreted(), mock.patch("gdn_ops._runtime.backend.cute_is_installed", lambda: False):
        got = patched(ids, mask).logits
    assert_within(got, stock(ids, mask).logits, 1e-2, per=1)


@pytest.mark.parametrize("gaps", GAPS)
@torch.no_grad()
def test_logits_at_padding_that_continues_a_cache(gaps):
    stock, patched = stock_and_patched("qwen3_5")
    ids, mask = draw_tokens(3, 7), torch.tensor(GAPS[gaps])

    def in_pieces(model, cache):
        pieces = [(ids[:, start:end], mask[:, :end]) for start, end in [(0, 2), (2, 6), (6, 7)]]
        return torch.cat([model(*x, past_key_values=cache).logits for x in pieces], 1)

    want = in_pieces(stock, transformers.DynamicCache(config=stock.config))
    caches = (
        transformers.DynamicCache(config=stock.config),
        transformers.StaticCache(stock.config, 9),
    )
    for cache in caches:
        assert_within(in_pieces(patched, cache), want, LIMIT, per=1)


def test_the_padding_of_a_4d_mask_reaches_no_mixer():
    stock, patched = stock_and_patched("qwen3_5")
    ids = draw_tokens(2, 9)
    got = patched(ids, (CAUSAL & REAL[:, None])[:, None]).logits
    assert_within(got, stock(ids, REAL).logits, LIMIT, per=1)


@torch.no_grad()
def test_keys_that_come_without_states_are_seen():
    stock, patched = stock_and_patched("qwen3_5")
    ids, cache = draw_tokens(2, 5), transformers.DynamicCache(config=stock.config)
    cache.update(*torch.randn(2, 2, 2, 3, 64), 1)
    inputs = {"attention_mask": torch.ones(2, 8), "position_ids": torch.arange(3, 8)[None]}
    got = patched(ids, past_key_values=copy.deepcopy(cache), **inputs).logits
    masks = {"full_attention": CAUSAL[None, None, 3:8, :8], "linear_attention": None}
    want = stock(ids, masks, inputs["position_ids"], past_key_values=cache).logits
    assert_within(got, want, LIMIT)


def with_own_attention(model):
    module = model.model.layers[1].self_attn

    class Doubled(type(module)):
        def forward(self, *args, **kwargs):
            y, weights = super().forward(*args, **kwargs)
            return 2 * y, weights

    module.__class__ = Doubled
    return model


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_users_own_attention_gets_its_padding_and_samples(implementation):
    stock = with_own_attention(stock_model("qwen3_5", attn_implementation=implementation))
    patched, ids = patch(copy.deepcopy(stock)), draw_tokens(2, 9)
    assert_within(patched(ids, REAL).logits[REAL], stock(ids, REAL).logits[REAL], LIMIT)
    assert_as_if_alone(patched, stock, CONVENTIONS["numbers"])
    options = {
        "attention_mask": REAL.flip(0),
        "max_new_tokens": 3,
        "cache_implementation": "static",
    }
    assert torch.equal(patched.generate(ids, **options), stock.generate(ids, **options))


def test_a_users_own_attention_implementation_runs(monkeypatch):
    def no_attention(module, q, k, v, *args, **kwargs):
        return q.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "none", no_attention)
    stock, patched = stock_and_patched("qwen3_5")
    ids = draw_tokens(2, 9)
    before = stock(ids).logits
    for model in (stock, patched):
        model.set_attn_implementation("none")
    assert relative_error(stock(ids).logits, before) > 0.05
    assert_within(patched(ids, REAL).logits, stock(ids, REAL).logits, LIMIT)
    with pytest.raises(ValueError, match="attn_implementation of transformers' own, got 'none'"):
        patched(ids, **MARKS)


def test_a_mask_that_a_hook_gives_to_attention_is_applied():
    stock, patched = stock_and_patched("qwen3_5")
    ids, window = draw_tokens(1, 9), {"attention_mask": CAUSAL.triu(-2)[None, None]}
    for model in (stock, patched):
        model.model.layers[1].self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | window), with_kwargs=True
        )
    assert_within(patched(ids).logits, stock(ids).logits, LIMIT)


@pytest.mark.parametrize("mark", ["cu_seq_lens_q", "seq_idx"])
def test_a_mixer_that_is_called_by_itself_keeps_samples_apart(mark):
    stock, patched = (model.model.layers[0].linear_attn for model in stock_and_patched("qwen3_5"))
    x = torch.randn(2, 9, 32)
    samples = x.view(1, 18, 32).split([size for row in ROWS for size in row], 1)
    want = torch.cat([stock(sample) for sample in samples], 1).view_as(x)
    assert_within(patched(x, **{mark: MARKS[mark]}), want, LIMIT, per=1)
