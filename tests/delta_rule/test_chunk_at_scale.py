"""The chunked delta rule at sizes that only a GPU can run."""

from unittest import mock

import pytest
import torch

from gdn_ops.delta_rule.chunked import plan
from tests.delta_rule.chunk_support import (
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    make_chunk,
    make_probe,
    run,
)
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.cuda import capture
from tests.harness.memory import needs_gpu_memory
from tests.harness.targets import CUTE, TRITON, on

pytestmark = on(TRITON, CUTE)
QWEN = (16, 32)


@needs_gpu_memory(40)
@pytest.mark.parametrize("tma", [True, False])
def test_a_full_card_matches_fp64_with_equal_bits_on_a_rerun(target, tma):
    arguments = make_chunk("cuda", (1, 700), (0, 333, 400, 401, 529, 700), QWEN, fused=True)
    cotangents = draw_cotangents(arguments)
    with mock.patch.object(plan, "_lacks_scratch", lambda _: not tma):
        got = everything(target, arguments, cotangents)
        for _ in range(3):
            assert_same_bits(everything(target, arguments, cotangents), got)
    for name, want in everything_in_fp64(arguments, cotangents).items():
        limit = 2e-2 if name in ("g", "A_log", "dt_bias") else 1e-2
        assert_within(got[name], want, limit, head_axis(name), name)


@needs_gpu_memory(60)
def test_offsets_past_two_to_the_31(target):
    length, samples = 32768, 17
    dims = (128 if target.backend == "cute" else 64, 128)
    alone = make_chunk("cuda", (1, length), (0, length), (4, 32), dims, fused=True)
    d_output, d_final = draw_cotangents(alone)
    alone["batch_invariant"] = True
    want = everything(target, alone, (d_output, d_final))
    tiled = {x: torch.cat([alone[x]] * samples, 1) for x in ("q", "k", "v", "g", "beta")}
    tiled["initial_state"] = alone["initial_state"].repeat(samples, 1, 1, 1)
    tiled["cu_seqlens"] = torch.arange(samples + 1, device="cuda").int() * length
    cotangents = (d_output.repeat(1, samples, 1, 1), d_final.repeat(samples, 1, 1, 1))
    got = everything(target, alone | tiled, cotangents)
    for name in ("o", "q", "k", "v", "g", "beta"):
        assert_same_bits(got[name][:, -length:], want[name])
    assert_same_bits(got["state"][-1:], want["state"])


@needs_gpu_memory(20)
def test_more_programs_than_a_short_grid_axis_holds(target):
    output, _ = run(target, make_probe("cuda", tuple(range(0, 4101, 2)), heads=QWEN))
    assert (output[:, 0::2] == 0.5).all() and (output[:, 1::2] == 0.75).all()


def test_history_outlasts_a_long_sequence(target):
    probe = make_probe("cuda", (0, 32768), beta=0.0)
    probe["initial_state"][:, :, 0] = 2.0**14
    probe["g"][:, 16320:16384] = -0.17
    output, state = run(target, probe)
    assert (state[:, :, 0] - 0.3085).abs().max() < 1e-4
    assert (output[:, 16384:].float() - 0.3085).abs().max() < 2e-3


def test_runs_are_found_beyond_one_look_ahead(target):
    """The scan looks for the end of a run 512 chunks at a time."""
    tokens = 64 * 1100
    probe = make_probe("cuda", (0, tokens), beta=0.0)
    probe["beta"][:, 64 * 520 : 64 * 1050 + 1] = 2.0
    output, state = run(target, probe)
    steps = (torch.arange(tokens, device="cuda") + 1 - 64 * 520).clamp(0, 64 * 530 + 1)
    assert (output == 2 * (steps % 2)[:, None, None]).all() and (state[:, :, 0] == 2).all()


def test_a_graph_replay_reads_new_edges(target):
    probe = make_probe("cuda", (0, 64, 256), beta=2.0)
    graph, (output, _) = capture(lambda: run(target, probe))
    probe["cu_seqlens"][1] = 201
    graph.replay()
    assert output[0, :, 0, 0].tolist() == [2, 0] * 100 + [2] + [2, 0] * 27 + [2]
