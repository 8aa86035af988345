"""The causal convolution over the 8192 channels of a 16/32-head layer, in bf16."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gdn_ops
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

CHANNELS, WIDTH = 8192, 4
PLAIN = "plain pass"
LENGTHS = {
    "1x8192": (8192,),
    "8x4096": (4096,) * 8,
    "ragged32": tuple((37 * i * i + 101 * i) % 1900 + 17 for i in range(32)),
}


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@functools.cache  # fla keeps its chunk table by tensor identity
def boundaries(lengths: tuple[int, ...]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], device="cuda", dtype=torch.int32)


def convolution(contender: str, lengths: tuple[int, ...]) -> Callable[..., Any]:
    if contender == OURS:
        function = gdn_ops.causal_conv1d
    else:
        from fla.modules.causal_conv1d import causal_conv1d as function  # type: ignore[no-redef]
    return functools.partial(function, activation="silu", cu_seqlens=boundaries(lengths))


def forward_call(contender: str, lengths: tuple[int, ...]) -> Call:
    x, weight = random(1, sum(lengths), CHANNELS), random(CHANNELS, WIDTH)
    if contender == PLAIN:
        return x.neg
    state, convolve = random(len(lengths), CHANNELS, WIDTH), convolution(contender, lengths)
    return lambda: convolve(x, weight, initial_state=state, output_final_state=True)


def backward_call(contender: str, lengths: tuple[int, ...]) -> Call:
    x, dy = random(2, 1, sum(lengths), CHANNELS)
    if contender == PLAIN:
        return lambda: x * dy
    weight, convolve = random(CHANNELS, WIDTH), convolution(contender, lengths)

    # Backward runs on the stream of its forward, which must be the one that the timer captures.
    @functools.cache
    def recorded(stream: torch.cuda.Stream) -> tuple[Tensor, list[Tensor]]:
        leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
        return convolve(*leaves)[0], leaves

    return lambda: torch.autograd.grad(*recorded(torch.cuda.current_stream()), dy, True)


def update_call(contender: str, batch: int) -> Call:
    x, weight = random(batch, CHANNELS), random(CHANNELS, WIDTH)
    if contender == PLAIN:
        return random(batch, CHANNELS, WIDTH).neg_
    if contender == OURS:
        pool, indices = random(batch, CHANNELS, WIDTH - 1), torch.randperm(batch, device="cuda")
        return lambda: gdn_ops.causal_conv1d_update(x, pool, indices, weight)
    from fla.modules.causal_conv1d import causal_conv1d_update

    states = random(batch, CHANNELS, WIDTH)  # fla has no pool, and keeps one more column
    return lambda: causal_conv1d_update(x, states, weight=weight, activation="silu")


def row(suite: str, name: str, vectors: int, make: Callable[..., Call], size: object) -> Row:
    """`vectors` counts the rows of CHANNELS values that a call reads or writes."""
    contenders: dict[str, Callable[[], Call]] = {
        contender: functools.partial(make, contender, size) for contender in (OURS, "fla", PLAIN)
    }
    return Row(suite, name, vectors * CHANNELS * 2, contenders)


ROWS = [
    *(row("conv", name, 2 * sum(size), forward_call, size) for name, size in LENGTHS.items()),
    *(
        row("conv-backward", name, 3 * sum(size), backward_call, size)
        for name, size in LENGTHS.items()
    ),
    *(
        row("conv-update", f"batch {batch}", 2 * WIDTH * batch, update_call, batch)
        for batch in (1, 32, 256)
    ),
]
