"""What the first release saved still loads, and still means the same."""

from pathlib import Path

import torch

from tests.harness.compare import assert_within
from tests.nn.support import expected_layer, integers, make_layer, tokens_for

FIXTURES = Path(__file__).parents[1] / "fixtures"
LIMIT = 1e-5


def saved_layer():
    layer, saved = make_layer(), torch.load(FIXTURES / "state_dicts.pt")
    layer.load_state_dict(saved["layer"])
    return layer, saved


def test_a_saved_layer_continues_a_saved_pool():
    layer, saved = saved_layer()
    pool, x = layer.new_pool(3), tokens_for(layer, 1, 5)
    pool.load_state_dict(saved["pool"])
    want, _, _ = expected_layer(layer, torch.cat([saved["slot 1 saw"], x], 1))
    assert_within(layer.prefill(x, pool, integers([1])), want[:, -5:], LIMIT, per=1)


def test_a_saved_program_runs_at_other_sizes():
    layer, _ = saved_layer()  # the program holds the same weights
    program = torch.export.load(FIXTURES / "program.pt2").module()
    x, step, edges = tokens_for(layer, 1, 80), tokens_for(layer, 3, 1), [0, 70, 71, 80]
    pool, slots = layer.new_pool(7), integers([6, 0, 3])
    trained, prefilled, decoded = program(x, integers(edges), pool, slots, step)

    whole = (
        torch.cat(pair)[None] for pair in zip(x[0].tensor_split(edges[1:-1]), step, strict=True)
    )
    outputs, _, states = zip(*(expected_layer(layer, x) for x in whole), strict=True)
    for y in (trained, prefilled):
        assert_within(y, torch.cat([y[:, :-1] for y in outputs], 1), LIMIT, per=1)
    assert_within(decoded, torch.cat([y[:, -1:] for y in outputs]), LIMIT, per=0)
    assert_within(pool.recurrent[slots], torch.cat(states), LIMIT, per=0)
