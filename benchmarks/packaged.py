"""A Qwen3-Next-sized layer, exported and as AOTInductor packages, beside eager and compiled."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from benchmarks.row import OURS, Row
from benchmarks.timer import Call
from gdn_ops import cute_in_packages
from gdn_ops.nn import GatedDeltaNet, StatePool

E, H, HV, D = 2048, 16, 32, 128
TOKENS, BATCH = 8192, 32
WEIGHT_BYTES = 2 * E * (2 * H + 3 * HV) * D


class Serve(torch.nn.Module):
    def __init__(self, method: str) -> None:
        super().__init__()
        self.layer = GatedDeltaNet(E, H, HV, D, D, device="cuda", dtype=torch.bfloat16)
        self.method = method

    def forward(self, x: Tensor, slots: Tensor, conv: Tensor, recurrent: Tensor) -> Tensor:
        return getattr(self.layer, self.method)(x, StatePool(conv, recurrent), slots)

    def draw_inputs(self) -> tuple[Tensor, ...]:
        batch, tokens = (1, TOKENS) if self.method == "prefill" else (BATCH, 1)
        x = torch.randn(batch, tokens, E, device="cuda", dtype=torch.bfloat16)
        pool = self.layer.new_pool(batch + 1)
        return x, torch.arange(batch, device="cuda"), pool.conv, pool.recurrent


module_for = functools.cache(Serve)


def export(module: Serve) -> ExportedProgram:
    size, batch = {0: Dim("size")}, {0: Dim("batch")}
    shapes = [{1: Dim("tokens")}, None] if module.method == "prefill" else [batch, batch]
    return torch.export.export(module, module.draw_inputs(), dynamic_shapes=[*shapes, size, size])


def package(module: Serve) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(
            export(module),
            package_path=f"{folder}/layer.pt2",
            inductor_configs={"aot_inductor.precompile_headers": False},
        )
        # Only single-threaded can it be captured in a CUDA graph.
        return torch._inductor.aoti_load_package(path, run_single_threaded=True)


def package_with_cute(module: Serve) -> Any:
    with cute_in_packages():
        return package(module)


BUILDERS: dict[str, Callable[[Serve], Any]] = {
    OURS: lambda module: module,
    f"{OURS} compiled": lambda module: torch.compile(module, fullgraph=True),
    f"{OURS} exported": lambda module: export(module).module(),
    f"{OURS} AOTInductor": package,
    f"{OURS} AOTInductor with CuTe DSL": package_with_cute,
}


@functools.cache
def built(contender: str, method: str) -> Any:
    return BUILDERS[contender](module_for(method))


def new_call(contender: str, method: str) -> Call:
    return functools.partial(built(contender, method), *module_for(method).draw_inputs())


def row(method: str, sizes: str, traffic: int) -> Row:
    calls: Any = {name: functools.partial(new_call, name, method) for name in BUILDERS}
    return Row("packaged", f"{method} {sizes}", WEIGHT_BYTES + traffic, calls)


ROWS = [
    row("prefill", f"1x{TOKENS}", 4 * TOKENS * E),
    row("decode", f"batch {BATCH}", 8 * BATCH * HV * D * D),
]
