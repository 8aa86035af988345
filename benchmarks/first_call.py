"""Times the layer's first eager calls: with cold caches, then in a new process with warm ones.

Run `python -m benchmarks.first_call`.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from gdn_ops.nn import GatedDeltaNet

CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CUTE_DSL_CACHE_DIR",
    "GDN_OPS_CACHE_DIR",
)


def first_calls() -> dict[str, float]:
    """Seconds for a Qwen3-Next-sized layer's first prefill, and for the decode step after it."""
    with torch.device("cuda"):
        layer = GatedDeltaNet(2048, 16, 32, 128, 128, dtype=torch.bfloat16)
        pool, slots, cu_seqlens = layer.new_pool(4), torch.arange(2), torch.tensor([0, 700, 2048])
        x = torch.randn(1, 2048, 2048, dtype=torch.bfloat16)
    calls = {
        "prefill": lambda: layer.prefill(x, pool, slots, cu_seqlens),
        "decode": lambda: layer.decode(x[:, :2], pool, slots),
    }
    seconds = {}
    for name, call in calls.items():
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds[name] = time.perf_counter() - start
    return seconds


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update({name: os.path.join(caches, name) for name in CACHE_VARIABLES})
        for state in ("cold", "warm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds = process.submit(first_calls).result()
            times = ", ".join(f"first {name} {value:.1f} s" for name, value in seconds.items())
            print(f"{state} caches: {times}", flush=True)


if __name__ == "__main__":
    main()
