"""vLLM's own layers and metadata builder on the CPU, with our plugin loaded by its entry point."""

import importlib
import sys
from unittest import mock

import pytest
import torch

from benchmarks.engines import vllm_layer
from tests.adapters.engines.benchmarked import assert_times_our_ops_without_index_work
from tests.adapters.engines.installation import logged, switched_on
from tests.adapters.engines.mixers import check_against, new_model
from tests.adapters.engines.schedule import (
    DRAFT_EVENTS,
    DRAFT_SEED,
    DRAFTS,
    EVENTS,
    SEEDS,
    draw_schedule,
)
from tests.adapters.transformers_models import ops_called

pytestmark = pytest.mark.slow
PLATFORM = {"vllm.platform_plugins": {"host": "tests.adapters.engines.vllm_platform:find"}}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with switched_on("vllm", folder, PLATFORM):
        driver = importlib.import_module("tests.adapters.engines.vllm_driver")
        with driver.one_process(folder):
            yield driver


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "qwen4_exp", "olmo_hybrid"])
@pytest.mark.parametrize(
    "seed, ranks, state_dtype",
    [(SEEDS[0], 1, "float32"), (SEEDS[1], 2, "float32"), (SEEDS[2], 1, "bfloat16")],
)
def test_a_random_schedule(vllm, family, seed, ranks, state_dtype, tmp_path):
    model, mixers = new_model(family)
    config = vllm.new_config(model, tmp_path, mamba_ssm_cache_dtype=state_dtype)
    runner, schedule = vllm.Runner(config, mixers, ranks), draw_schedule(seed)
    assert schedule.events == EVENTS
    assert runner.pools[1].dtype == getattr(torch, state_dtype)
    assert not any(pool.is_contiguous() for pool in runner.pools)
    check_against(mixers, runner, schedule, state_dtype)


@pytest.mark.parametrize(
    "family, ranks, state_dtype",
    [
        ("qwen3_next", 1, "float32"),
        ("qwen3_5", 2, "float32"),
        ("qwen4_exp", 1, "bfloat16"),
        ("olmo_hybrid", 1, "float32"),
    ],
)
def test_a_random_schedule_with_drafts(vllm, family, ranks, state_dtype, tmp_path):
    model, mixers = new_model(family)
    config = vllm.new_config(model, tmp_path, drafts=True, mamba_ssm_cache_dtype=state_dtype)
    runner = vllm.Runner(config, mixers, ranks)
    schedule = draw_schedule(DRAFT_SEED, drafts="ragged")
    assert schedule.events == EVENTS | DRAFT_EVENTS["ragged"]
    check_against(mixers, runner, schedule, state_dtype)


def test_drafts_do_not_reach_vllms_fused_kernel(vllm, tmp_path):
    config = vllm.new_config(new_model("qwen3_5")[0], tmp_path, drafts=True)
    with mock.patch.object(vllm.QWEN, "_fused_gdn_decode_unsupported_reason", return_value=None):
        assert not vllm.new_layer(config).enable_fused_gdn_spec_decode
        draft_too_many(config, None)
        assert vllm.new_layer(config, 1).enable_fused_gdn_spec_decode


@pytest.mark.parametrize("drafts", [None, "ragged"])
def test_without_the_prefix_cache(vllm, drafts, tmp_path):
    model, mixers = new_model("qwen3_next")
    runner = vllm.Runner(
        vllm.new_config(model, tmp_path, drafts=drafts, enable_prefix_caching=False), mixers
    )
    assert runner.builder.checkpoint_alignment is None
    check_against(mixers, runner, draw_schedule(SEEDS[0], checkpoints=(), drafts=drafts))


@pytest.mark.parametrize("drafts, columns", [(None, 3), ("ragged", 2 + DRAFTS)])
def test_conv_states_with_the_channels_first(vllm, drafts, columns, tmp_path):
    model, mixers = new_model("qwen3_next")
    layout = "vllm.model_executor.layers.mamba.mamba_utils.get_conv_state_layout"
    with mock.patch(layout, return_value="DS"):
        runner = vllm.Runner(vllm.new_config(model, tmp_path, drafts=drafts), mixers)
        assert runner.pools[0].shape[1:] == (mixers[0].conv_dim, columns)
        check_against(mixers, runner, draw_schedule(SEEDS[0], drafts=drafts))


def test_the_profiling_run_calls_each_op_in_its_first_pass_only(vllm, tmp_path):
    config = vllm.new_config(new_model("qwen3_next")[0], tmp_path, torch.bfloat16)
    layer = vllm.new_layer(config)
    b, a = torch.zeros(2, 8, 4, dtype=torch.bfloat16)

    def profile():
        with torch.no_grad(), vllm.set_forward_context(None, config):
            layer._forward_core(a.new_zeros(8, layer.conv_dim), b, a, a.new_zeros(8, 4, 128))

    ops = {
        f"{op}_{x}" for op in ("causal_conv1d", "gated_delta_rule") for x in ("prefill", "update")
    }
    assert ops_called(profile) == ops
    assert ops_called(profile) == set()


def draft_too_many(config, monkeypatch):
    config.speculative_config.num_speculative_tokens = 64


def verify_adaptively(config, monkeypatch):
    config.speculative_config.enable_adaptive_verification = True


def replay_ssm(config, monkeypatch):
    config.cache_config.use_replayssm = True


def ask_for_batch_invariance(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")


def split_the_context(config, monkeypatch):
    config.parallel_config.decode_context_parallel_size = 2


def widen_the_conv(config, monkeypatch):
    config.model_config.hf_text_config.linear_conv_kernel_dim = 5


@pytest.mark.parametrize(
    "change, reason",
    [
        (draft_too_many, "num_speculative_tokens must be below 64, got 64"),
        (verify_adaptively, "adaptive verification is not supported"),
        (replay_ssm, "use_replayssm is not supported"),
        (ask_for_batch_invariance, "VLLM_BATCH_INVARIANT is not supported"),
        (split_the_context, "decode context parallelism is not supported"),
        (widen_the_conv, "the conv must have 2 to 4 taps, got 5"),
    ],
)
def test_it_says_once_what_it_leaves_to_vllm(vllm, change, reason, tmp_path, monkeypatch):
    drafts = change in (draft_too_many, verify_adaptively)
    config = vllm.new_config(new_model("qwen3_next")[0], tmp_path, drafts=drafts)
    change(config, monkeypatch)
    with logged("vllm") as lines:
        layer, _ = (vllm.new_layer(config, index) for index in range(2))
    assert lines == [f"gdn_ops leaves the GDN layers to the engine: {reason}"]
    assert layer.get_cache_checkpoint_alignment() == vllm.QWEN.get_cache_checkpoint_alignment(layer)
    with mock.patch.object(vllm.QWEN, "_forward_core") as theirs:
        layer._forward_core("mixed_qkv", "b", "a", "out")
    theirs.assert_called_once_with("mixed_qkv", "b", "a", "out")


def test_it_can_load_twice_and_yields_to_another_plugin(vllm):
    plugin = importlib.import_module("gdn_ops.adapters.engines.vllm_layers")
    name = vllm.QWEN.__name__
    with logged("vllm") as lines:
        plugin.register()
        with mock.patch.dict(plugin.op_registry_oot, {name: torch.nn.Identity}):
            plugin.register()
            assert plugin.op_registry_oot[name] is torch.nn.Identity
    assert lines == [f"gdn_ops leaves {name} to the engine: another plugin has replaced it"]


every_kda_layer = pytest.mark.parametrize("family", ["kimi_linear", "kimi_k3", "glm5_next"])


@pytest.fixture(scope="module")
def kda(vllm):
    """Switching the plugin on has loaded none of these models."""
    assert not {"vllm.models.kimi_k3", "vllm.models.glm5next"} & sys.modules.keys()
    return importlib.import_module("tests.adapters.engines.vllm_kda_driver")


@every_kda_layer
@pytest.mark.parametrize("drafts, ranks", [(None, 2), ("ragged", 1)])
def test_a_random_schedule_of_kda_layers(vllm, kda, family, drafts, ranks, tmp_path):
    config = vllm.new_config(new_model("qwen3_next")[0], tmp_path, drafts=drafts)
    mixers = kda.new_mixers(family)
    runner = kda.Runner(family, config, mixers, ranks)
    check_against(mixers, runner, draw_schedule(DRAFT_SEED if drafts else SEEDS[0], drafts=drafts))
    if family == "kimi_k3" and drafts:  # beside prefills or decodes, and in spans or not
        assert len(runner.mixtures) == 4


def test_glm_s_norm_is_applied_where_its_fused_decode_would_have(vllm, kda, tmp_path):
    mixers = kda.new_mixers("glm5_next")
    runner = kda.Runner("glm5_next", vllm.new_config(new_model("qwen3_next")[0], tmp_path), mixers)
    for layer in runner.layers:
        layer.kda_decode_backend = "flashinfer"
    check_against(mixers, runner, draw_schedule(SEEDS[0], requests=3))


@every_kda_layer
def test_a_kda_layer_that_we_cannot_serve_runs_vllms_code(vllm, kda, family, tmp_path):
    config = vllm.new_config(new_model("qwen3_next")[0], tmp_path)
    with logged("vllm") as lines:
        layer = kda.new_layer(family, config, conv_width=5)
        importlib.import_module("gdn_ops.adapters.engines.vllm_kda").register()
    reason = "the conv must have 2 to 4 taps, got 5"
    assert lines == [f"gdn_ops leaves the KDA layers to the engine: {reason}"]
    with mock.patch.object(kda.stock_class(family), "_forward") as theirs, torch.no_grad():
        layer(torch.zeros(3, layer.hidden_size))
    theirs.assert_called_once()


def test_the_benchmark_runs_the_plugin(vllm):
    assert_times_our_ops_without_index_work(vllm_layer.build)
