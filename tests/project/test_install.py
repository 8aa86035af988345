"""The package as a user gets it: built, installed in a clean venv, and run outside the checkout.

Each install takes its dependencies from pip's index, which is several gigabytes.
"""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"check": True, "text": True, "stdout": subprocess.PIPE}
    return subprocess.run(command, cwd=cwd, env=environment, **options).stdout


@pytest.fixture(scope="module")
def repository(pytestconfig, tmp_path_factory):
    """A git repository of the working tree, uncommitted changes included."""
    root, copy = pytestconfig.rootpath, tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=root).splitlines():
        if (root / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, copy / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Test")):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as files:
        names = {name for name in files.namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "gdn_ops", "gdn_ops_plugins", cwd=repository)
    assert names == set(tracked.splitlines())
    assert "gdn_ops/py.typed" in names


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")  # pytest would keep it


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_it_installs_and_runs(source, wheel, repository, venv, tmp_path):
    python = venv / "bin/python"
    target = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(python, "-m", "pip", "install", "--no-compile", target, cwd=tmp_path)
    origin = run(python, "-c", "import gdn_ops; print(gdn_ops.__file__)", cwd=tmp_path)
    assert origin.startswith(str(venv))
    assert "Relative error" in run(python, "-m", "gdn_ops", cwd=tmp_path)
