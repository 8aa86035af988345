"""Times the layer's first eager calls: with cold caches, then in a new process with warm ones.

Run `python -m benchmarks.first_call`.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.timer import Call
from gdn_ops.nn import GatedDeltaNet

CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CUTE_DSL_CACHE_DIR",
    "GDN_OPS_CACHE_DIR",
)
STATES = ("cold", "warm")


def _serve(layer: GatedDeltaNet, x: torch.Tensor, cu_seqlens: torch.Tensor) -> dict[str, Call]:
    pool, slots = layer.new_pool(4), torch.arange(2, device=x.device)
    return {
        "prefill": lambda: layer.prefill(x, pool, slots, cu_seqlens),
        "decode": lambda: layer.decode(x[:, :2], pool, slots),
    }


def _train(layer: GatedDeltaNet, x: torch.Tensor, cu_seqlens: torch.Tensor) -> dict[str, Call]:
    dy = torch.randn_like(x)
    return {"training step": lambda: layer(x.requires_grad_(), cu_seqlens).backward(dy)}


TASKS: dict[str, Callable[..., dict[str, Call]]] = {"serve": _serve, "train": _train}


def first_calls(task: str) -> dict[str, float]:
    """Seconds for each of the task's calls in turn, on a Qwen3-Next-sized layer."""
    with torch.device("cuda"):
        layer = GatedDeltaNet(2048, 16, 32, 128, 128, dtype=torch.bfloat16)
        cu_seqlens = torch.tensor([0, 700, 2048])
        x = torch.randn(1, 2048, 2048, dtype=torch.bfloat16)
    seconds = {}
    for name, call in TASKS[task](layer, x, cu_seqlens).items():
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds[name] = time.perf_counter() - start
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    add("--cold-only", action="store_true", help="leave out the processes with warm caches")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device")
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as caches:
            os.environ.update({name: os.path.join(caches, name) for name in CACHE_VARIABLES})
            for state in STATES[:1] if options.cold_only else STATES:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds = process.submit(first_calls, task).result()
                times = ", ".join(f"first {name} {value:.1f} s" for name, value in seconds.items())
                print(f"{state} caches: {times}", flush=True)


if __name__ == "__main__":
    main()
