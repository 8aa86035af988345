"""Shows an engine this checkout's plugins as an installed copy would, and reads their log."""

import contextlib
import importlib.util
import logging
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from gdn_ops.adapters.engines import support

ROOT = Path(__file__).parents[3]
# vLLM would otherwise look for its own address through a public one.
OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def entry_points():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]


def write_distribution(folder, name, version, groups=None):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, points in (groups or {}).items():
        lines += [f"[{group}]", *(f"{key} = {target}" for key, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


@contextlib.contextmanager
def switched_on(engine, folder, more_groups=None):
    """Import the engine only inside this."""
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}, which `.ci/run full` installs")
    write_distribution(folder, "gdn_ops", "0", entry_points() | (more_groups or {}))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (OFFLINE | {"GDN_OPS_PLUGIN": "1"}).items():
            patch.setenv(name, value)
        patch.syspath_prepend(folder)
        yield


@contextlib.contextmanager
def logged(engine):
    """The plugin's warnings, as if in a new process."""
    support.log_declined.cache_clear()
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.object(logging.getLogger(f"{engine}.gdn_ops"), "handlers", [handler]):
        yield lines
