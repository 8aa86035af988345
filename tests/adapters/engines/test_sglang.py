"""SGLang's own backend, pools and metadata on the CPU, with our plugin from its entry point."""

import importlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.engines import sglang_layer
from tests.adapters.engines.benchmarked import assert_times_our_ops_without_index_work
from tests.adapters.engines.installation import logged, switched_on
from tests.adapters.engines.mixers import check_against, new_model
from tests.adapters.engines.schedule import DRAFT_EVENTS, DRAFT_SEED, EVENTS, SEEDS, draw_schedule
from tests.adapters.transformers_models import ops_called

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    with switched_on("sglang", tmp_path_factory.mktemp("sglang")):
        yield importlib.import_module("tests.adapters.engines.sglang_driver")


def theirs(backend, method):
    return mock.patch.object(type(backend).__base__, method)


@pytest.mark.parametrize(
    "seed, graphs, state_dtype, envelopes",
    [
        (SEEDS[0], True, "float32", False),
        (SEEDS[1], False, "float32", True),
        (SEEDS[2], True, "bfloat16", True),
    ],
)
def test_a_random_schedule(sglang, seed, graphs, state_dtype, envelopes):
    _, mixers = new_model("qwen3_5")
    schedule = draw_schedule(seed, checkpoints=("prefill", "decode"))
    assert schedule.events == EVENTS
    options = {"state_dtype": getattr(torch, state_dtype), "mamba_envelope_layout": envelopes}
    with sglang.server():
        runner = sglang.Runner(mixers, graphs, **options)
        assert [pool.is_contiguous() for pool in runner.pools] == [not envelopes] * 4
        check_against(mixers, runner, schedule, state_dtype)


@pytest.mark.parametrize(
    "drafts, graphs, state_dtype, stable_rows",
    [
        ("chains", True, "float32", False),
        ("chains", False, "bfloat16", True),
        ("trees", True, "float32", True),
        ("trees", False, "float32", False),
    ],
)
def test_a_random_schedule_with_drafts(sglang, drafts, graphs, state_dtype, stable_rows):
    """With `stable_rows`, as under pipeline parallelism, a request keeps its row of the scratch."""
    _, mixers = new_model("qwen3_5")
    schedule = draw_schedule(DRAFT_SEED, checkpoints=("prefill", "decode"), drafts=drafts)
    assert schedule.events == EVENTS | DRAFT_EVENTS[drafts]
    options, rows = sglang.speculation(drafts), "sglang.srt.layers.attention.linear.utils"
    with (
        sglang.server(**options),
        mock.patch(f"{rows}.pp_spec_stable_rows_enabled", return_value=stable_rows),
        logged("sglang") as lines,
    ):
        runner = sglang.Runner(mixers, graphs, state_dtype=getattr(torch, state_dtype), **options)
        windows = runner.backend.state_layer_cache(0).intermediate_conv_window[0]
        assert windows.is_contiguous() == (drafts == "trees")
        check_against(mixers, runner, schedule, state_dtype)
    assert not lines


@pytest.mark.parametrize("drafts", [None, "trees"])
def test_it_warms_up_each_op_and_keeps_extends_out_of_sglangs_graphs(sglang, drafts):
    _, mixers = new_model("qwen3_5")
    steps = ("prefill", "update", "verify") if drafts else ("prefill", "update")
    ops = {f"{op}_{x}" for op in ("causal_conv1d", "gated_delta_rule") for x in steps}
    options = sglang.speculation(drafts) if drafts else {}
    with sglang.server(**options):
        backend, layer = sglang.new_backend(mixers, **options), sglang.new_layer(mixers[0], 0)
        assert ops_called(lambda: backend.prewarm_flashinfer_extend(layer)) == ops
        with theirs(backend, "supports_prefill_graph_extend"):
            assert backend.supports_prefill_graph_extend() is False


def score_items(backend, batch):
    backend.mis_metadata = "items"


def extend_the_draft_model(backend, batch):
    batch.forward_mode = type(batch.forward_mode).DRAFT_EXTEND_V2


def verify_raggedly(backend, batch):
    batch.ragged_verify_layout = "layout"


def spread_the_scratch(backend, batch):
    """As unified memory does."""
    cache = backend.state_pool.mamba_cache
    object.__setattr__(cache, "intermediate_ssm", cache.intermediate_ssm[:, ::2])


VERIFYING = "the verification of drafts to the engine:"


@pytest.mark.parametrize(
    "change, options, line",
    [
        (score_items, {}, "multi-item scoring to the engine: it is not supported"),
        (
            extend_the_draft_model,
            {},
            "DRAFT_EXTEND_V2 batches to the engine: that mode is not supported",
        ),
        (verify_raggedly, {}, "ragged verification to the engine: it is not supported"),
        (spread_the_scratch, {}, f"{VERIFYING} the states in its scratch are not evenly spaced"),
        (
            None,
            {"enable_linear_lossless_verify": True},
            f"{VERIFYING} its scratch does not hold whole states",
        ),
        (
            None,
            {"speculative_num_draft_tokens": 65},
            f"{VERIFYING} a chain must have at most 64 tokens, got 65",
        ),
    ],
)
def test_it_says_once_which_batches_it_leaves_to_sglang(sglang, change, options, line):
    _, mixers = new_model("qwen3_5")
    with sglang.server(), logged("sglang") as lines:
        backend = sglang.new_backend(mixers, **sglang.speculation("chains") | options)
        batch = SimpleNamespace(
            forward_mode=sglang.ForwardMode.TARGET_VERIFY, ragged_verify_layout=None
        )
        if change:
            change(backend, batch)
        with theirs(backend, "forward_extend") as extend:
            for layer in ("first", "second"):
                assert (
                    backend.forward_extend(layer, batch, "qkv", "a", "b", c=1)
                    is extend.return_value
                )
                extend.assert_called_with(layer, batch, "qkv", "a", "b", c=1)
    assert lines == [f"gdn_ops leaves {line}"]


@pytest.mark.parametrize(
    "arguments, options, reason",
    [
        ({}, {"enable_linear_replayssm": True}, "ReplaySSM"),
        (
            {},
            {"enable_linear_replayssm_spec": True, "speculative_num_draft_tokens": 4},
            "ReplaySSM",
        ),
        ({"enable_deterministic_inference": True}, {}, "--enable-deterministic-inference"),
        ({"enable_torch_compile": True}, {}, "--enable-torch-compile"),
        ({}, {"config": SimpleNamespace(gdn_round_beta_to_input_dtype=True)}, "this model rounds"),
    ],
)
def test_it_says_once_why_it_leaves_everything_to_sglang(sglang, arguments, options, reason):
    _, mixers = new_model("qwen3_5")
    with sglang.server(**arguments), logged("sglang") as lines:
        backend, _ = (sglang.new_backend(mixers, **options) for _ in range(2))
    (line,) = lines
    assert line.startswith(f"gdn_ops leaves the GDN layers to the engine: {reason}")
    call = ("layer", "batch", "qkv", "a", "b")
    for method, given in [
        ("forward_decode", call),
        ("forward_extend", call),
        ("prewarm_flashinfer_extend", ["model"]),
        ("supports_prefill_graph_extend", []),
    ]:
        with theirs(backend, method) as original:
            assert getattr(backend, method)(*given) is original.return_value
        original.assert_called_once_with(*given)


def test_the_benchmark_runs_the_plugin(sglang):
    assert_times_our_ops_without_index_work(sglang_layer.build)
