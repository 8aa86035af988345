"""Compiles a Gated DeltaNet layer, prefills packed sequences, decodes from a pool, and reports."""

import argparse
import contextlib
import copy
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from gdn_ops._runtime.backend import BACKENDS, choose_backend
from gdn_ops._runtime.torch_private import compiled_graph_count, graph_break_count
from gdn_ops.delta_rule.ops import choose_chunked_backend
from gdn_ops.delta_rule.pool_ops import choose_update_backend
from gdn_ops.nn import GatedDeltaNet, warmup_command


class Workload(NamedTuple):
    sizes: tuple[int, int, int, int, int]  # hidden size, key heads, value heads, K, V
    lengths: list[int]
    dtype: torch.dtype
    error_limit: float


QWEN3_NEXT = Workload(
    (2048, 16, 32, 128, 128), [3000, 2048, 1500, 1000, 500, 100, 43, 1], torch.bfloat16, 2e-2
)
SMALL = Workload((128, 2, 4, 32, 32), [150, 64, 41, 1], torch.float32, 1e-4)
DECODE_STEPS = 8


@contextlib.contextmanager
def progress(label: str) -> Iterator[None]:
    """Show the time that passes during work which reports nothing itself."""
    done = threading.Event()
    with tqdm(desc=label, bar_format="{desc} [{elapsed}]") as bar:

        def tick() -> None:
            while not done.wait(1 if sys.stderr.isatty() else 10):
                bar.refresh()

        ticker = threading.Thread(target=tick)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()


def relative_error(got: Tensor, want: Tensor) -> float:
    return ((got.float() - want).norm() / want.norm()).item()


def seconds_per_call(call: Callable[[], object], graphed: bool, repeats: int = 20) -> float:
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        call = graph.replay
    wait = torch.cuda.synchronize if graphed else lambda: None
    call()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


@torch.no_grad()
def serve(layer: GatedDeltaNet, workload: Workload) -> bool:
    """Print the report, and return whether every error is within the workload's limit."""
    device, sequences, tokens = layer.A_log.device, len(workload.lengths), sum(workload.lengths)
    reference = copy.deepcopy(layer).float()
    reference.backend = "reference"
    pool, reference_pool = layer.new_pool(2 * sequences), reference.new_pool(2 * sequences)
    with device:
        slots = torch.randperm(2 * sequences)[:sequences]
        cu_seqlens = torch.tensor([0, *itertools.accumulate(workload.lengths)])
        prompts = torch.randn(1, tokens, layer.hidden_size, dtype=workload.dtype)
        steps = torch.randn(DECODE_STEPS, sequences, layer.hidden_size, dtype=workload.dtype)

    prefill = torch.compile(layer.prefill, fullgraph=True)
    decode = torch.compile(layer.decode, fullgraph=True)
    with progress("Compiling and running prefill"):
        prefilled = prefill(prompts, pool, slots, cu_seqlens)
    with progress("Compiling and running decode"):
        decoded = torch.stack([decode(x, pool, slots) for x in steps])
    with progress("Running the fp32 reference"):
        want_prefilled = reference.prefill(prompts.float(), reference_pool, slots, cu_seqlens)
        want_decoded = [reference.decode(x, reference_pool, slots) for x in steps.float()]
    errors = {
        "prefill": relative_error(prefilled, want_prefilled),
        "decode": relative_error(decoded, torch.stack(want_decoded)),
        "state": relative_error(pool.recurrent, reference_pool.recurrent),
    }

    backends = dict.fromkeys(("conv", "norm"), choose_backend(layer.norm.backend, device))
    head_dims = workload.sizes[3:]
    backends["prefill"] = choose_chunked_backend(layer._rule_backend(prompts), prompts, *head_dims)
    backends["decode"] = choose_update_backend(layer.backend, pool.recurrent)
    graphed = "reference" not in backends.values()  # references read cu_seqlens on the host
    prefill_time = seconds_per_call(lambda: prefill(prompts, pool, slots, cu_seqlens), graphed)
    decode_time = seconds_per_call(lambda: decode(steps[0], pool, slots), graphed)
    timer = " (CUDA graph)" if graphed else ""
    report = {
        "Backends": ", ".join(f"{part} {backend}" for part, backend in backends.items()),
        "Graph breaks": f"{graph_break_count()}, in {compiled_graph_count()} compiled graphs",
        "Relative error": ", ".join(f"{part} {error:.1e}" for part, error in errors.items()),
        "Prefill": f"{tokens} tokens in {sequences} sequences: {prefill_time * 1e3:.2f} ms, "
        f"{tokens / prefill_time:,.0f} tokens/s{timer}",
        "Decode": f"{sequences} sequences: {decode_time * 1e6:.0f} us a step, "
        f"{sequences / decode_time:,.0f} tokens/s{timer}",
    }
    for name, line in report.items():
        print(f"{name + ':':16}{line}")
    return all(error <= workload.error_limit for error in errors.values())


def main() -> None:
    if sys.argv[1:2] == ["warmup"]:
        return warmup_command.main(sys.argv[2:])
    epilog = "`python -m gdn_ops warmup` fills the kernel caches for a model."
    parser = argparse.ArgumentParser(prog="python -m gdn_ops", description=__doc__, epilog=epilog)
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    backend = parser.parse_args().backend
    if torch.cuda.is_available():
        device, workload, where = torch.device("cuda"), QWEN3_NEXT, torch.cuda.get_device_name()
    else:
        device, workload = torch.device("cpu"), SMALL
        where = "no GPU found, so this is a small layer on the CPU path"
    try:
        choose_backend(backend, device, unsupported_reason=None)
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(0)
    layer = GatedDeltaNet(*workload.sizes, backend=backend, device=device, dtype=workload.dtype)
    hidden, H, HV, K, _ = workload.sizes
    print(f"{'Device:':16}{where} (torch {torch.__version__})")
    print(f"{'Layer:':16}hidden {hidden}, {H}/{HV} heads of {K}, {workload.dtype}", flush=True)
    if not serve(layer, workload):
        sys.exit(f"The error against the reference exceeds {workload.error_limit:.0e}.")


if __name__ == "__main__":
    main()
