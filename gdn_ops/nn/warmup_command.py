"""Fills the disk caches with the kernels of a model's Gated DeltaNet layers.

Without a GPU it compiles the CuTe DSL kernels, which are the slow ones. With one, Triton's too.
"""

import argparse
import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from gdn_ops._runtime import cute_cache
from gdn_ops._runtime.backend import cute_is_installed
from gdn_ops._runtime.checks import INDEX_DTYPES
from gdn_ops._runtime.device import KNOWN_GPUS, simulate
from gdn_ops._runtime.rehearsal import finding_cute_kernels
from gdn_ops.nn import GatedDeltaNet, StatePool
from gdn_ops.nn.warmup import serving_calls, training_calls, warmup

DTYPES = ("bfloat16", "float16", "float32")
HIDDEN_SIZE = 16  # no kernel of ours sees it
SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gdn_ops warmup", description=__doc__)
    add = parser.add_argument
    add("config", type=Path, help="a transformers config.json, or its folder")
    add("--dtype", choices=DTYPES, help="of the model; by default the config's, or bfloat16")
    add("--a-log-dtype", choices=DTYPES, help="of A_log, if it is not the model's")
    add("--dt-bias-dtype", choices=DTYPES, help="of dt_bias, if it is not the model's")
    add("--state-dtype", choices=DTYPES, default="float32", help="of the pool's recurrent states")
    add("--k-contiguous", action="store_true", help="as in new_pool")
    add("--ring-size", type=int, help="as in new_pool")
    add("--tensor-parallel", type=int, default=1, help="ranks that share the heads")
    add("--training", action="store_true", help="compile the backward pass too")
    add("--arch", type=int, choices=KNOWN_GPUS, help="compile for this GPU, CuTe DSL kernels only")
    return parser


def _read_config(path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_text())
        config = config | (config.get("text_config") or {})
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"config must be a JSON file of settings, got {path}: {error}") from None
    for name in SIZES:
        if type(config.get(name)) is not int:
            raise ValueError(
                f"config must describe a Gated DeltaNet model, with an int for {name}, "
                f"got {config.get(name)!r}"
            )
    return config


def _make_layer(options: argparse.Namespace, device: str) -> tuple[GatedDeltaNet, StatePool]:
    config, ranks = _read_config(options.config), options.tensor_parallel
    H, HV, K, V, width = (config[name] for name in SIZES)
    if ranks < 1 or H % ranks:
        raise ValueError(f"--tensor-parallel must divide the {H} key heads, got {ranks}")
    dtype = options.dtype or config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if dtype not in DTYPES:
        raise ValueError(f"config's dtype must be one of {DTYPES}, got {dtype!r}; pass --dtype")
    layer = GatedDeltaNet(
        *(HIDDEN_SIZE, H // ranks, HV // ranks, K, V),
        conv_width=width,
        gate_activation="sigmoid" if config.get("output_gate_type") == "sigmoid" else "silu",
        device=device,
        dtype=getattr(torch, dtype),
    )
    layer.A_log.data = layer.A_log.data.to(getattr(torch, options.a_log_dtype or dtype))
    layer.dt_bias.data = layer.dt_bias.data.to(getattr(torch, options.dt_bias_dtype or dtype))
    return layer, layer.new_pool(
        2,
        state_dtype=getattr(torch, options.state_dtype),
        k_contiguous=options.k_contiguous,
        ring_size=options.ring_size,
    )


def _compile_cute(entries: list[cute_cache.Entry]) -> None:
    for n, entry in enumerate(tqdm(entries, desc="CuTe DSL kernels")):
        for later in entries[n + 1 : n + len(os.sched_getaffinity(0))]:
            cute_cache.compile_elsewhere(later)
        cute_cache.cached_kernel(*entry)


def main(argv: Sequence[str]) -> None:
    options = (parser := _parser()).parse_args(argv)
    on_gpu = options.arch is None and torch.cuda.is_available()
    if not (on_gpu or cute_is_installed()):
        parser.error("without a GPU it needs CuTe DSL 4.8 or later, from our 'cute' extra")
    try:
        layer, pool = _make_layer(options, "cuda" if on_gpu else "cpu")
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    calls = [call for group in serving_calls(layer, pool, INDEX_DTYPES) for call in group]
    forwards = [
        step if options.training else run for step, run in training_calls(layer, INDEX_DTYPES)
    ]
    gpu = contextlib.nullcontext() if on_gpu else simulate(options.arch or 90)
    with gpu, finding_cute_kernels() as entries:
        for call in calls + forwards:
            call()
    _compile_cute(entries)
    if not all(map(cute_cache.is_stored, entries)):
        parser.exit(1, f"Could not write to {cute_cache.cache_directory()}.\n")
    print(f"{len(entries)} CuTe DSL kernels are in {cute_cache.cache_directory()}.")
    if not on_gpu:
        print(f"They are for sm_{options.arch or 90}. Triton's will compile on first use.")
        return
    warmup(layer, pool)
    for call in forwards:
        call()
