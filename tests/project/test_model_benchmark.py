"""The model benchmark's steps, on a tiny model on the CPU."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks import model
from benchmarks.row import OURS
from gdn_ops.adapters.transformers import report
from tests.adapters.transformers_models import TINY
from tests.harness.compare import assert_within


@pytest.mark.parametrize("mode", ["", " compiled"])
@pytest.mark.parametrize("row", [x for x in model.TASKS if "stock" in model.contenders_of(x)])
def test_patched_and_stock_do_the_same_work(row, mode, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    counters.clear()
    results = []
    for contender in (OURS + mode, "stock"):
        torch.manual_seed(0)
        step = model.TASKS[row](model.Setup(contender, TINY, tokens=9, device="cpu"))
        results.append(torch.stack([step(), step()]))
    assert_within(*results, 2e-2)
    assert counters["stats"]["unique_graphs"] == (2 if mode else 0)


@pytest.mark.parametrize("samples", [1, 4])
def test_our_attention_and_sdpa_do_the_same_work(samples):
    losses = []
    for contender in (OURS, model.WITH_SDPA):
        torch.manual_seed(0)
        setup = model.Setup(contender, TINY, tokens=4, device="cpu")
        assert bool(report(setup.new_model()).attention) == (contender == OURS)
        step = model.train_on_one_row(setup, samples)
        losses.append(torch.stack([step(), step()]))
    assert_within(*losses, 2e-3)


def test_every_contender_runs_every_task_once():
    pairs = [(job.contender, row) for job in model.plan([], ["*"]) for row in job.rows]
    assert sorted(pairs) == sorted(
        (x, row) for row in model.TASKS for x in model.contenders_of(row)
    )
    assert [job.contender for job in model.plan(["train"], ["fla*"])] == ["fla", "fla compiled"]
