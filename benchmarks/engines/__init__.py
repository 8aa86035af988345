"""One layer's conv and delta rule in vLLM and SGLang, with our plugin and without it.

Both sides run the layer's own method on the same tensors, so the engine chooses its kernels and
does its own glue. Both need the engine installed.
"""

import functools
from collections.abc import Callable

import torch

from benchmarks.engines import sglang_layer, vllm_layer
from benchmarks.engines.inputs import Batch, LayerCall
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

Builder = Callable[[Batch, bool], LayerCall]


def differences(build: Builder, batch: Batch) -> dict[str, float]:
    """The relative distance of our output and pools from the engine's, after one step."""
    sides = []
    for uses_plugin in (True, False):
        torch.manual_seed(0)
        layer = build(batch, uses_plugin)
        sides.append({"output": layer.run(), **layer.states})
    ours, theirs = sides
    return {
        f"{name} difference": ((ours[name].float() - x).norm() / x.float().norm()).item()
        for name, x in theirs.items()
    }


def _row(engine: str, build: Builder, batch: Batch) -> Row:
    contenders: dict[str, Callable[[], Call]] = {
        OURS: lambda: build(batch, True).run,
        engine: lambda: build(batch, False).run,
    }
    extras = {engine: functools.partial(differences, build, batch)}
    return Row("engines", f"{engine}, {batch.name}", batch.traffic, contenders, dict(extras))


VERIFIED = [Batch(verified=size) for size in (1, 8, 32, 128)]
BATCHES = [
    Batch(prompt=8192),
    Batch(decodes=64, prompt=2048),
    *(Batch(decodes=size) for size in (1, 8, 32, 128, 256)),
    *(Batch(decodes=size, pool_dtype=torch.bfloat16) for size in (1, 32, 256)),
    *VERIFIED,
]
ROWS = [
    *(_row("vLLM", vllm_layer.build, batch) for batch in BATCHES),
    *(_row("vLLM", vllm_layer.build, batch._replace(with_norm=True)) for batch in VERIFIED),
    *(_row("SGLang", sglang_layer.build, batch) for batch in BATCHES),
    *(_row("SGLang", sglang_layer.build, batch._replace(is_tree=True)) for batch in VERIFIED),
]
