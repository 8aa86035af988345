"""The entry points act only when switched on, and only in the release that they were tested in."""

import pkgutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import gdn_ops_plugins
from gdn_ops.adapters import engines
from gdn_ops.adapters.engines.support import unsupported_reason
from tests.adapters.engines.installation import ROOT, entry_points, logged, write_distribution

PLUGINS = {
    "vllm": ("vllm.general_plugins", ["vllm_layers", "vllm_kda"]),
    "sglang": ("sglang.srt.plugins", ["sglang_backend"]),
}


def test_switched_off_they_import_nothing(monkeypatch):
    monkeypatch.delenv("GDN_OPS_PLUGIN", raising=False)
    targets = [entry_points()[group]["gdn_ops"] for group, _ in PLUGINS.values()]
    script = f"""
import pkgutil, sys
for target in {targets}:
    pkgutil.resolve_name(target)()
assert not {{"gdn_ops", "torch"}} & sys.modules.keys()
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize("engine", PLUGINS)
@pytest.mark.parametrize(
    "setting, version, registers, complaint",
    [
        ("1", "{}", True, None),
        ("1", "{}+cu130", True, None),
        ("0", "{}", False, None),
        ("yes", "{}", False, "GDN_OPS_PLUGIN must be 0 or 1, got 'yes'"),
        ("1", "{}rc1", False, "the plugin is tested with"),
        ("1", "9.0.0", False, "got 9.0.0"),
    ],
)
def test_the_switch_and_the_version(
    engine, setting, version, registers, complaint, tmp_path, monkeypatch
):
    group, modules = PLUGINS[engine]
    write_distribution(tmp_path, engine, version.format(gdn_ops_plugins.TESTED_VERSIONS[engine]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GDN_OPS_PLUGIN", setting)
    plugin = mock.Mock()
    for module in modules:
        monkeypatch.setattr(engines, module, plugin, raising=False)
    with logged(engine) as lines:
        pkgutil.resolve_name(entry_points()[group]["gdn_ops"])()
    assert plugin.register.call_count == registers * len(modules)
    assert [complaint in line for line in lines] == [True] * (complaint is not None)


@pytest.mark.parametrize(
    "change, reason",
    [
        ({}, None),
        ({"device": torch.device("xpu")}, "its kernels need an NVIDIA GPU"),
        ({"head_dims": (128, 72)}, "head sizes must be multiples of 16 up to 256, got 72"),
        ({"head_dims": (512, 128)}, "head sizes must be multiples of 16 up to 256, got 512"),
        ({"conv_width": 5}, "the conv must have 2 to 4 taps, got 5"),
        ({"dtypes": [torch.int8]}, "states must be bf16, fp16 or fp32, got torch.int8"),
    ],
)
def test_what_the_ops_would_refuse_is_declined(change, reason):
    layer = {"device": torch.device("cpu"), "head_dims": (96, 192), "conv_width": 4}
    assert unsupported_reason(**layer | {"dtypes": [torch.bfloat16]} | change) == reason
