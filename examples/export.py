"""Export a decode step with dynamic sizes, save it, load it, and run it at other sizes.

With --model it exports a whole patched model and generates with it, which needs the `transformers`
extra. With --package either goes through AOTInductor packages instead, which take longer to build.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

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


def save_and_load(program: ExportedProgram, as_package: bool) -> Callable[..., Any]:
    ops = {str(node.target) for node in program.graph.nodes}
    print("Ops:", sorted(op for op in ops if op.startswith("gdn.")))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "program.pt2")
        if as_package:
            torch._inductor.aoti_compile_and_package(program, package_path=path)
            return torch._inductor.aoti_load_package(path)
        torch.export.save(program, path)
        return torch.export.load(path).module()


def export_a_layer(as_package: bool) -> None:
    model = Decode()
    batch, pool_size = {0: Dim("batch")}, {0: Dim("pool_size")}
    shapes = (batch, batch, pool_size, pool_size)
    program = torch.export.export(model, model.random_inputs(3, 8), dynamic_shapes=shapes)
    loaded = save_and_load(program, as_package)

    inputs = model.random_inputs(5, 16)
    copies = [tensor.clone() for tensor in inputs]
    torch.testing.assert_close(loaded(*inputs), model(*copies), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(inputs, copies, rtol=1e-3, atol=1e-4)
    print("At batch 5 its output and its updated pool match the eager layer's.")


@torch.no_grad()
def export_a_model(as_package: bool) -> None:
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    from gdn_ops.adapters.transformers import export_for_generation, patch

    config = Qwen3_5TextConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=4,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
    )
    model = patch(Qwen3_5ForCausalLM(config).to(DEVICE).eval())
    programs = export_for_generation(model, max_length=32)
    prefill, decode = (save_and_load(program, as_package) for program in programs)

    ids = torch.randint(config.vocab_size, (3, 10), device=DEVICE)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0  # a shorter prompt, padded on the left
    logits, cache = prefill(ids, mask)
    tokens = [logits.argmax(-1)]
    for _ in range(4):
        logits, cache = decode(tokens[-1], cache)
        tokens.append(logits.argmax(-1))

    expected = model.generate(ids, attention_mask=mask, max_new_tokens=5, pad_token_id=0)[:, 10:]
    assert torch.equal(torch.stack(tokens, 1), expected)
    print(f"The programs give the tokens of generate: {expected.tolist()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="store_true", help="export a whole model")
    parser.add_argument("--package", action="store_true", help="build it with AOTInductor")
    options = parser.parse_args()
    torch.manual_seed(0)
    (export_a_model if options.model else export_a_layer)(options.package)


if __name__ == "__main__":
    main()
