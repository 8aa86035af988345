"""A round of speculation and decoding as one compiled graph."""

import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._inductor.utils import run_and_get_code

import gdn_ops
from tests.core.step_support import make_decaying_step, make_round, run_round
from tests.every_op.calls import inductor_copies
from tests.harness.compare import assert_same_bits
from tests.harness.offline import compile_only

POOLS = ("conv_pool", "pool", "ring")


def make_layers(device):
    """Arguments whose pools are those of three layers."""
    arguments = make_round(device)
    return arguments | {name: torch.stack([arguments[name]] * 3) for name in POOLS}


def run_second_layer(**arguments):
    return run_round(**arguments | {name: arguments[name][1] for name in POOLS})


def test_one_graph_serves_every_batch_pool_size_and_draft_count():
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(run_round, backend=graphs, fullgraph=True, dynamic=True)
    for batch, slots, drafts in [(7, 9, 5), (257, 300, 8), (32, 32, 2)]:
        with compile_only(90):
            compiled(**make_round("meta", batch, slots, drafts))
    assert len(graphs.fw_graphs) == 1


def test_inductor_updates_views_taken_inside_the_graph():
    want = make_layers("cpu")
    got = {name: x.clone() for name, x in want.items()}
    compiled = torch.compile(run_second_layer, fullgraph=True, dynamic=True)
    results, (code,) = run_and_get_code(compiled, **got)
    assert_same_bits([results, got], [run_second_layer(**want), want])
    assert "cpp_fused" not in code


def test_inductor_copies_nothing_around_the_kernels():
    assert inductor_copies(run_second_layer, **make_layers("cpu"), backend="triton") == []


def test_each_compiled_call_rounds_anew_and_follows_the_seed():
    compiled = torch.compile(gdn_ops.decode_step, backend="aot_eager", fullgraph=True)
    arguments, pools = make_decaying_step("cpu", 2**-9), []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        arguments["pool"].fill_(1)
        compiled(**arguments, stochastic_rounding=True)
        pools.append(arguments["pool"].clone())
    assert torch.equal(pools[0], pools[2]) and not torch.equal(pools[0], pools[1])
