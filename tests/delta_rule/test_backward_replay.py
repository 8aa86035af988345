"""The Hopper backward is replayed, with the same results and in no more memory."""

from unittest import mock

import pytest
import torch

import gdn_ops
from gdn_ops._runtime import replay
from tests.delta_rule.chunk_support import (
    differentiate,
    draw_cotangents,
    make_channel_chunk,
    make_chunk,
)
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_same_bits
from tests.harness.cuda import capture

backward = torch.ops.gdn._chunk_gated_delta_rule_backward
SHAPES = [{}, {"rows": (1, 1100), "edges": (0, 3, 1100), "fused": True}]
BY_CHANNEL = {"rows": (1, 1100), "edges": (0, 3, 1100), "gate": "softplus"}


def draw(device, **options):
    make = make_channel_chunk if "gate" in options else make_chunk
    arguments = make(device, **options) | {"backend": "cute"}
    return draw_cotangents(arguments), arguments


@pytest.mark.parametrize("options", SHAPES)
def test_what_follows_the_scan_takes_the_scan_s_scratch(options):
    with logged_launches() as log:
        cotangents, arguments = draw("cpu", **options)
        log.call(backward, *cotangents, **arguments)
        was_replay, _, (launches, _) = log.call(backward, *cotangents, **arguments)
    assert was_replay
    used = [{x[0] for x in launch.arguments if type(x) is tuple} for launch in launches]
    gates = {x[0] for x in launches[4].arguments[9:11]}  # d_g and d_beta
    assert len(used) == 5 + ("fused" in options)
    assert set.union(*used[3:5]) - gates <= set.union(*used[:3])


def test_with_per_channel_gates_the_gradients_take_the_records_room():
    with logged_launches() as log:
        cotangents, arguments = draw("cpu", **BY_CHANNEL)
        log.call(backward, *cotangents, **arguments)
        was_replay, _, (launches, _) = log.call(backward, *cotangents, **arguments)
    used = [{x[0] for x in launch.arguments if type(x) is tuple} for launch in launches]
    scans, table, gradients, sums, _ = used
    assert was_replay and gradients <= scans | table | sums


def test_a_replay_repeats_aten_s_work_on_its_own_tensors():
    def run(launch):
        room = launch.empty(like, (8,), torch.int32)
        result = launch.empty(like, (2,))
        launch.release(room)
        scratch = launch.empty(like, (2,))
        launch.aten(lambda x: x.fill_(next(values)), scratch)
        launch.aten(torch.Tensor.copy_, result, scratch)
        return result

    like, values = torch.zeros(1), iter([1.0, 2.0])
    with logged_launches():
        first = replay.record("fill", (like,), run)
        recording, addresses, _ = replay.find("fill", (like,))
        assert (first.tolist(), recording.run(addresses).tolist()) == ([1, 1], [2, 2])
    assert len(recording.allocations) == 2


def test_aten_s_work_on_an_input_is_not_replayed():
    x = torch.ones(1)
    with logged_launches():
        replay.record("zero", (x,), lambda launch: launch.aten(torch.Tensor.zero_, x))
        assert replay.find("zero", (x,)) is None


def measure(cotangents, arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = backward(*cotangents, **arguments)
    return results, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def two_calls(options):
    """Of one layout, but with other values and other sequences."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    moved = {"edges": (0, 700, 1090)} if "edges" in options else {}
    first, second = draw("cuda", **options), draw("cuda", **options | moved)
    second[1]["k"][:] = second[1]["k"][:, :1].clone()  # a repeated key uses the later scratch
    return first, second


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*SHAPES, BY_CHANNEL])
def test_autograd_s_thread_replays_on_the_forward_s_stream(options):
    def step(cotangents, arguments):
        return differentiate(gdn_ops.chunk_gated_delta_rule, arguments, cotangents)

    first, second = two_calls(options)
    with mock.patch.object(replay, "DEVICE_TYPES", ()):
        want = step(*second)
    step(*first)
    with mock.patch.object(replay, "record", side_effect=AssertionError):
        graph, got = capture(lambda: step(*second))
    graph.replay()
    assert_same_bits(list(got.values()), list(want.values()))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*SHAPES, BY_CHANNEL])
def test_a_replay_has_the_bits_and_the_peak_memory_of_a_call_without_one(options):
    first, second = two_calls(options)
    with mock.patch.object(replay, "DEVICE_TYPES", ()):
        want, peak = measure(*second)
    measure(*first)
    with mock.patch.object(replay, "record", side_effect=AssertionError):
        got, replay_peak = measure(*second)
    assert_same_bits(got, want)
    assert replay_peak <= peak
