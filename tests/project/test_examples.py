"""Every script in examples/ runs. Each checks its own results."""

import runpy
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples"
COMMANDS = [
    *(script.name for script in sorted(FOLDER.glob("*.py"))),
    pytest.param("export.py --package", marks=pytest.mark.slow),
    pytest.param("export.py --model", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_example_runs(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(FOLDER / sys.argv[0]), run_name="__main__")
    assert capsys.readouterr().out
