import pytest
import torch

from gdn_ops._runtime.backend import choose_backend, cute_is_installed
from gdn_ops._runtime.device import KNOWN_GPUS, simulate

META = torch.device("meta")


@pytest.mark.parametrize(("version", "chosen"), [("4.4.2", "triton"), ("4.10.0.dev1", "cute")])
def test_only_a_recent_cute_dsl_is_used(version, chosen, tmp_path, monkeypatch, request):
    pytest.importorskip("cutlass")
    (folder := tmp_path / f"nvidia_cutlass_dsl-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: nvidia-cutlass-dsl\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    cute_is_installed.cache_clear()
    request.addfinalizer(cute_is_installed.cache_clear)
    assert choose_backend("auto", META, None, prefer_cute=True) == chosen
    if chosen == "triton":
        with pytest.raises(ValueError, match="needs CuTe DSL 4.8 or later"):
            choose_backend("cute", META, None)


@pytest.mark.parametrize(("arch", "chosen"), [(89, "cute"), (88, "triton"), (990, "triton")])
def test_cute_dsl_is_used_only_on_a_gpu_that_it_knows(arch, chosen, monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setitem(KNOWN_GPUS, arch, KNOWN_GPUS[89]._replace(arch=arch))
    with simulate(arch):
        assert choose_backend("auto", META, None, prefer_cute=True) == chosen
        if chosen == "triton":
            with pytest.raises(ValueError, match=f"cannot compile for sm_{arch}"):
                choose_backend("cute", META, None)
