"""What release 0.1.0 saved still loads, and gives what that release gave."""

import copy
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from gdn_ops import accept_drafts, flush_ring, nn
from tests.harness.compare import assert_same_bits, assert_within

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2**-8}

PREFILL = {"causal_conv1d_prefill", "gated_delta_rule_prefill", "gated_rms_norm"}
ATTENTION = {"rms_norm", "gqa_attention"}
PROGRAMS = {
    "forward": {"gated_delta_core"},
    "forward_decomposed": {"causal_conv1d", "chunk_gated_delta_rule", "gated_rms_norm"},
    "prefill": PREFILL,
    "prefill_ring": PREFILL | {"flush_ring"},
    "decode": {"causal_conv1d_update", "gated_delta_rule_update", "gated_rms_norm"},
    "decode_fused": {"decode_step"},
    "decode_deferred": {"deferred_decode_step"},
    "verify": {"verify_drafts"},
    "accept": {"accept_drafts"},
    "flush": {"flush_ring"},
    "attention": ATTENTION,
    "attention_prefill": ATTENTION | {"_scatter_slots"},
    "attention_decode": ATTENTION | {"_scatter_slots"},
    "other_ops": {
        "chunk_gate_cumsum",
        "l2norm",
        "layer_norm",
        "recompute_w_u",
        "recurrent_gated_delta_rule",
        "wy_inverse",
    },
}
MODULES = {
    "GatedDeltaNet": lambda: nn.GatedDeltaNet(8, 1, 2, key_head_dim=16, value_head_dim=16),
    "GatedAttention": lambda: nn.GatedAttention(8, 2, 1, head_dim=16),
    "L2Norm": nn.L2Norm,
    "GatedRMSNorm": lambda: nn.GatedRMSNorm(8),
    "LayerNorm": lambda: nn.LayerNorm(8),
    "RMSNorm": lambda: nn.RMSNorm(8, zero_centered_weight=True),
}


def assert_same_values(got, want):
    for mine, saved in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert mine.dtype == saved.dtype
        if saved.is_floating_point():
            assert_within(mine, saved, LIMITS[saved.dtype], per=0)
        else:
            assert_same_bits(mine, saved)


def meaning_of(argument):
    """A ring's bytes are more than floats, so compare the states that they lead to."""
    if not isinstance(argument, nn.RingPool):
        return argument
    pools = (argument.conv, argument.recurrent, argument.ring)
    slots = torch.arange(len(argument.ring))
    drafts = accept_drafts(*pools, slots, torch.full_like(slots, 8))
    flush_ring(*pools)
    return drafts, argument.conv, argument.recurrent


def ops_in(program):
    targets = (node.target for part in program.graph_module.modules() for node in part.graph.nodes)
    return {op.__name__.split(".")[0] for op in targets if getattr(op, "namespace", "") == "gdn"}


@pytest.fixture
def saved():
    return torch.load(FORMAT_1 / "state_dicts.pt")


def loaded(name, saved):
    module = MODULES[name]()
    module.load_state_dict(saved[name]["state"])
    return module


def test_no_saved_program_goes_untested():
    assert {path.stem for path in FORMAT_1.glob("*.pt2")} == PROGRAMS.keys()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_saved_program_runs_at_other_sizes(name):
    program = torch.export.load(FORMAT_1 / f"{name}.pt2")
    assert ops_in(program) == PROGRAMS[name]
    call, module = torch.load(FORMAT_1 / "calls.pt")[name], program.module()
    torch.manual_seed(0)  # for stochastic rounding
    assert_same_values(module(*call["arguments"]), call["result"])
    for got, want in zip(call["arguments"], call["afterwards"], strict=True):
        assert_same_values(meaning_of(got), meaning_of(want))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_loads_its_state_dict(name, saved):
    assert_same_values(loaded(name, saved)(*saved[name]["arguments"]), saved[name]["result"])


def test_attention_that_was_pickled_whole_lacks_only_options_with_defaults(saved):
    layer, stored = loaded("GatedAttention", saved), saved["GatedAttention"]
    del layer.norm_per_head, layer.output_gate
    assert_same_values(layer(*stored["arguments"]), stored["result"])


@pytest.mark.parametrize("ring_size", [None, 2])
@pytest.mark.parametrize("name", ["StatePool", "RingPool"])
def test_either_pool_continues_from_the_state_dict_of_either(name, ring_size, saved):
    layer, (x, slots) = loaded("GatedDeltaNet", saved), saved[name]["arguments"]
    pool = layer.new_pool(2, ring_size=ring_size)
    pool.load_state_dict(saved[name]["state"])
    assert_same_values(layer.prefill(x, pool, slots), saved[name]["result"])


@pytest.mark.parametrize("name", ["StatePool", "RingPool"])
def test_a_pool_that_was_saved_whole_continues(name, saved):
    layer, (x, slots) = loaded("GatedDeltaNet", saved), saved[name]["arguments"]
    pool, state = saved[name]["whole"], saved[name]["state"]
    has_pending_tokens = not torch.equal(tree_leaves(pool)[1], state["recurrent"])
    assert has_pending_tokens == (name == "RingPool")
    assert_same_values(copy.deepcopy(pool).state_dict(), state)
    assert_same_values(layer.prefill(x, pool, slots), saved[name]["result"])


def test_a_saved_kv_cache_continues(saved):
    x, cos, sin, slots, starts = saved["KVCache"]["arguments"]
    y = loaded("GatedAttention", saved).decode(
        x, cos, sin, saved["KVCache"]["whole"], slots, starts
    )
    assert_same_values(y, saved["KVCache"]["result"])
