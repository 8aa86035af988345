"""The model benchmark's steps, on a tiny model on the CPU."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks import model
from benchmarks.row import OURS
from tests.adapters.transformers_models import TINY
from tests.harness.compare import assert_within


@pytest.mark.parametrize("mode", ["", " compiled"])
@pytest.mark.parametrize("row", model.TASKS)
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


def test_every_contender_runs_every_task_once():
    pairs = [(job.contender, row) for job in model.plan([], ["*"]) for row in job.rows]
    assert sorted(pairs) == sorted((name, row) for name in model.CONTENDERS for row in model.TASKS)
    assert [job.contender for job in model.plan(["train"], ["fla*"])] == ["fla", "fla compiled"]
