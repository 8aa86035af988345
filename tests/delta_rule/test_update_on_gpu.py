"""The pooled update as a server runs it: compiled, in CUDA graphs, back to back, from cold."""

import dataclasses
import functools
import os
import subprocess
import sys

import pytest
import torch

import gdn_ops
from tests.delta_rule.recurrent_cases import CASES
from tests.delta_rule.recurrent_support import assert_update_is_right, make_update, whole_memory
from tests.every_op.pool_views import VIEWS, assert_view_is_updated_in_place
from tests.harness.compare import assert_same_bits

pytestmark = pytest.mark.gpu
both_kernels = pytest.mark.parametrize("backend", ["triton", "cute"])
update = gdn_ops.gated_delta_rule_update


@pytest.mark.parametrize("view", VIEWS)
def test_inductor_lets_cute_update_a_view_taken_inside_the_graph(view):
    case = next(case for case in CASES if case.op == "gated_delta_rule_update")
    case = dataclasses.replace(case, make=lambda device: make_update(device) | {"backend": "cute"})
    assert_view_is_updated_in_place(case, view, "cuda")


@both_kernels
def test_compiled_update_reads_slices_of_an_intermediate(backend):
    def step(projection, buffer, A_log, dt_bias, indices):
        q, k, v, a, b, _ = (projection + 1).split([32, 32, 96, 2, 2, 4], -1)
        q, k, v = q.unflatten(-1, (1, 32)), k.unflatten(-1, (1, 32)), v.unflatten(-1, (2, 48))
        return update(q, k, v, a, b, A_log, dt_bias, buffer[1].mT, indices, backend=backend)

    arguments = make_update("cuda")
    small = [arguments[name] for name in ("A_log", "dt_bias", "indices")]
    projection = torch.randn(1, 3, 168, dtype=torch.bfloat16, device="cuda")
    want = torch.randn(3, 5, 2, 48, 32, device="cuda")
    got = want.clone()
    o = torch.compile(step, fullgraph=True, dynamic=True)(projection, got, *small)
    torch.testing.assert_close([o, got], [step(projection, want, *small), want])


def test_auto_falls_back_to_triton_for_a_misaligned_pool():
    arguments = make_update("cuda", slots=6)
    pool = arguments["pool"][:5]
    assert_update_is_right(update, arguments | {"pool": pool})
    arguments["pool"] = whole_memory(pool).as_strided(pool.shape, pool.stride(), 1)
    assert_update_is_right(update, arguments)
    with pytest.raises(ValueError, match="starts on a 16-byte boundary"):
        update(**arguments, backend="cute")


@both_kernels
def test_a_graph_replays_with_new_indices_and_boundaries(backend):
    arguments = make_update("cuda", (1, 6), edges=(0, 1, 2, 3))
    update(**arguments, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = update(**arguments, backend=backend)

    def replay(**_):
        graph.replay()
        return o

    for indices, edges in [((4, 1, 0), (0, 1, 3, 6)), ((-1, 2, 1), (1, 2, 4, 4))]:
        arguments["indices"].copy_(torch.tensor(indices))
        arguments["cu_seqlens"].copy_(torch.tensor(edges))
        assert_update_is_right(replay, arguments)


@pytest.mark.parametrize("batch", [1, 40])
def test_overlapping_launches_see_what_the_previous_one_wrote(batch):
    """CuTe blocks start before the previous kernel ends. Here each needs its output and state."""
    arguments = make_update("cuda", (batch, 1), range(batch), (16, 32), (128, 128), batch)
    start = arguments["pool"].clone()

    def chain(between):
        arguments["pool"].copy_(start)
        v = arguments["v"]
        for _ in range(30):
            v = update(**arguments | {"v": v}, scale=1.0, backend="cute")
            between()
        return v, arguments["pool"].clone()

    want = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    graph.replay()
    assert_same_bits(got, want)


@both_kernels
def test_the_update_runs_on_the_current_stream(backend):
    arguments = make_update("cuda")
    step = functools.partial(update, backend=backend)
    want = step(**arguments | {"pool": arguments["pool"].clone()})
    late = torch.zeros_like(arguments["v"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        got = step(**arguments | {"v": late.copy_(arguments["v"])})
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@both_kernels
def test_every_repeat_of_a_call_is_right(backend):
    """The first call is dispatched, the second recalled, and the third passes a guard."""
    for _ in range(3):
        assert_update_is_right(functools.partial(update, backend=backend), make_update("cuda"))


def test_a_repeated_call_still_counts_as_a_write_and_is_seen_by_modes():
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    arguments, seen = make_update("cuda"), []
    update(**arguments)
    version = arguments["pool"]._version
    update(**arguments)
    assert arguments["pool"]._version > version
    with Recorder():
        update(**arguments)
    assert seen == [torch.ops.gdn.gated_delta_rule_update.default]


FIRST_CALL = """
import sys, torch, cutlass.cute, gdn_ops
from tests.delta_rule.recurrent_support import assert_update_is_right, make_update

if sys.argv[1] == "warm":
    cutlass.cute.compile = None

def update(**arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    o = gdn_ops.gated_delta_rule_update(**arguments, backend="cute")
    assert torch.cuda.max_memory_allocated() - before < arguments["pool"].nbytes // 10
    return o

assert_update_is_right(update, make_update("cuda", slots=50))
"""


def test_a_first_call_steps_once_and_a_second_process_compiles_nothing(tmp_path, pytestconfig):
    for cache in ("cold", "warm"):
        subprocess.run(
            [sys.executable, "-c", FIRST_CALL, cache],
            env=os.environ | {"GDN_OPS_CACHE_DIR": str(tmp_path)},
            cwd=pytestconfig.rootpath,
            check=True,
        )
