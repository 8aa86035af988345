"""The chunked delta rule's forward plus backward, on the inputs of the prefill rows."""

import functools

import torch

from benchmarks.inputs import D, Shape, draw_inputs, other_kinds
from benchmarks.prefill import CONTENDERS as FORWARDS
from benchmarks.prefill import Forward
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

CONTENDERS = (OURS, f"{OURS} compiled", f"{OURS} Triton", "fla", "FlashQLA")
SHAPES = (Shape(16, 32, (8192,)), Shape(16, 32, (4096,) * 8), Shape(2, 8, (32768,)))


def _step(forward: Forward, shape: Shape) -> Call:
    inputs = draw_inputs(shape)
    leaves, d_output = [x.requires_grad_() for x in inputs[:5]], torch.randn_like(inputs.v)
    call = forward(inputs)
    return lambda: torch.autograd.grad(call()[0], leaves, d_output)


ROWS = [
    Row(
        "train",
        shape.name,
        sum(shape.lengths) * (6 * shape.key_heads + 5 * shape.value_heads) * D * 2,
        {name: functools.partial(_step, FORWARDS[name], shape) for name in CONTENDERS},
    )
    for shape in (*SHAPES, *other_kinds(SHAPES[0]))
]
