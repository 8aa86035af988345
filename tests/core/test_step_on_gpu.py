"""The step ops at a model's size: races, CUDA graphs, Inductor and 64-bit offsets."""

import pytest
import torch

import gdn_ops
from tests.core.step_support import Engine, make_decaying_step, make_round, run_round
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.cuda import capture, no_host_sync, no_new_kernels
from tests.harness.memory import needs_gpu_memory
from tests.harness.targets import TRITON, on

pytestmark = pytest.mark.gpu
MODEL = {"heads": (16, 32), "dims": (128, 128)}
both_layouts = pytest.mark.parametrize("layout", ["K", "V"])


def cloned(arguments):
    return {name: x.clone() for name, x in arguments.items()}


@on(TRITON)
@both_layouts
@pytest.mark.parametrize("dims", [(128, 128), (64, 64), (96, 192), (256, 256)])
def test_a_busy_card_agrees_with_fp64(target, dims, layout):
    """More programs than fit at once, so that some read what others have finished with."""
    slots = torch.randperm(12).tolist()
    engine = Engine(target, 8, heads=(16, 32), dims=dims, slots=12, layout=layout)
    engine.step(slots)
    engine.verify(slots, 8)
    engine.accept(slots, [slot % 9 for slot in slots])
    engine.defer(slots)
    engine.verify(slots, 3)
    engine.accept(slots, [slot % 4 for slot in slots])
    engine.flush(slots * 2)


@both_layouts
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16])
def test_a_graph_of_early_launches_equals_calls_made_one_at_a_time(layout, pool_dtype):
    arguments = make_round("cuda", 40, 48, layout=layout, pool_dtype=pool_dtype, **MODEL)
    graph, got = capture(lambda: [run_round(**arguments) for _ in range(2)])
    for _ in range(10):
        arguments["indices"].copy_(torch.randperm(52)[:40] - 4)
        arguments["accepted"].random_(5)
        arguments["qkv"].normal_()
        eager = cloned(arguments)
        graph.replay()
        want = []
        for _ in range(2):
            torch.cuda.synchronize()
            with no_host_sync():
                want.append(run_round(**eager))
        assert_same_bits([got, arguments], [want, eager])


def test_a_sequence_alone_gets_the_bits_that_it_gets_in_a_batch():
    batch = make_round("cuda", 64, 64, **MODEL)
    per_row = ("qkv", "z", "a", "b", "indices", "accepted")
    alone = cloned(batch) | {name: batch[name][37:38] for name in per_row}
    together = run_round(**batch)
    with no_new_kernels():
        assert_same_bits(run_round(**alone), [x[37:38] for x in together])
    assert_same_bits(alone["pool"][37], batch["pool"][37])


@pytest.mark.parametrize(("batch", "drafts"), [(1, 1), (5, 4)])
def test_inductor_equals_eager(batch, drafts):
    """Inductor makes a constant of every size and stride that is 1."""
    want = make_round("cuda", batch, batch, drafts, dtype=torch.float32, **MODEL)
    got = cloned(want)
    results = torch.compile(run_round, fullgraph=True)(**got)
    for compiled, eager in zip(results, run_round(**want), strict=True):
        assert_within(compiled, eager, 1e-4)
    assert_within(got["pool"], want["pool"], 1e-4)
    assert_same_bits(got["conv_pool"], want["conv_pool"])


@needs_gpu_memory(16)
def test_a_slot_past_32_bit_offsets():
    small = make_round("cuda", 1, 1, **MODEL)
    large = small | {"indices": small["indices"] + 4096}
    for name in ("conv_pool", "pool", "ring"):
        large[name] = small[name].new_zeros(4097, *small[name].shape[1:])
        large[name][4096] = small[name][0]
    assert_same_bits(run_round(**large), run_round(**small))
    assert_same_bits(large["pool"][4096], small["pool"][0])
    assert not large["pool"][:4096].any()


@pytest.mark.parametrize("compiled", [False, True])
def test_every_replay_rounds_anew_and_follows_the_seed(compiled):
    arguments, pools = make_decaying_step("cuda", 2**-9), []
    step = torch.compile(gdn_ops.decode_step, fullgraph=True) if compiled else gdn_ops.decode_step
    graph, _ = capture(lambda: step(**arguments, stochastic_rounding=True))
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        arguments["pool"].fill_(1)
        graph.replay()
        pools.append(arguments["pool"].clone())
    assert torch.equal(pools[0], pools[2]) and not torch.equal(pools[0], pools[1])
