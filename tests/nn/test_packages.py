"""A layer's AOTInductor package, run by a process of its own, against fp64."""

import os
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import compile_fx
from torch.export import Dim

from gdn_ops.nn import StatePool
from tests.harness.compare import assert_within
from tests.harness.offline import compile_only
from tests.nn.support import NARROW, expected_layer, integers, make_layer, tokens_for

# Otherwise Inductor builds a probe for each of the CPU's vector extensions, and loads each in a new
# Python, both when it makes a package and when it loads one.
TRUST_THE_CPU = {"TORCHINDUCTOR_VEC_ISA_OK": "1"}
QUICK_BUILD = {
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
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


def build_package(layer, folder):
    """From a program that was saved and loaded."""
    sequences, size = Dim("sequences"), {0: Dim("pool_size")}
    each = {0: sequences}
    shapes = [{1: Dim("tokens")}, {0: sequences + 1}, each, each, size, size]
    example = make_inputs(layer, [0, 64, 77], 5)
    program = torch.export.export(Serve(layer), example, dynamic_shapes=shapes)
    torch.export.save(program, folder / "program.pt2")
    return torch._inductor.aoti_compile_and_package(
        torch.export.load(folder / "program.pt2"),
        package_path=str(folder / "serve.pt2"),
        inductor_configs=dict(QUICK_BUILD),
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_what_aot_inductor_is_given_on_the_kernel_path(backend, tmp_path):
    """An op that is left needs Python, and a descriptor would get too little scratch."""
    nodes = []

    def stop(module, *_, **__):
        nodes.extend(module.graph.nodes)
        raise InterruptedError("enough")

    with (
        compile_only(90),
        mock.patch.object(compile_fx, "_recursive_post_grad_passes", stop),
        pytest.raises(Exception, match="enough"),
    ):
        build_package(make_layer("cpu", torch.bfloat16, NARROW, backend=backend), tmp_path)
    # A mutating op is the first argument of a node that makes it functional.
    ops = [x for node in nodes for x in (node.target, *node.args[:1]) if str(x).startswith("gdn.")]
    assert ops == []
    launches = [node.kwargs for node in nodes if "kernel_idx" in node.kwargs]
    constants = [kernel_side_table.get_constant_args(x["constant_args_idx"]) for x in launches]
    tma = [{**x["kwargs"], **more}.get("TMA") for x, more in zip(launches, constants, strict=True)]
    assert False in tma and True not in tma


@pytest.mark.parametrize(
    "device, backend",
    [
        pytest.param("cuda", "triton", marks=pytest.mark.gpu),
        pytest.param("cuda", "cute", marks=pytest.mark.gpu),
        pytest.param("cpu", "reference", marks=pytest.mark.slow),
    ],
)
def test_only_a_package_of_triton_kernels_runs_without_gdn_ops(device, backend, tmp_path):
    layer = make_layer(device, torch.bfloat16, NARROW, backend=backend)
    if backend == "cute":  # the layer would leave its prefill to "auto", which exports Triton
        layer._rule_backend = lambda _: "cute"
    path = build_package(layer, tmp_path)
    needs_gdn_ops = backend != "triton"
    with zipfile.ZipFile(path) as files:
        listings = [files.read(name) for name in files.namelist() if name.endswith(".json")]
    assert any(b"gdn::" in listing for listing in listings) == needs_gdn_ops

    calls = [make_inputs(layer, edges, 9) for edges in ([0, 1, 1, 131, 133, 200], [0, 300])]
    torch.save(calls, tmp_path / "calls.pt")
    (tmp_path / "gdn_ops").symlink_to(sys.modules["gdn_ops"].__path__[0])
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
