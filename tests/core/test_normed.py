"""The gated norm in the Hopper scan's epilogue, and the kernel for the rows that it leaves."""

from unittest import mock

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

from gdn_ops import gated_delta_core, gated_delta_rule_prefill, gated_rms_norm
from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops._runtime.replay import UNRECORDED
from gdn_ops.core import leftovers_triton as leftovers
from gdn_ops.delta_rule.chunked.sm90.forward.launch import OutputNorm
from tests.core.support import core_in_fp64, make_core
from tests.delta_rule.prefill_support import make_delta_rule
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.emulator import emulate
from tests.harness.offline import compile_only, instructions, resources
from tests.harness.targets import CUTE, SLOWLY_EMULATED, card_of, on
from tests.nn.support import NARROW, make_layer, requests


def assert_within_a_bit(got, want):
    """Two norms of the same rows may round an entry to either side, but seldom do."""
    torch.testing.assert_close(got, want, rtol=torch.finfo(want.dtype).eps, atol=1e-7)
    assert (got != want).float().mean() < 0.01


def make(device, rows, edges, heads=(1, 2), dtype=torch.bfloat16):
    return make_core(device, rows, edges, heads, (128, 128), dtype) | {"backend": "cute"}


def assert_like_the_stages(arguments, sm_count):
    """`batch_invariant` keeps the stages apart, and changes nothing else at these lengths."""
    with card_of(sm_count):
        y, *states = gated_delta_core(**arguments)
        staged, *staged_states = gated_delta_core(**arguments, batch_invariant=True)
    assert_within_a_bit(y, staged)
    assert_same_bits(states, staged_states)
    assert_within(y, core_in_fp64(**arguments)[0], 1.2e-2)
    return y


@on(SLOWLY_EMULATED, CUTE)
def test_whole_and_halved_sequences_in_one_batch(target):
    """With 4 SMs the longest runs in halves. No NaN outside the sequences is read."""
    arguments = make(target.device, (1, 280), (2, 70, 70, 75, 270), (1, 1))
    want = assert_like_the_stages(arguments, 4)
    for name in ("qkv", "z"):
        arguments[name][:, [0, 1, *range(70, 75), *range(270, 280)]] = torch.nan
    with card_of(4):
        y = gated_delta_core(**arguments)[0]
    others = [*range(70), *range(75, 280)]
    assert_same_bits(y[:, others], want[:, others])


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("sm_count", [1, 16])
def test_fp16_with_a_sigmoid_an_odd_gate_and_split_chunks(target, sm_count):
    arguments = make(target.device, (2, 500), None, dtype=torch.half)
    arguments["qkv"][0, 60:200], arguments["b"][0, 60:200] = arguments["qkv"][0, 0].clone(), 4.0
    arguments["z"] = torch.nn.functional.pad(arguments["z"] * 8, (1, 0))[..., 1:]
    arguments["norm_weight"] = arguments["norm_weight"].float()
    options = {"gate_activation": "sigmoid", "norm_eps": 1e-2, "beta_scale": 2.0}
    assert_like_the_stages(arguments | options, sm_count)


@on(SLOWLY_EMULATED, CUTE)
def test_segments(target):
    arguments = make(target.device, (1, 64 * 64 + 10), None, (1, 1))
    with card_of(4):
        results = gated_delta_core(**arguments)
    for got, want in zip(results, core_in_fp64(**arguments), strict=True):
        assert_within(got, want, 1.2e-2)


@on(SLOWLY_EMULATED)
def test_the_consumers_may_run_in_any_order(target):
    arguments = make("cpu", (1, 330), (0, 190, 195, 330), (1, 1))
    want = assert_like_the_stages(arguments, 1)
    for seed in range(1, 12):
        with emulate(seed), card_of(1):
            assert_same_bits(gated_delta_core(**arguments)[0], want)


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("sm_count", [2, 24])
def test_a_prefill_with_checkpoints_and_stepped_sequences(target, sm_count):
    rule = make_delta_rule(target.device, heads=(1, 3), dims=(128, 128)) | {"backend": "cute"}
    gate, weight, pool = torch.randn_like(rule["v"]), rule["v"][0, 0, 0] + 1, rule["pool"].clone()
    with card_of(sm_count):
        y = torch.ops.gdn._normed_prefill(gate.flatten(-2), weight, 1e-6, "silu", **rule)
        o = gated_delta_rule_prefill(**rule | {"pool": pool})
    assert_within_a_bit(y, gated_rms_norm(o, gate, weight, eps=1e-6))
    assert_same_bits(rule["pool"], pool)


def traced_ops(function, *arguments, **named):
    graphs = AotEagerAndRecordGraphs()
    with compile_only(90):
        torch.compile(function, backend=graphs, fullgraph=True, dynamic=True)(*arguments, **named)
    (graph,) = graphs.fw_graphs
    return graph.code


@pytest.mark.parametrize("trained", [None, "z", "norm_weight"])
def test_only_a_core_without_gradients_is_fused(trained):
    arguments = make("meta", (1, 70), (0, 3, 70))
    if trained is not None:
        arguments[trained] = arguments[trained].clone().requires_grad_()
    assert ("_normed_delta_rule" in traced_ops(gated_delta_core, **arguments)) == (trained is None)


@pytest.mark.parametrize(
    "change", [None, "hook", pytest.param("batch_invariant", marks=pytest.mark.slow)]
)
def test_a_compiled_prefill_is_fused_unless_the_layer_forbids_it(change):
    layer = make_layer("meta", torch.bfloat16, NARROW, batch_invariant=change == "batch_invariant")
    if change == "hook":
        layer.norm.register_forward_hook(lambda module, inputs, y: 2 * y)
    with mock.patch.object(type(layer), "_rule_backend", lambda self, x: "cute"):
        ops = traced_ops(layer.prefill, *requests(layer, "prefill", 70, 3, 5))
    assert ("_normed_prefill" in ops) == (change is None)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_the_leftovers_kernel_fits_its_grid_on_the_card(is_pooled):
    output, table = torch.empty(1, 9, 32, 128).bfloat16(), torch.empty(8, 4, dtype=torch.int32)
    norm = OutputNorm(output[0].flatten(1), output[0, 0, 0], table, 1e-6, True)
    with (
        compile_only(90) as kernels,
        mock.patch.object(leftovers, "pdl_options", lambda _: {"PDL": True, "launch_pdl": True}),
    ):
        steps = table if is_pooled else None
        leftovers.launch_norm_leftovers(output, norm, steps, KNOWN_GPUS[90], UNRECORDED)
    (kernel,) = kernels
    used, opcodes = resources(kernel), instructions(kernel)
    assert used.stack == 0 and used.registers * 128 * leftovers.PROGRAMS_PER_SM <= 2**16
    assert {"LDG.E.128", "STG.E.128", "ACQBULK"} <= set(opcodes)
    assert not any(".U16" in opcode for opcode in opcodes if opcode.startswith(("LDG", "STG")))
