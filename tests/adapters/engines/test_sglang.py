"""SGLang's own backend, pools and metadata on the CPU, with our plugin from its entry point."""

import importlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.adapters.engines.installation import logged, switched_on
from tests.adapters.engines.mixers import check_against, new_model
from tests.adapters.engines.schedule import EVENTS, SEEDS, Piece, draw_schedule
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


def test_it_warms_up_each_op_and_keeps_extends_out_of_sglangs_graphs(sglang):
    _, mixers = new_model("qwen3_5")
    ops = {
        f"{op}_{x}" for op in ("causal_conv1d", "gated_delta_rule") for x in ("prefill", "update")
    }
    with sglang.server():
        backend, layer = sglang.new_backend(mixers), sglang.new_layer(mixers[0], 0)
        assert ops_called(lambda: backend.prewarm_flashinfer_extend(layer)) == ops
        with theirs(backend, "supports_prefill_graph_extend"):
            assert backend.supports_prefill_graph_extend() is False


@pytest.mark.parametrize(
    "mode, scoring, line",
    [
        ("TARGET_VERIFY", None, "TARGET_VERIFY batches to the engine: that mode is not supported"),
        ("EXTEND", "items", "multi-item scoring to the engine: it is not supported"),
    ],
)
def test_it_says_once_which_batches_it_leaves_to_sglang(sglang, mode, scoring, line):
    _, mixers = new_model("qwen3_5")
    with sglang.server(), logged("sglang") as lines:
        runner = sglang.Runner(mixers, graphs=False, speculative_num_draft_tokens=4)
        batch, backend = runner.new_batch([Piece(0, 9, 13, 1, True)]), runner.backend
        batch.forward_mode, backend.mis_metadata = sglang.ForwardMode[mode], scoring
        with theirs(backend, "forward_extend") as extend:
            for layer in runner.layers:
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
