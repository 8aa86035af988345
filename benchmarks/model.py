"""Times a Qwen3.5-2B-shaped transformers model, patched and stock: training, prefill and decode.

Run `python -m benchmarks.model`. A time is the wall time of a whole step, the host's included.
"""

import argparse
import copy
import functools
import gc
import importlib
import inspect
import statistics
import sys
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters

from benchmarks.__main__ import show
from benchmarks.autotuning import compiling_only, tuning_briefly
from benchmarks.results import DEFAULT_FOLDER, Entry, Results
from benchmarks.row import OURS
from benchmarks.runner import run_jobs
from benchmarks.suites import Job
from benchmarks.timer import Call, peak_mib
from benchmarks.worker import recording_errors

SUITE = "Qwen3.5-2B"
QWEN3_5_2B = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
# The same layers compile in a fraction of the memory, which the other processes need meanwhile.
STAND_IN = {"vocab_size": 1024, "num_hidden_layers": 4}
CONTENDERS = [f"{name}{mode}" for name in (OURS, "stock", "fla") for mode in ("", " compiled")]
WITH_SDPA = f"{OURS} with sdpa"  # patched, except for attention
MOST_DECODE_STEPS = 128
ROUNDS = 7


class Setup(NamedTuple):
    contender: str
    config: dict[str, Any] = QWEN3_5_2B
    tokens: int = 2048
    device: str = "cuda"

    @property
    def is_compiled(self) -> bool:
        return self.contender.endswith("compiled")

    def new_model(self) -> Any:
        from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

        from gdn_ops.adapters.transformers import patch

        with torch.device(self.device):
            config = Qwen3_5TextConfig(**self.config)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if self.contender.startswith(OURS):
            patch(model, parts=["mixers", "norms"] if self.contender == WITH_SDPA else None)
        if self.is_compiled:
            for index, layer in enumerate(model.model.layers):
                _compile_layer(layer, index)
        return model

    def draw_tokens(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.config["vocab_size"], shape, device=self.device)


def choose_delta_rule(with_fla: bool) -> None:
    """For the whole process: transformers looks for fla when a model's module is first loaded."""
    if with_fla:
        importlib.import_module("fla.ops.gated_delta_rule")
    else:
        sys.modules["fla"] = None  # type: ignore[assignment]
    from transformers.integrations import hub_kernels
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    # It falls back to its own code, whatever went wrong with fla.
    package = "fla" if with_fla else "transformers"
    for rule in (modeling.torch_chunk_gated_delta_rule, modeling.torch_recurrent_gated_delta_rule):
        chosen = inspect.getclosurevars(rule).nonlocals["implementation"].__module__
        if chosen.partition(".")[0] != package:
            raise RuntimeError(f"transformers must run the delta rule of {package}, got {chosen}")
    # Under torch 2.11's compile, `is_exporting()` is true. transformers would then leave fla out,
    # and replace its own triangular solve by a loop over rows.
    hub_kernels.is_torchdynamo_exporting = modeling.is_torchdynamo_exporting = lambda: False


def _compile_layer(layer: Any, index: int) -> None:
    """Layers of a kind share one graph, which saves minutes of compiling the whole model.

    A graph is specialised on its layer's index, so each is made layer 0 of its own part of a cache.
    """
    for module in layer.modules():
        if hasattr(module, "layer_idx"):
            module.layer_idx = 0
    compiled = torch.compile(layer.forward, dynamic=False)

    def forward(x: torch.Tensor, **keywords: Any) -> torch.Tensor:
        for name in ("cache", "past_key_values"):
            if keywords.get(name) is not None:
                keywords[name] = part = copy.copy(keywords[name])
                part.layers = [part.layers[index]]
        return compiled(x, **keywords)

    layer.forward = forward


def train(setup: Setup) -> Call:
    ids = setup.draw_tokens(2, setup.tokens)
    return _training_step(setup, input_ids=ids, labels=ids)


def train_on_one_row(setup: Setup, samples: int) -> Call:
    """Eight times the tokens, with the loss on the last eighth, so that the logits fit."""
    ids = setup.draw_tokens(1, 8 * setup.tokens)
    positions = torch.arange(ids.shape[1], device=setup.device) % (ids.shape[1] // samples)
    loss = {"labels": ids[:, -setup.tokens :], "logits_to_keep": setup.tokens}
    return _training_step(setup, input_ids=ids, position_ids=positions[None], **loss)


def _training_step(setup: Setup, **inputs: Any) -> Call:
    model = setup.new_model().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> torch.Tensor:
        loss = model(**inputs, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def prefill(setup: Setup) -> Call:
    model, ids = setup.new_model().eval(), setup.draw_tokens(4, setup.tokens)
    return torch.no_grad()(lambda: model(ids, use_cache=True, logits_to_keep=1).logits)


@torch.no_grad()
def decode(setup: Setup) -> Call:
    """Eager with a dynamic cache; compiled with a static one, and replayed from a CUDA graph."""
    from transformers import DynamicCache, StaticCache

    model, ids = setup.new_model().eval(), setup.draw_tokens(8, 1)
    if setup.is_compiled:
        cache = StaticCache(model.config, setup.tokens + MOST_DECODE_STEPS)
    else:
        cache = DynamicCache(config=model.config)
    _fill(cache, model, len(ids), setup)
    step = torch.no_grad()(lambda: model(ids, past_key_values=cache).logits)
    return _replayed(step) if setup.is_compiled and setup.device == "cuda" else step


def _fill(cache: Any, model: Any, batch: int, setup: Setup) -> None:
    """As after a prompt, without compiling the kernels of a prefill."""

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, device=setup.device, dtype=torch.bfloat16)

    for index, layer in enumerate(model.model.layers):
        if mixer := getattr(layer, "linear_attn", None):
            window = draw(mixer.conv_dim, setup.tokens)
            state = draw(mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)
            cache.update_conv_state(window, index, conv_kernel_size=mixer.conv_kernel_size)
            cache.update_recurrent_state(state.float(), index)
        else:
            shape = (model.config.num_key_value_heads, setup.tokens, model.config.head_dim)
            cache.update(draw(*shape), draw(*shape), index)


def _replayed(step: Call) -> Call:
    """The graph is captured at the second call, when the autotuners have the card to themselves."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    results: list[object] = []

    def call() -> object:
        if len(results) < 2:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                results.append(step())
            torch.cuda.synchronize()
            if len(results) < 2:
                return results[0]
            with torch.cuda.graph(graph, stream=stream):
                results[1] = step()
        graph.replay()
        return results[1]

    return call


TASKS: dict[str, Callable[[Setup], Call]] = {
    "decode 8x1 after 2048": decode,
    "prefill 4x2048": prefill,
    "train 2x2048": train,
    "attention 1x16384": functools.partial(train_on_one_row, samples=1),
    "attention 128x128 packed": functools.partial(train_on_one_row, samples=128),
}


def contenders_of(row: str) -> list[str]:
    return [OURS, WITH_SDPA] if row.startswith("attention") else CONTENDERS


def wall_us(call: Call, repeats: int) -> float:
    """The median of several rounds."""
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats * 1e6)
    return statistics.median(times)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def work(job: Job, runner: Connection) -> None:
    """As `worker.work`, for one row."""
    sys.stdout = sys.stderr
    (row,), setup = job.rows, Setup(job.contender)
    task, label = TASKS[row], f"{row}, {job.contender}"
    if job.contender == "stock compiled" and task is not decode:
        # Its loop over chunks unrolls into hundreds of kernels.
        torch._inductor.config.compile_threads = 8
    if task is decode and not setup.is_compiled:
        # cuDNN would plan anew for every length of the cache, at the peers' expense.
        torch.backends.cuda.enable_cudnn_sdp(False)

    entry: Entry = {}
    with compiling_only(keep_graphs=True), recording_errors(entry, label):
        choose_delta_rule(with_fla=job.contender.startswith("fla"))
        task(setup._replace(config=setup.config | STAND_IN))()
        torch.cuda.synchronize()
    if not entry:  # after a fault on the card, this would raise again
        _free_memory()
    runner.send("warm")
    runner.recv()
    if not entry:
        with tuning_briefly(), recording_errors(entry, label):
            entry.update(_measure(task(setup), 8 if task is decode else 1))
    runner.send(entry)


def _measure(call: Any, repeats: int) -> Entry:
    for _ in range(3):
        if not call().isfinite().all():
            raise FloatingPointError("the result is not finite")
    entry: Entry = {"device_us": wall_us(call, repeats), "peak_mib": peak_mib(call)}
    if graphs := counters["stats"]["unique_graphs"]:
        entry["extras"] = {"graphs": graphs}
    return entry


def plan(tasks: list[str], patterns: list[str]) -> list[Job]:
    """A process for each figure, so that one that fails or never compiles costs no other."""
    rows = [row for row in TASKS if not tasks or row.split()[0] in tasks]
    jobs = [Job(SUITE, name, (row,)) for row in rows for name in contenders_of(row)]
    return [job for job in jobs if any(fnmatchcase(job.contender, each) for each in patterns)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    add, known = parser.add_argument, sorted({row.split()[0] for row in TASKS})
    add("--tasks", nargs="+", default=[], choices=known)
    add("--contenders", nargs="+", default=["*"], metavar="PATTERN", help=f"of {CONTENDERS}")
    add("--results", type=Path, default=DEFAULT_FOLDER / "model", metavar="FOLDER")
    add("--workers", type=int, default=18, help="processes that compile at once")
    add("--timeout", type=float, default=900, help="seconds for compiling, and for each row")
    options = parser.parse_args()
    if not (jobs := plan(options.tasks, options.contenders)):
        parser.error(f"--contenders must match one of {CONTENDERS}, got {options.contenders}")
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device")
    results = Results.of_card(options.results, torch.cuda.get_device_name())
    run, start = results.begin_run(), time.monotonic()
    for job, row, entry in run_jobs(jobs, options.workers, options.timeout, work):
        results.record(run, job.suite, row, job.contender, entry)
        elapsed = time.monotonic() - start
        print(f"{elapsed:5.0f} s  {row}, {job.contender}: {entry}", file=sys.stderr)
    show(results, [SUITE])


if __name__ == "__main__":
    main()
