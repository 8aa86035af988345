"""`python -m gdn_ops warmup` fills the disk cache, after which a layer compiles no CuTe kernel."""

import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from gdn_ops._runtime import cute_cache
from gdn_ops.nn import GatedDeltaNet, warmup_command
from tests.harness.offline import wanted_kernels

pytest.importorskip("cutlass")
CONFIG = dict(zip(warmup_command.SIZES, (4, 8, 128, 128, 4), strict=True))


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": CONFIG}))
    return tmp_path


def use_a_layer(device):
    """One of two ranks trains and serves."""
    with torch.device(device):
        layer = GatedDeltaNet(64, 2, 4, dtype=torch.bfloat16)
        x, cu_seqlens = torch.randn(1, 90, 64, dtype=torch.bfloat16), torch.tensor([0, 20, 90])
        pool, slots = layer.new_pool(5), torch.tensor([3, 1])
    layer(x, cu_seqlens).backward(x)
    layer.prefill(x, pool, slots, cu_seqlens)
    layer.decode(x[:, :2], pool, slots)


@contextlib.contextmanager
def as_if_on_a_gpu():
    with (
        wanted_kernels(),
        mock.patch("gdn_ops._runtime.replay.Launch.cute"),
        mock.patch("gdn_ops.delta_rule.pool_ops.unsupported_reason", lambda pool: None),
    ):
        yield


def entries_of(function):
    kernels = {}
    with mock.patch.multiple(
        cute_cache,
        _kernels=kernels,
        _load_or_compile=mock.DEFAULT,
        compile_elsewhere=mock.DEFAULT,
        is_stored=mock.DEFAULT,
    ):
        function()
    return set(kernels)


def test_it_asks_for_what_a_layer_uses_and_for_the_backward_only_to_train(model):
    command = [str(model), "--tensor-parallel=2", "--arch=90"]
    serving = entries_of(lambda: warmup_command.main(command))
    training = entries_of(lambda: warmup_command.main([*command, "--training"]))
    with as_if_on_a_gpu():
        used = entries_of(lambda: use_a_layer("cpu"))
    assert len(used) == 5 and used <= training
    extra = sorted(build.__name__ for build, _, _ in training - serving)
    assert extra == ["compile_backward", "compile_prepare"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, [], "config must be a JSON file"),
        ("[1]", [], "config must be a JSON file"),
        ("{}", [], "an int for linear_num_key_heads, got None"),
        (json.dumps(CONFIG), ["--tensor-parallel=3"], "must divide the 4 key heads, got 3"),
        (json.dumps(CONFIG), ["--ring-size=99"], "ring_size"),
        (json.dumps(CONFIG | {"dtype": "int8"}), [], "got 'int8'; pass --dtype"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, text, options, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit):
        warmup_command.main([str(tmp_path), *options])
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_after_it_has_run_without_a_gpu_no_cute_kernel_compiles(model, monkeypatch, device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("GDN_OPS_CACHE_DIR", str(model / "cache"))
    command = ["-m", "gdn_ops", "warmup", model, "--tensor-parallel=2", "--training"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *command], env=environment, check=True)
    with (
        as_if_on_a_gpu() if device == "cpu" else contextlib.nullcontext(),
        mock.patch.object(cute_cache, "_kernels", {}) as loaded,
        mock.patch.object(cute_cache, "_compile_to_disk", side_effect=AssertionError),
    ):
        use_a_layer(device)
    assert len(loaded) == 5
