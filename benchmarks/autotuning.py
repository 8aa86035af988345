"""Has the peers' autotuners compile while the card is shared, and choose once it is quiet."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import triton
import triton.testing
from torch._inductor.utils import clear_caches
from triton.runtime.autotuner import Autotuner

# Peers must not store the choices that they make on a shared card, and fla must run its own
# kernels even when FlashQLA is installed.
ENVIRONMENT = {
    "FLA_CACHE_RESULTS": "0",
    "FLA_FLASH_QLA": "0",
    "FLASHINFER_LOGGING_LEVEL": "warning",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TRITON_CACHE_AUTOTUNING": "0",
}


@contextlib.contextmanager
def compiling_only(keep_graphs: bool = False) -> Iterator[None]:
    """Autotuners inside compile their configurations side by side and time none of them.

    Whatever they choose is forgotten on the way out. So are compiled graphs, with Inductor's own
    choices, unless they are too costly to trace again.
    """
    tuners, prune = [], Autotuner.prune_configs

    def compile_configs(tuner: Autotuner, kwargs: dict[str, Any]) -> list[triton.Config]:
        tuners.append(tuner)
        configs = prune(tuner, kwargs)
        with (
            ThreadPoolExecutor(os.cpu_count()) as threads,
            triton.AsyncCompileMode(threads, ignore_errors=True),
        ):
            for config in configs:
                # A configuration that cannot compile is the autotuner's to judge, just after this.
                with contextlib.suppress(Exception):
                    options = {**kwargs, **config.all_kwargs(), "warmup": True}
                    tuner.fn.run(*tuner.nargs.values(), **options)
        return configs

    def launch_once(_: Autotuner, launch: Any, quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return [0.0] * len(quantiles)

    try:
        with (
            mock.patch.multiple(Autotuner, prune_configs=compile_configs, do_bench=launch_once),
            torch._inductor.config.patch(autotune_local_cache=False),
        ):
            yield
    finally:
        for tuner in tuners:
            tuner.cache.clear()
        if not keep_graphs:
            torch.compiler.reset()
            clear_caches()


def tuning_briefly() -> contextlib.AbstractContextManager[object]:
    """Autotuners inside time a configuration for 10 ms, not 125: still dozens of launches."""

    def bench(_: Autotuner, launch: Any, quantiles: tuple[float, ...]) -> list[float]:
        return triton.testing.do_bench(launch, warmup=2, rep=8, quantiles=quantiles)

    return mock.patch.object(Autotuner, "do_bench", bench)
