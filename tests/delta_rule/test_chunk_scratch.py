"""Sequences that bring no state cost no scratch of a state's size."""

import pytest
import torch

from gdn_ops.delta_rule.arguments import DeltaRule, DeltaRuleBackward
from gdn_ops.delta_rule.ops import backward_op, chunked_op
from tests.delta_rule.chunk_support import (
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    make_channel_chunk,
    make_chunk,
)
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_within
from tests.harness.targets import CUTE, INTERPRETER, SLOWLY_EMULATED, TRITON, on

EDGES = (3, 3, 132, 133, 133, 197, 320, 320)


@on(INTERPRETER, SLOWLY_EMULATED, TRITON, CUTE)
@pytest.mark.parametrize(
    ("has_initial", "has_d_final"),
    [(False, False), *(pytest.param(x, not x, marks=pytest.mark.slow) for x in (False, True))],
)
def test_gradients_without_a_state_at_either_end(target, has_initial, has_d_final):
    dims = (128, 128) if target.backend == "cute" else (32, 80)
    arguments = make_chunk(target.device, (1, 320), EDGES, (1, 2), dims, rates=(1e-3, 0.02))
    d_output, d_final = draw_cotangents(arguments)
    if not has_initial:
        arguments["initial_state"] = None
    cotangents = d_output, d_final if has_d_final else None
    got = everything(target, arguments, cotangents)
    for name, want in everything_in_fp64(arguments, cotangents).items():
        assert_within(got[name], want, 1.2e-2, head_axis(name), name)


@pytest.mark.parametrize("backend", ["triton", "cute"])
def test_an_empty_sequence_costs_a_fraction_of_a_state(backend):
    def allocated(empty):
        edges = (0, *[1024] * (1 + empty))
        arguments = make_chunk("cpu", (1, 1024), None, (1, 1)) | {"backend": backend}
        arguments |= {"initial_state": None, "output_final_state": False}
        call = DeltaRule(**arguments | {"cu_seqlens": torch.tensor(edges)})
        with logged_launches() as log:
            log.call(backward_op, DeltaRuleBackward(call.v, None, call))
        return sum(x.nbytes for x in log.allocations)

    assert allocated(1000) - allocated(0) < 1000 * (128 * 128 * 4) / 8


def padded_channel_call(empty):
    arguments = make_channel_chunk("cpu", rows=(1, 1024), heads=(1, 1))
    arguments |= {"initial_state": None, "output_final_state": False}
    return DeltaRule(**arguments | {"cu_seqlens": torch.tensor((0, *[1024] * (1 + empty)))})


def test_the_hopper_forward_keeps_per_channel_records_for_at_most_two_sequences_an_sm():
    def allocated(empty):
        with logged_launches() as log:
            log.call(chunked_op, padded_channel_call(empty))
        assert [x.kernel[0].__name__ for x in log.entries] == ["compile_channels"]
        return sum(x.nbytes for x in log.allocations)

    assert allocated(2 * 132 + 1000) - allocated(2 * 132) < 1000 * 256


def test_the_per_channel_backward_keeps_no_state_for_an_empty_sequence():
    def allocated(empty):
        call = padded_channel_call(empty)
        with logged_launches() as log:
            log.call(backward_op, DeltaRuleBackward(call.v, None, call))
        return sum(x.nbytes for x in log.allocations)

    assert allocated(2000) - allocated(1000) < 1000 * 40 * 1024  # one chunk's matrices
