"""A whole patched model under ContextParallel has the loss and gradients of one rank."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from gdn_ops.distributed import ContextParallel
from tests.adapters.transformers_models import (
    GRADIENT_LIMIT,
    LIMIT,
    TINY,
    draw_tokens,
    left_padded,
    packing_marks,
    patch,
    stock_model,
    transformers,
)
from tests.distributed.ranks import line, on_ranks
from tests.distributed.support import summed, whole
from tests.harness.compare import assert_within


def batches():
    """No length divides evenly, and some pieces hold only padding or no label."""
    rows = [[9, 1, 13], [2, 21]]
    yield {"input_ids": draw_tokens(2, 23)}
    yield left_padded([23, 4])
    yield {name: x.flip(1) for name, x in left_padded([23, 9]).items()}
    yield {"input_ids": draw_tokens(1, 23), "position_ids": packing_marks(rows[:1])["position_ids"]}
    yield {"input_ids": draw_tokens(2, 23), **packing_marks(rows)}


def assert_trains_as_one_rank(single, parallel, mesh, is_sharded, **options):
    for batch in batches():
        labels = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
        labels[:, :8] = -100
        single.zero_grad(), parallel.zero_grad()
        want, got = (model(**batch, labels=labels, **options) for model in (single, parallel))
        want.loss.backward(), got.loss.backward()
        piece = want.logits.tensor_split(mesh.size(), 1)[mesh.get_local_rank()]
        assert_within(got.logits, piece, LIMIT)
        assert_within(summed(got.loss.detach(), mesh) / mesh.size(), want.loss, LIMIT)
        for (name, exact), mine in zip(
            single.named_parameters(), parallel.parameters(), strict=True
        ):
            if exact.grad is not None:
                mean = whole(mine.grad) if is_sharded else summed(mine.grad, mesh) / mesh.size()
                assert_within(mean, exact.grad, GRADIENT_LIMIT, name=name)


@pytest.mark.parametrize(
    ("family", "size", "heads"),
    [
        ("qwen3_5", 2, (4, 2)),
        ("qwen3_5", 4, (8, 2)),  # each KV head goes to two ranks
        ("qwen3_next", 4, (6, 2)),  # to three, and the ranks have unequal shares
        ("olmo_hybrid", 4, (6, 6)),
        ("qwen3_5_moe", 2, (4, 1)),
        ("multimodal", 2, (4, 2)),
    ],
    ids=str,
)
@on_ranks
def test_every_family_and_kind_of_batch(family, size, heads):
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads"), heads, strict=True))
    single, mesh = patch(stock_model(family, **sizes).train()), line(size)
    parallel = parallelize_module(copy.deepcopy(single), mesh, ContextParallel())
    assert_trains_as_one_rank(single, parallel, mesh, False)


@pytest.mark.parametrize("size", [2, 4])
@on_ranks
def test_with_fsdp_checkpointing_and_a_trainer_s_count_of_labels(size):
    single, mesh = patch(stock_model("qwen3_5").train()), line(size)
    parallel = parallelize_module(copy.deepcopy(single), mesh, ContextParallel())
    parallel.gradient_checkpointing_enable()
    for module in (*parallel.model.layers, parallel):
        fully_shard(module, mesh=mesh)
    assert_trains_as_one_rank(single, parallel, mesh, True, num_items_in_batch=77)


@on_ranks
def test_with_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    single, mesh = peft.get_peft_model(patch(stock_model("qwen3_5").train()), config), line(2)
    parallel = parallelize_module(copy.deepcopy(single), mesh, ContextParallel())
    assert_trains_as_one_rank(single, parallel, mesh, False)


@on_ranks
def test_what_would_take_a_piece_for_the_whole_is_refused():
    from gdn_ops.adapters.transformers import unpatch

    def parallel(model):
        return parallelize_module(model, line(4), ContextParallel())

    model, ids = parallel(patch(stock_model("qwen3_5"))), draw_tokens(1, 8)
    classifier = transformers.Qwen3_5TextForSequenceClassification
    for message, call in {
        "use_cache must be False": lambda: model(ids, use_cache=True),
        "output_attentions must be False": lambda: model(ids, output_attentions=True),
        "with a 2-D attention_mask": lambda: model(ids, torch.ones(1, 1, 8, 8).tril().bool()),
        "each of the 4 ranks needs a token, got 3": lambda: model(ids[:, :3]),
        "generate needs whole sequences": lambda: model.generate(ids, use_cache=False),
        "already ContextParallel": lambda: parallel(model),
        "must stay patched": lambda: unpatch(model),
        "attention patched": lambda: parallel(patch(stock_model("qwen3_5"), parts=["mixers"])),
        "at most 2 ranks": lambda: parallel(patch(stock_model("qwen3_5", num_attention_heads=2))),
        "would see a piece as the whole": lambda: parallel(
            patch(classifier(transformers.Qwen3_5TextConfig(**TINY)))
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
