"""Our half of the plugins, on the engines' layouts and metadata, with decode steps in graphs."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gdn_ops
from gdn_ops.adapters.engines import step
from tests.adapters.engines.replicas import SglangReplica, Sizes, VllmReplica, pad_rows
from tests.adapters.engines.schedule import (
    EVENTS,
    SEEDS,
    VOCABULARY,
    Batch,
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
MODELS = [
    pytest.param(Sizes(2, 4, 128, 128), (BF16, FP32), 1.0, id="qwen"),
    pytest.param(Sizes(1, 3, 128, 128), (BF16, BF16), 1.0, id="qwen-bf16-states"),
    pytest.param(Sizes(3, 3, 96, 192), (BF16, FP32), 2.0, id="olmo"),
]
each_engine = pytest.mark.parametrize("engine", REPLICAS)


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
    for name in ("gated_delta_rule_prefill", "gated_delta_rule_update"):
        monkeypatch.setattr(
            gdn_ops, name, functools.partial(getattr(gdn_ops, name), backend=backend)
        )


def check(replica, schedule):
    play(
        schedule, replica, replica.new_embeddings(VOCABULARY), replica.oracle, LIMITS[replica.dtype]
    )


def check_in_graphs(engine, sizes, dtypes, device, beta_scale):
    """No step may wait for the GPU."""
    schedule, on_gpu = draw_schedule(SEEDS[0]), device == "cuda"
    assert schedule.events == EVENTS
    capture = cuda_graph if on_gpu else fx_graph
    replica = REPLICAS[engine](sizes, *dtypes, device, capture, beta_scale)
    replica.cores[0].warm_up(*replica.inputs(replica.new_embeddings(128)))
    if on_gpu:
        replica.forward = cuda.no_host_sync()(replica.forward)
    check(replica, schedule)
    assert len(replica.graphs) == 2


def check_after_warm_up(engine, sizes, device, watch):
    replica = REPLICAS[engine](sizes, BF16, FP32, device, no_graph)
    for pool in replica.pools:
        pool.fill_(1)
    replica.cores[0].warm_up(*replica.inputs(replica.new_embeddings(128)))
    assert all((pool == 1).all() for pool in replica.pools)
    with watch():
        check(replica, draw_schedule(SEEDS[0]))


@each_engine
def test_a_prefix_hit_a_mixed_batch_and_padded_decodes(engine):
    check(REPLICAS[engine](SMALL, FP32, FP32, "cpu", no_graph), SHORT)


@each_engine
def test_index_work_is_done_once_a_pass(engine):
    replica = REPLICAS[engine](SMALL, FP32, FP32, "cpu", no_graph)
    with mock.patch.object(step.torch, "threshold", wraps=torch.threshold) as mapping:
        replica.step([Piece(0, 0, 2, 1, True)], replica.new_embeddings(2))
        assert mapping.call_count == 1
        replica.step([Piece(0, 2, 3, 1, False)], replica.new_embeddings(1))
        assert mapping.call_count == 3  # one metadata object served the warm-up and the step


@pytest.mark.slow
@each_engine
@on(INTERPRETER, SLOWLY_EMULATED)
def test_the_kernels_read_the_layouts(engine, target, monkeypatch):
    choose_backend("auto" if target.backend == "cute" else target.backend, monkeypatch)
    check(REPLICAS[engine](Sizes(1, 2, 128, 128), BF16, FP32, "cpu", no_graph), SHORT)


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize("sizes, dtypes, beta_scale", MODELS)
def test_a_random_schedule_in_fx_graphs(engine, sizes, dtypes, beta_scale):
    check_in_graphs(engine, sizes, dtypes, "cpu", beta_scale)


@pytest.mark.gpu
@each_engine
@pytest.mark.parametrize("sizes, dtypes, beta_scale", MODELS)
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_random_schedule_in_cuda_graphs(engine, sizes, dtypes, beta_scale, backend, monkeypatch):
    choose_backend(backend, monkeypatch)
    check_in_graphs(engine, sizes, dtypes, "cuda", beta_scale)


@pytest.mark.slow
@each_engine
def test_warm_up_changes_no_state(engine):
    check_after_warm_up(engine, SMALL, "cpu", contextlib.nullcontext)


@pytest.mark.slow
@each_engine
def test_warm_up_on_scratch_pools_asks_for_every_kernel(engine):
    """vLLM has no pages yet when it warms up. Triton's compilations are only recorded."""
    replica = REPLICAS[engine](Sizes(4, 8, 64, 64), BF16, FP32, "cpu", no_graph)
    core, x = replica.cores[0], replica.new_embeddings(512)
    scratch = core._replace(conv_pool=core.conv_pool[:2].clone(), pool=core.pool[:2].clone())
    replica.replay = lambda x, slots, run: run(pad_rows(x, len(slots)))
    with wanted_kernels() as warmed:
        scratch.warm_up(*replica.inputs(x))
    with wanted_kernels() as used:
        for batch in draw_schedule(SEEDS[0]).batches:
            replica.step(batch.pieces, x[: sum(piece.length for piece in batch.pieces)])
    assert len(used) > 3 and not used - warmed


@pytest.mark.gpu
@each_engine
def test_no_step_compiles_a_kernel_after_warm_up(engine):
    check_after_warm_up(engine, Sizes(4, 8, 128, 128), "cuda", cuda.no_new_kernels)
