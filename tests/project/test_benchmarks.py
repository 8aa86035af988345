"""The runner around the timer, with made-up workers: none of this needs a GPU."""

import os
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from benchmarks import worker
from benchmarks.__main__ import main
from benchmarks.autotuning import compiling_only
from benchmarks.inputs import Shape, draw_tokens, other_kinds, raw_gates
from benchmarks.results import Results
from benchmarks.row import OURS, Row
from benchmarks.runner import run_jobs
from benchmarks.suites import Job, all_rows, plan
from tests.delta_rule.oracle import log_decay
from tests.harness.offline import compile_only
from tests.project.workers import scripted_work


def test_every_row_has_a_contender_of_ours():
    assert all_rows() and all(OURS in row.contenders for row in all_rows().values())


def test_the_default_input_is_like_a_model_s():
    _, k, v, g, _ = draw_tokens(Shape(4, 8, (2048,)), "cpu")
    keys = k[0].float().transpose(0, 1)
    cosines = (keys @ keys.mT).mean((1, 2))
    torch.testing.assert_close(cosines, torch.linspace(0.3, 0.8, 4), rtol=0, atol=0.04)
    repeats = (k[0, 1:] == k[0, :-1]).flatten(1).all(1) & (v[0, 1:] == v[0, :-1]).flatten(1).all(1)
    assert 0.02 < repeats.float().mean() < 0.2
    assert (g.sum(1)[0] > -1).tolist() == [True, False, False, False] * 2


def test_a_recording_becomes_a_kind_of_input(tmp_path, monkeypatch):
    recorded = draw_tokens(Shape(1, 2, (6,)), "cpu")
    torch.save(recorded, tmp_path / "layer 2.pt")
    monkeypatch.setenv("GDN_OPS_RECORDINGS", str(tmp_path))
    shape = other_kinds(Shape(1, 2, (6, 2)))[-1]
    assert shape.name == "1/2 2 ragged layer 2"
    for got, want in zip(draw_tokens(shape, "cpu"), recorded, strict=True):
        assert torch.equal(got, torch.cat([want, want[:, :2]], 1))


def test_raw_gates_give_the_gates_back():
    *_, g, beta = draw_tokens(Shape(1, 4, (64,), "beta to 2"), "cpu")
    (a, b, A_log, dt_bias), beta_scale = raw_gates(g, beta)
    torch.testing.assert_close(log_decay(a, A_log, dt_bias), g.double(), rtol=4e-2, atol=0)
    torch.testing.assert_close(beta_scale * b.float().sigmoid(), beta, rtol=2e-2, atol=0)


def test_plan_filters_and_splits_slow_suites():
    names = {"prefill": ["16/32 a", "16/32 b", "2/8 a"], "norm": ["x a", "y a"]}
    names["train"] = ["16/32 a", "16/32 b", "16/32 a padded"]
    rows = [Row(s, n, 1, dict.fromkeys([OURS, "fla"])) for s in names for n in names[s]]
    assert plan(rows, [], [], ["gdn*"]) == [
        Job("prefill", OURS, ("16/32 a", "16/32 b")),
        Job("prefill", OURS, ("2/8 a",)),
        Job("norm", OURS, ("x a", "y a")),
        Job("train", OURS, ("16/32 a", "16/32 a padded")),
        Job("train", OURS, ("16/32 b",)),
    ]
    assert plan(rows, ["norm"], ["y*"], []) == [Job("norm", c, ("y a",)) for c in (OURS, "fla")]


def entries_of(*contenders, timeout):
    jobs = [Job("suite", name, ("a", "b")) for name in contenders]
    with mock.patch.dict(os.environ):
        return [entry for _, _, entry in run_jobs(jobs, 2, timeout, scripted_work)]


def test_a_worker_that_dies_fails_only_its_own_remaining_rows():
    crashed = {"failed": "its process ended with status 3"}
    entries = entries_of("crashes", "works", timeout=600)
    assert entries == [{"row": "a"}, crashed, {"row": "a"}, {"row": "b"}]


def test_a_worker_that_never_gets_warm_is_given_up():
    assert entries_of("hangs", timeout=0.1) == [{"failed": "still compiling after 0.1 s"}] * 2


def test_missing_and_failing_contenders_are_told_apart():
    row = Row(
        "suite", "row", 1, {"absent": lambda: __import__("no_such_peer"), "bad": lambda: 1 / 0}
    )
    assert worker.warm(row, "absent") == {"missing": "No module named 'no_such_peer'"}
    assert worker.warm(row, "bad") == {"failed": "ZeroDivisionError: division by zero"}


def test_partial_runs_merge_and_render(tmp_path, capsys):
    runs = {
        "first": {OURS: {"device_us": 9.0}, "fla": {"device_us": 6.0}, "old": {"device_us": 8.0}},
        "second": {
            OURS: {"device_us": 4.0, "extras": {"error": 0.0041}},
            "fla": {"missing": "No module named 'fla'"},
            "old": {"failed": "RuntimeError: no"},
            "new": {"missing": "No module named 'new'"},
        },
    }
    for run, entries in runs.items():
        results = Results.of_card(tmp_path, "NVIDIA H200")
        for contender, entry in entries.items():
            results.record(run, "decode", "batch 1", contender, entry)
    main(["--render", "--results", str(tmp_path)])
    lines = [line.split("|")[2:-1] for line in capsys.readouterr().out.splitlines() if "|" in line]
    assert [[cell.strip() for cell in line if cell.strip()] for line in lines[2:]] == [
        [OURS, "4", "1.50* (fla)", "error 0.0041"],
        ["fla", "6"],
        ["old", "failed: RuntimeError: no"],
        ["new", "missing: No module named 'new'"],
    ]
    for picture in ("nvidia-h200.png", "nvidia-h200-summary.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("argv", [["nothing"], ["--rows", "nothing"], ["--workers", "0"]])
def test_bad_options_are_refused(argv, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert argv[0] in capsys.readouterr().err


@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])
@triton.jit
def tuned_kernel(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)


def test_warming_compiles_each_configuration_and_keeps_no_choice():
    with compile_only(90) as kernels, compiling_only():
        tuned_kernel[(1,)](torch.empty(64))
        assert tuned_kernel.cache
    assert len({kernel.hash for kernel in kernels[2:]}) == 2  # the first two are futures
    assert not tuned_kernel.cache
