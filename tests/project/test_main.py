import sys

import pytest
import torch

from gdn_ops import __main__ as program


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_without_a_gpu_it_runs_small_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gdn_ops"])
    torch._dynamo.utils.counters.clear()
    program.main()
    report, progress = capsys.readouterr()
    lines = {name: text.strip() for name, text in (x.split(":", 1) for x in report.splitlines())}
    assert "no GPU" in lines["Device"]
    assert lines["Backends"].endswith("prefill reference, decode reference")
    assert lines["Graph breaks"] == "0, in 2 compiled graphs"
    assert "Relative error" in lines and "tokens/s" in lines["Prefill"] + lines["Decode"]
    assert "Compiling" in progress


def test_a_backend_that_cannot_run_is_a_usage_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gdn_ops", "--backend", "triton"])
    with pytest.raises(SystemExit):
        program.main()
    assert "needs CUDA tensors" in capsys.readouterr().err
