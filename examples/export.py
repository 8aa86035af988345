"""Export a decode step with dynamic sizes, save it, load it, and run it at other sizes.

With --package it goes through an AOTInductor package instead, which takes longer to build.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

from gdn_ops.nn import GatedDeltaNet, StatePool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 64


class Decode(nn.Module):
    """It takes the pool as plain tensors, so that a package's caller needs no type of gdn_ops."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = GatedDeltaNet(WIDTH, 2, 4, key_head_dim=32, value_head_dim=32, device=DEVICE)

    def forward(self, x: Tensor, slots: Tensor, conv: Tensor, recurrent: Tensor) -> Tensor:
        return self.layer.decode(x, StatePool(conv, recurrent), slots)

    def random_inputs(self, batch: int, pool_size: int) -> tuple[Tensor, ...]:
        x, pool = torch.randn(batch, WIDTH, device=DEVICE), self.layer.new_pool(pool_size)
        slots = torch.randperm(pool_size, device=DEVICE)[:batch]
        return x, slots, pool.conv.normal_(), pool.recurrent.normal_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", action="store_true", help="build it with AOTInductor")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Decode()
    batch, pool_size = {0: Dim("batch")}, {0: Dim("pool_size")}
    shapes = (batch, batch, pool_size, pool_size)
    program = torch.export.export(model, model.random_inputs(3, 8), dynamic_shapes=shapes)
    print("Ops:", [str(node.target) for node in program.graph.nodes if "gdn" in str(node.target)])

    loaded: Callable[..., Tensor]
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "decode.pt2")
        if options.package:
            torch._inductor.aoti_compile_and_package(program, package_path=path)
            loaded = torch._inductor.aoti_load_package(path)
        else:
            torch.export.save(program, path)
            loaded = torch.export.load(path).module()

    inputs = model.random_inputs(5, 16)
    copies = [tensor.clone() for tensor in inputs]
    torch.testing.assert_close(loaded(*inputs), model(*copies), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(inputs, copies, rtol=1e-3, atol=1e-4)
    print("At batch 5 its output and its updated pool match the eager layer's.")


if __name__ == "__main__":
    main()
