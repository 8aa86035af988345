"""A patched model under transformers' own tensor parallelism equals the stock one on one rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.adapters.transformers_models import (
    assert_generates_alike,
    assert_same_results,
    draw_tokens,
    left_padded,
    logits_and_gradients,
    one_by_one,
    ops_called,
    packing_marks,
    patch,
    stock_model,
    transformers,
)
from tests.distributed.ranks import Ranks, on_ranks


@pytest.fixture(scope="module")
def ranks():
    started = Ranks(2)
    yield started
    started.stop()


def whole(results):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in results.items()}


@pytest.mark.parametrize("family", ["qwen3_5", "olmo_hybrid"])
@on_ranks
def test_training_and_generation(family, tmp_path):
    stock = stock_model(family)
    stock.save_pretrained(tmp_path)  # only the first rank writes
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=2)
    patched = patch(type(stock).from_pretrained(tmp_path, distributed_config=config))
    weight = patched.model.layers[1].self_attn.q_proj.weight
    assert 2 * weight.to_local().numel() == weight.numel()

    rows, ids = [[2, 7], [5, 4]], draw_tokens(2, 9)
    got = whole(logits_and_gradients(patched, input_ids=ids, **packing_marks(rows)))
    assert_same_results(got, logits_and_gradients(stock, one_by_one(stock, rows), input_ids=ids))
    prompt = left_padded([9, 4])
    assert_generates_alike(patched, stock, **prompt)
    with torch.no_grad():
        ops = ops_called(lambda: patched.generate(**prompt, max_new_tokens=2))
    assert {"decode_step", "gqa_attention", "rms_norm"} <= ops
