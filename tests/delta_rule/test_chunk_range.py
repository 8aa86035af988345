"""fp16 tokens beside an fp32 state that fp16 cannot hold."""

import pytest
import torch

from tests.delta_rule.chunk_support import in_fp64, make_chunk, make_probe, run
from tests.delta_rule.prefill_support import assert_prefill_is_right, make_delta_rule
from tests.harness.compare import assert_within
from tests.harness.targets import CUTE, SLOWLY_EMULATED, card_of, on

MORE_TARGETS = [SLOWLY_EMULATED, CUTE]


@pytest.mark.parametrize("large", [1e5, -1e8])
def test_a_large_row_that_no_token_reads_stays(target, large):
    probe = make_probe(target.device, (0, 70), dtype=torch.float16, heads=(1, 1))
    probe["initial_state"][:, :, 5] = large
    output, state = run(target, probe)
    assert_within(output, in_fp64(**probe)[0], 2e-3)
    assert (output[0, -1] == 1).all() and (state[:, :, 5] == large).all()


def test_a_large_state_that_tokens_read_and_overwrite(target):
    arguments = make_chunk(target.device, (1, 100), None, (1, 1), dtype=torch.float16)
    arguments["initial_state"][..., :50] *= 1e5
    arguments["scale"] = 0.01
    for got, want in zip(run(target, arguments), in_fp64(**arguments), strict=True):
        assert_within(got[..., :50], want[..., :50], 2e-3)
        assert_within(got[..., 50:], want[..., 50:], 2e-3)


def test_a_prefill_stores_it_at_each_checkpoint(target):
    routing = {"indices": [0], "start_positions": [0], "checkpoints": [[0, 20, 1]]}
    options = {"heads": (1, 1), "dims": (128, 128), "dtype": torch.float16}
    arguments = make_delta_rule(target.device, (1, 90), routing, 2, **options) | {"scale": 0.01}
    arguments["pool"] *= 1e5
    assert_prefill_is_right(arguments, target.backend)


@on(CUTE, SLOWLY_EMULATED)
def test_segments_hand_it_on(target):
    probe = make_probe(target.device, (0, 4096), dtype=torch.float16, heads=(1, 1))
    probe["initial_state"][:, :, 5] = 1e5
    with card_of(3):
        output, state = run(target, probe)
    assert (output[0, 20:] == 1).all()
    assert_within(state[:, :, 5], probe["initial_state"][:, :, 5], 4e-5)
