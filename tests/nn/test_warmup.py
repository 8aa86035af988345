"""After `warmup` no call needs a new kernel. Compilation is only recorded, to keep this quick."""

import threading
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

import gdn_ops
from gdn_ops.nn import KimiDeltaAttention
from tests.every_op.launches import logged_launches
from tests.harness.offline import wanted_kernels
from tests.nn.support import (
    every_serving_call,
    every_training_call,
    integers,
    make_layer,
    tokens_for,
)

POOLS = {
    "plain": {},
    "bf16": {"state_dtype": torch.bfloat16, "k_contiguous": True},
    "bf16 ring": {"state_dtype": torch.bfloat16, "ring_size": 8},
}


def assert_nothing_compiles_after(warm_up, calls):
    with wanted_kernels() as warmed:
        warm_up()
    with wanted_kernels() as used:
        for call in calls:
            call()
    assert len(used) > 5 and not used - warmed


@pytest.mark.parametrize("options", POOLS.values(), ids=POOLS)
def test_serving(options):
    layer = make_layer()
    assert_nothing_compiles_after(
        lambda: gdn_ops.warmup(layer, layer.new_pool(1, **options), progress=False),
        every_serving_call(layer, options),
    )


def test_training_under_autocast():
    layer = make_layer()
    with torch.autocast("cpu", torch.bfloat16):
        calls = every_training_call(layer)
        assert_nothing_compiles_after(lambda: gdn_ops.warmup(layer, progress=False), calls)


def test_per_channel_training_on_hopper_with_many_short_sequences():
    layer = make_layer(dtype=torch.bfloat16, sizes=(16, 1, 1, 128, 128), cls=KimiDeltaAttention)
    with logged_launches() as log:
        gdn_ops.warmup(layer, index_dtypes=[torch.int32], workers=1, progress=False)
        warmed, log.entries = {x.kernel for x in log.entries}, []
        layer(tokens_for(layer, 200, 4)).sum().backward()
        layer(tokens_for(layer, 1, 600), integers(range(0, 601, 3))).sum().backward()
    assert len(used := {x.kernel for x in log.entries}) > 10 and not used - warmed


def test_it_shows_progress_uses_threads_and_changes_nothing(capsys):
    layer, threads = make_layer(), set()
    layer.out_proj.register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    with torch.inference_mode():
        pool = layer.new_pool(2, state_dtype=torch.bfloat16, ring_size=1)
        saved = [x.normal_().clone() for x in pool.state_dict().values()]
    random_state = torch.get_rng_state()
    for given in (pool, None):
        gdn_ops.warmup(layer, given, workers=2)
    assert "100%" in capsys.readouterr().err and len(threads) > 1
    assert all(map(torch.equal, (pool.conv, pool.recurrent), saved))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_the_caller_asks_triton_again_for_what_the_threads_may_have_overwritten():
    layer, asked = make_layer(), {True: set(), False: set()}
    with logged_launches():
        logged = JITFunction.run

        def run(kernel, *args, **kwargs):
            asked[threading.current_thread() is threading.main_thread()].add(kernel.fn.__name__)
            return logged(kernel, *args, **kwargs)

        with mock.patch.object(JITFunction, "run", run):
            gdn_ops.warmup(layer, layer.new_pool(2, ring_size=8), workers=1, progress=False)
    assert "_accept_kernel" in asked[False] <= asked[True]


def test_a_call_that_fails_is_raised():
    with pytest.raises(ValueError, match="backend 'triton' needs CUDA tensors"):
        gdn_ops.warmup(make_layer(backend="triton"), progress=False)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("layer", None, TypeError),
        ("pool", torch.zeros(1), TypeError),
        ("index_dtypes", torch.int32, TypeError),
        ("index_dtypes", [torch.int8], ValueError),
        ("workers", 0, ValueError),
    ],
)
def test_bad_arguments(name, value, error):
    with pytest.raises(error, match=rf"^{name} must .*got"):
        gdn_ops.warmup(**{"layer": make_layer(), name: value})


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("olmo_hybrid", marks=pytest.mark.slow)])
def test_a_patched_model(family):
    from tests.adapters.transformers_models import left_padded, packing_marks, patch, stock_model

    model = patch(stock_model(family).bfloat16())
    gdn_ops.warmup(model, progress=False)
    patch(model, parts=["mixers", "norms"], backend="triton")  # attention's backward needs a GPU
    with wanted_kernels() as warmed:
        gdn_ops.warmup(model, progress=False, workers=2)
    assert all(parameter.grad is None for parameter in model.parameters())
    padded, marks = left_padded([70, 3, 17]), packing_marks([[1, 60, 9]])
    with wanted_kernels() as used:
        for batch in (padded, {"input_ids": padded["input_ids"][:1], **marks}):
            model(**batch, use_cache=False).logits.sum().backward()
        model.generate(**padded, max_new_tokens=3)
    assert len(used) > 10 and not used - warmed
    with pytest.raises(ValueError, match="pool and index_dtypes must be left out"):
        gdn_ops.warmup(model, index_dtypes=[torch.int32])
