"""A layer's AOTInductor package, run by a process of its own, against fp64."""

import contextlib
import io
import os
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.export import Dim

import gdn_ops
from gdn_ops.delta_rule import pool_ops
from gdn_ops.nn import StatePool
from tests.every_op.calls import (
    cpp_wrapper_scales_scratch,
    inductor_nodes,
    packaged_nodes,
    python_ops_in,
)
from tests.harness.compare import assert_within
from tests.harness.offline import compile_only
from tests.harness.packages import QUICK_BUILD, TRUST_THE_CPU
from tests.nn.support import NARROW, expected_layer, integers, make_layer, tokens_for

RUN = """
import faulthandler, sys
faulthandler.dump_traceback_later(150, exit=True)
if sys.argv[1] == "True":
    import gdn_ops
else:
    sys.modules["gdn_ops"] = None  # so that importing it raises
import torch, torch._inductor

package = torch._inductor.aoti_load_package("serve.pt2")
calls = torch.load("calls.pt")
torch.save([(package(*inputs), inputs) for inputs in calls], "results.pt")
"""


class Serve(torch.nn.Module):
    """It takes the pool's tensors, since a `StatePool` is a type that only gdn_ops knows."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, cu_seqlens, step, slots, conv, recurrent):
        pool = StatePool(conv, recurrent)
        return self.layer.prefill(x, pool, slots, cu_seqlens), self.layer.decode(step, pool, slots)


def make_inputs(layer, edges, pool_size):
    device, sequences = layer.A_log.device, len(edges) - 1
    pool, slots = layer.new_pool(pool_size), integers(range(sequences, 0, -1), device)
    x, step = tokens_for(layer, 1, edges[-1]), tokens_for(layer, sequences, 1)
    return x, integers(edges, device), step, slots, pool.conv, pool.recurrent


def saved_and_loaded(layer):
    sequences, size = Dim("sequences"), {0: Dim("pool_size")}
    each = {0: sequences}
    shapes = [{1: Dim("tokens")}, {0: sequences + 1}, each, each, size, size]
    example, file = make_inputs(layer, [0, 64, 77], 5), io.BytesIO()
    torch.export.save(torch.export.export(Serve(layer), example, dynamic_shapes=shapes), file)
    return torch.export.load(file)


@pytest.fixture
def cute_takes_the_cpu(monkeypatch):
    """Of a simulated GPU's kernels, only the update refuses CPU tensors."""
    pytest.importorskip("cutlass")
    monkeypatch.setattr(pool_ops, "unsupported_reason", lambda _: None)


def simulated_program(backend="auto"):
    with compile_only(90):
        return saved_and_loaded(make_layer("cpu", torch.bfloat16, NARROW, backend=backend))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_what_aot_inductor_is_given_on_the_kernel_path(backend):
    """An op that is left needs Python, and a descriptor needs scratch for the whole grid."""
    nodes = packaged_nodes(simulated_program(backend))
    assert python_ops_in(nodes) == []
    armed = {node.kwargs.get("kwargs", {}).get("armed") for node in nodes} - {None}
    assert {node.op for node in armed} == {"get_attr"}, "a kernel copies the constant"
    launches = [node.kwargs for node in nodes if "kernel_idx" in node.kwargs]
    constants = [kernel_side_table.get_constant_args(x["constant_args_idx"]) for x in launches]
    tma = {{**x["kwargs"], **more}.get("TMA") for x, more in zip(launches, constants, strict=True)}
    assert tma - {None} == {cpp_wrapper_scales_scratch()}


@pytest.mark.slow
@pytest.mark.usefixtures("cute_takes_the_cpu")
def test_a_package_can_have_the_kernels_of_a_compiled_layer():
    program, layer = simulated_program(), make_layer("cpu", torch.bfloat16, NARROW)
    compiled, inputs = torch.compile(Serve(layer), fullgraph=True), make_inputs(layer, [0, 5, 9], 3)
    want = ["_opaque_gated_delta_rule_prefill", "_opaque_gated_delta_rule_update"]
    assert python_ops_in(inductor_nodes(compiled, *inputs)) == want
    with gdn_ops.cute_in_packages():
        nodes = packaged_nodes(program)
    assert python_ops_in(nodes) == want
    clones = [x.meta["val"] for x in nodes if x.target is torch.ops.aten.clone.default]
    assert not any(x.shape[1:] == inputs[-1].shape[1:] for x in clones), "the pool is copied"
    assert python_ops_in(packaged_nodes(program)) == []


@pytest.mark.slow
@pytest.mark.usefixtures("cute_takes_the_cpu")
def test_a_loaded_program_chooses_its_kernels_when_it_runs():
    program = simulated_program().module()
    inputs = make_inputs(make_layer("cpu", torch.bfloat16, NARROW), [0, 5, 9], 3)
    with (
        compile_only(90),
        mock.patch.object(pool_ops, "launch_update") as update,
        mock.patch.object(pool_ops, "launch_hopper_prefill") as prefill,
    ):
        prefill.side_effect = lambda rule, *_: rule.v.clone()
        program(*inputs)
    assert prefill.call_count == update.call_count == 1


@pytest.mark.parametrize(
    "device, needs_gdn_ops",
    [
        pytest.param("cuda", False, marks=pytest.mark.gpu, id="triton"),
        pytest.param("cuda", True, marks=pytest.mark.gpu, id="cute"),
        pytest.param("cpu", True, marks=pytest.mark.slow, id="reference"),
    ],
)
def test_only_a_package_of_triton_kernels_runs_without_gdn_ops(device, needs_gdn_ops, tmp_path):
    layer = make_layer(device, torch.bfloat16, NARROW)
    program, path = saved_and_loaded(layer), str(tmp_path / "serve.pt2")
    with gdn_ops.cute_in_packages() if needs_gdn_ops else contextlib.nullcontext():
        torch._inductor.aoti_compile_and_package(
            program, package_path=path, inductor_configs=dict(QUICK_BUILD)
        )
    with zipfile.ZipFile(path) as files:
        listings = [files.read(name) for name in files.namelist() if name.endswith(".json")]
    assert any(b"gdn::" in listing for listing in listings) == needs_gdn_ops

    calls = [make_inputs(layer, edges, 9) for edges in ([0, 1, 1, 131, 133, 200], [0, 300])]
    torch.save(calls, tmp_path / "calls.pt")
    (tmp_path / "gdn_ops").symlink_to(gdn_ops.__path__[0])
    command = [sys.executable, "-c", RUN, str(needs_gdn_ops)]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | TRUST_THE_CPU)

    for (prefilled, decoded), inputs in torch.load(tmp_path / "results.pt"):
        x, cu_seqlens, step, slots, conv, recurrent = inputs
        prompts = x[0].tensor_split(cu_seqlens.tolist()[1:-1])
        whole = (torch.cat(pair)[None] for pair in zip(prompts, step, strict=True))
        outputs, windows, states = zip(*(expected_layer(layer, x) for x in whole), strict=True)
        limit = 1.2e-2  # as in tests/nn/test_layer_on_gpu.py
        assert_within(prefilled, torch.cat([y[:, :-1] for y in outputs], 1), limit, name="prefill")
        assert_within(decoded, torch.cat([y[:, -1:] for y in outputs]), limit, name="decode")
        assert_within(conv[slots], torch.cat(windows), 2**-8, per=0, name="conv state")
        assert_within(recurrent[slots], torch.cat(states), limit, per=0, name="state")
        assert recurrent.flatten(1).any(1).sum() == len(slots)
