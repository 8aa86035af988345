"""A Qwen3-Next-sized layer's AOTInductor package of Triton kernels, beside the eager layer."""

import functools
import tempfile
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from benchmarks.row import OURS, Row
from benchmarks.timer import Call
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


@functools.cache
def package_for(method: str) -> Any:
    module, size, batch = module_for(method), {0: Dim("size")}, {0: Dim("batch")}
    module.layer.backend = "triton"
    shapes = [{1: Dim("tokens")}, None] if method == "prefill" else [batch, batch]
    program = torch.export.export(
        module, module.draw_inputs(), dynamic_shapes=[*shapes, size, size]
    )
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(
            program,
            package_path=f"{folder}/layer.pt2",
            inductor_configs={"aot_inductor.precompile_headers": False},
        )
        # Only single-threaded can it be captured in a CUDA graph.
        return torch._inductor.aoti_load_package(path, run_single_threaded=True)


def eager(method: str) -> Call:
    return functools.partial(module_for(method), *module_for(method).draw_inputs())


def packaged(method: str) -> Call:
    return functools.partial(package_for(method), *module_for(method).draw_inputs())


def row(method: str, sizes: str, traffic: int) -> Row:
    contenders = {OURS: eager, f"{OURS} AOTInductor": packaged}
    calls: Any = {name: functools.partial(make, method) for name, make in contenders.items()}
    return Row("packaged", f"{method} {sizes}", WEIGHT_BYTES + traffic, calls)


ROWS = [
    row("prefill", f"1x{TOKENS}", 4 * TOKENS * E),
    row("decode", f"batch {BATCH}", 8 * BATCH * HV * D * D),
]
