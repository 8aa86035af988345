"""The CuTe DSL cache. Kernels compile, save and load without a GPU; only a launch needs one."""

import concurrent.futures
import dataclasses
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from gdn_ops._runtime import cute_cache
from tests.delta_rule.recurrent_support import cute_variant

pytest.importorskip("cutlass")
VARIANT = cute_variant(90, dims=(16, 16))


@pytest.fixture(scope="module")
def compiled():
    from gdn_ops.delta_rule.recurrent.update_cute import compile_update

    return compile_update(VARIANT, cute_cache.compile_options(90))


@pytest.fixture
def build(compiled, tmp_path, monkeypatch):
    """A builder that counts its calls, with empty caches."""
    monkeypatch.setenv("GDN_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cute_cache, "_kernels", {})
    return mock.Mock(return_value=compiled, __qualname__="build")


def as_new_process(build, variant=VARIANT, arch=90):
    cute_cache._kernels.clear()
    return cute_cache.cached_kernel(build, variant, arch)


def assert_is_the_kernel(kernel):
    with pytest.raises(TypeError, match="Expects 4 parameters"):
        kernel()


def test_threads_share_one_compilation(build):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(cute_cache.cached_kernel, build, VARIANT, 90) for _ in range(4)]
    shutil.rmtree(cute_cache.cache_directory())
    assert all(call.result() is cute_cache.cached_kernel(build, VARIANT, 90) for call in calls)
    assert build.call_count == 1


@pytest.mark.slow
def test_another_process_compiles_for_this_one(build):
    from gdn_ops.delta_rule.recurrent.update_cute import compile_update

    cute_cache.compile_elsewhere((compile_update, VARIANT, 90))
    with mock.patch.object(cute_cache, "_compile_to_disk", side_effect=AssertionError):
        assert_is_the_kernel(as_new_process(compile_update))


def test_a_process_that_fails_leaves_its_kernel_to_the_caller(build, monkeypatch):
    monkeypatch.setattr(cute_cache, "_PROGRAM", "raise SystemExit(1)")
    with mock.patch("pickle.dumps", return_value=b""):  # which takes no mock
        cute_cache.compile_elsewhere(entry := (build, VARIANT, 90))
    process = cute_cache._processes[entry]
    assert_is_the_kernel(as_new_process(build))
    assert (process.returncode, build.call_count) == (1, 1)


def test_a_new_process_loads_from_disk(build):
    as_new_process(build)
    assert_is_the_kernel(as_new_process(build))
    assert build.call_count == 1


def test_the_key_holds_variant_architecture_source_toolchain_and_cpu(build, monkeypatch):
    as_new_process(build)
    as_new_process(build, dataclasses.replace(VARIANT, l2norm_qk=False))
    as_new_process(build, arch=80)
    monkeypatch.setattr(cute_cache, "source_fingerprint", lambda: "edited")
    as_new_process(build)
    monkeypatch.setattr("cutlass.__version__", "0.0")
    as_new_process(build)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    for capabilities in ({"avx2": True, "avx512_f": True}, {"avx2": True, "avx512_f": False}):
        monkeypatch.setattr("torch.cpu.get_capabilities", capabilities.copy)
        as_new_process(build)
    assert build.call_count == len(list(cute_cache.cache_directory().iterdir())) == 7


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere the key holds the CPU")
def test_an_entry_serves_every_x86_cpu(build, monkeypatch):
    as_new_process(build)
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    as_new_process(build)
    assert build.call_count == 1
    (entry,) = cute_cache.cache_directory().iterdir()
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", entry], text=True)
    opcodes = set(re.findall(r"^ +\w+:\t(\w+)", listing, re.MULTILINE))
    later = r"v\w+|k\w+|(shl|shr|sar|ror|mul)x|andn|bextr|bzhi|[lt]zcnt|popcnt|movbe|pinsr[bdq]"
    assert "ret" in opcodes and not [x for x in opcodes if re.fullmatch(later, x)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:900] + data[901:] + b"x",
    ],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_replaced(build, damage):
    as_new_process(build)
    (entry,) = cute_cache.cache_directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_is_the_kernel(as_new_process(build))
    assert build.call_count == 2


def test_an_unwritable_cache_only_warns(build, compiled, tmp_path):
    (tmp_path / "cache").write_text("a file, where the directory should be")
    with pytest.warns(UserWarning, match="set GDN_OPS_CACHE_DIR"):
        assert as_new_process(build) is compiled


def test_the_default_directory_follows_xdg(monkeypatch):
    monkeypatch.delenv("GDN_OPS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/var/cache")
    assert cute_cache.cache_directory() == Path("/var/cache/gdn_ops/cute")


RACER = """
import sys
from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops.delta_rule.recurrent.update_cute import compile_update
from tests.delta_rule.recurrent_support import cute_variant

print("ready", flush=True)
sys.stdin.read()
cached_kernel(compile_update, cute_variant(90, dims=(16, 16)), 90)
"""


@pytest.mark.slow
def test_processes_that_compile_at_once_leave_one_good_entry(build, pytestconfig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": pytestconfig.rootpath}
    command = [sys.executable, "-c", RACER]
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"ready\n"
        first.stdin.close()
        second.stdin.close()
        assert first.wait() == second.wait() == 0
    (entry,) = cute_cache.cache_directory().iterdir()
    assert_is_the_kernel(cute_cache._load(entry))
