"""Our half of the plugins, on the engines' layouts and metadata, with decode steps in graphs."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gdn_ops
from gdn_ops.adapters.engines import sglang_step, step
from tests.adapters.engines.replicas import SglangReplica, Sizes, VllmReplica, links_of, pad_rows
from tests.adapters.engines.schedule import (
    DRAFT_EVENTS,
    DRAFT_SEED,
    EVENTS,
    SEEDS,
    VOCABULARY,
    Batch,
    Drafts,
    Piece,
    Schedule,
    draw_schedule,
    play,
)
from tests.harness import cuda
from tests.harness.offline import wanted_kernels
from tests.harness.targets import INTERPRETER, SLOWLY_EMULATED, on

BF16, FP32 = torch.bfloat16, torch.float32
LIMITS = {BF16: 1e-2, FP32: 4e-5}
SMALL = Sizes(1, 2, 16, 32)
REPLICAS = {"vllm": VllmReplica, "sglang": SglangReplica}
# Slot 5 caches the first 64 tokens, from which the second request starts.
SHORT = Schedule(
    tokens=[[n % 7 for n in range(70)], [n % 7 for n in range(64)] + [9, 8, 9, 8], [5, 6]],
    batches=[
        Batch([], [Piece(0, 0, 66, 3, True, (64, 5))], []),
        Batch([(5, 1)], [Piece(0, 66, 67, 3, False), Piece(1, 64, 66, 1, True)], [5]),
        Batch([], [Piece(1, 66, 67, 1, False), Piece(2, 0, 1, 5, True)], []),
        Batch([], [Piece(0, 67, 68, 3, False), Piece(1, 67, 68, 1, False)], [1]),
        Batch([], [Piece(2, 1, 2, 5, False)], []),
    ],
    events=set(),
)
CHAIN, TREE = [-1, 0, 1, 2, 3], [-1, 0, 0, 1, 2]


def drafting(request, start, slot, *drafts):
    return Piece(request, start, start + len(drafts[0]), slot, False, drafts=Drafts(*drafts))


def short_with_drafts(kind):
    """Token 9 is always rejected. Only vLLM's drafts may be fewer, and share a step."""
    prompts = [Piece(0, 0, 2, 3, True), Piece(1, 0, 1, 1, True)]
    if kind == "ragged":
        steps = [
            [prompts[0]],
            [prompts[1], drafting(0, 2, 3, [2, 3, 4, 9], CHAIN[:4], 2)],
            [drafting(0, 5, 3, [5, 6], CHAIN[:2], 1, 3), Piece(1, 1, 2, 1, False)],
            [drafting(1, 2, 1, [6, 9, 9, 9, 9], CHAIN, 0), drafting(0, 7, 3, [7], [-1], 0, 2)],
        ]
    else:
        first = ([2, 3, 4, 9, 9], CHAIN, 2) if kind == "chains" else ([2, 9, 3, 9, 4], TREE, 4)
        steps = [
            prompts,
            [drafting(0, 2, 3, *first), drafting(1, 1, 1, [5, 9, 9, 9, 9], first[1], 0)],
        ]
        steps.append([Piece(0, 5, 6, 3, False), Piece(1, 2, 3, 1, False)])
    return Schedule([list(range(8)), [4, 5, 6]], [Batch([], x, []) for x in steps], set())


MODELS = [
    pytest.param(Sizes(2, 4, 128, 128), (BF16, FP32), 1.0, id="qwen"),
    pytest.param(Sizes(1, 3, 128, 128), (BF16, BF16), 1.0, id="qwen-bf16-states"),
    pytest.param(Sizes(3, 3, 96, 192), (BF16, FP32), 2.0, id="olmo"),
]
SPECULATION = [("vllm", "ragged"), ("sglang", "chains"), ("sglang", "trees")]
each_mode = pytest.mark.parametrize(
    "engine, drafts", [("vllm", None), ("sglang", None), *SPECULATION]
)


def no_graph(call):
    call()
    return call


def fx_graph(call):
    """Like a CUDA graph, it repeats the recorded ops on the same tensors, and none of Python."""
    call()
    return make_fx(call)()


def cuda_graph(call):
    graph, result = cuda.capture(call)

    def replay():
        graph.replay()
        return result

    return replay


def choose_backend(backend, monkeypatch):
    """The plugins leave the choice to the ops."""
    for name in ("gated_delta_rule_prefill", "gated_delta_rule_update", "gated_delta_rule_verify"):
        monkeypatch.setattr(
            gdn_ops, name, functools.partial(getattr(gdn_ops, name), backend=backend)
        )


def check(replica, schedule):
    play(
        schedule, replica, replica.new_embeddings(VOCABULARY), replica.oracle, LIMITS[replica.dtype]
    )


def short_schedule(drafts):
    return short_with_drafts(drafts) if drafts else SHORT


def random_schedule(drafts):
    schedule = draw_schedule(DRAFT_SEED if drafts else SEEDS[0], drafts=drafts)
    assert schedule.events == EVENTS | DRAFT_EVENTS[drafts] - {"drafts tracked"}
    return schedule


def check_in_graphs(engine, drafts, sizes, dtypes, device, beta_scale):
    """No step may wait for the GPU."""
    on_gpu = device == "cuda"
    capture = cuda_graph if on_gpu else fx_graph
    replica = REPLICAS[engine](sizes, *dtypes, device, capture, beta_scale, drafts)
    replica.warm_up()
    if on_gpu:
        replica.forward = cuda.no_host_sync()(replica.forward)
    check(replica, random_schedule(drafts))
    assert len(replica.graphs) >= (3 if drafts else 2)


def warm_up(replica):
    for pool in replica.pools:
        pool.fill_(1)
    replica.warm_up()
    assert all((pool == 1).all() for pool in replica.pools)


@each_mode
def test_a_short_schedule_after_a_warm_up_that_changes_no_state(engine, drafts):
    replica = REPLICAS[engine](SMALL, FP32, FP32, "cpu", no_graph, drafts=drafts)
    warm_up(replica)
    check(replica, short_schedule(drafts))


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 7])
def test_the_parents_of_every_tree(count):
    trees = [[-1, *parents] for parents in itertools.product(*map(range, range(1, count)))]
    links = torch.tensor([links_of(Drafts([], parents, 0)) for parents in trees])
    assert sglang_step.parents_of(*links.unbind(1)).tolist() == trees


@each_mode
def test_index_work_is_done_once_a_pass(engine, drafts):
    replica = REPLICAS[engine](SMALL, FP32, FP32, "cpu", no_graph, drafts=drafts)
    piece = drafting(0, 2, 1, [0] * 5, CHAIN, 0) if drafts else Piece(0, 2, 3, 1, False)
    with mock.patch.object(step.torch, "threshold", wraps=torch.threshold) as mapping:
        replica.step([Piece(0, 0, 2, 1, True)], replica.new_embeddings(2))
        assert mapping.call_count == 1
        replica.step([piece], replica.new_embeddings(piece.length))
        assert mapping.call_count == 3  # one metadata object served the warm-up and the step


@pytest.mark.slow
@each_mode
@on(INTERPRETER, SLOWLY_EMULATED)
def test_the_kernels_read_the_layouts(engine, drafts, target, monkeypatch):
    choose_backend("auto" if target.backend == "cute" else target.backend, monkeypatch)
    replica = REPLICAS[engine](Sizes(1, 2, 128, 128), BF16, FP32, "cpu", no_graph, drafts=drafts)
    check(replica, short_schedule(drafts))


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("sizes, dtypes, beta_scale", MODELS)
def test_a_random_schedule_in_fx_graphs(engine, drafts, sizes, dtypes, beta_scale):
    check_in_graphs(engine, drafts, sizes, dtypes, "cpu", beta_scale)


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("sizes, dtypes, beta_scale", MODELS)
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_random_schedule_in_cuda_graphs(
    engine, drafts, sizes, dtypes, beta_scale, backend, monkeypatch
):
    choose_backend(backend, monkeypatch)
    check_in_graphs(engine, drafts, sizes, dtypes, "cuda", beta_scale)


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("dim", [64, 128])  # the second takes the Hopper prefill
def test_warm_up_on_scratch_pools_asks_for_every_kernel(engine, drafts, dim, monkeypatch):
    """vLLM has no pages yet when it warms up. Triton's compilations are only recorded."""
    monkeypatch.setattr("gdn_ops.delta_rule.chunked.sm90.forward.launch._launch_scan", mock.Mock())
    replica = REPLICAS[engine](Sizes(4, 8, dim, dim), BF16, FP32, "cpu", no_graph, drafts=drafts)
    core, x = replica.cores[0], replica.new_embeddings(512)
    scratch = core._replace(conv_pool=core.conv_pool[:2].clone(), pool=core.pool[:2].clone())
    replica.replay = lambda metadata, x, tokens: replica.forward(metadata, pad_rows(x, tokens))
    with wanted_kernels() as warmed, mock.patch.object(replica, "cores", [scratch]):
        replica.warm_up()
    with wanted_kernels() as used:
        for batch in random_schedule(drafts).batches:
            replica.step(batch.pieces, x[: sum(piece.length for piece in batch.pieces)])
    assert len(used) > 3 and not used - warmed


@pytest.mark.gpu
@each_mode
def test_no_step_compiles_a_kernel_after_warm_up(engine, drafts):
    replica = REPLICAS[engine](Sizes(2, 4, 128, 128), BF16, FP32, "cuda", no_graph, drafts=drafts)
    warm_up(replica)
    with cuda.no_new_kernels():
        check(replica, random_schedule(drafts))
