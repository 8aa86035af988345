"""Loads the backward's scan kernel, and lets a first call compile its slow kernels side by side."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._library.triton import set_wrap_triton_enabled

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel, is_in_memory
from gdn_ops._runtime.launch import on_device_of
from gdn_ops._runtime.sequences import Sequences
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.hopper.backward.variant import Variant
from gdn_ops.chunk.plan import Plan
from gdn_ops.chunk.prepare_triton import new_prepared
from gdn_ops.chunk.repeat_gradients_triton import launch_repeat_gradients


def _scan_entry(call: DeltaRule) -> tuple[Callable[[Variant, str], Any], Variant, int]:
    from gdn_ops.chunk.hopper.backward.kernel_cute import compile_backward

    return compile_backward, Variant(call.q.dtype, call.l2norm_qk), 90


def load_scan_kernel(call: DeltaRule) -> Kernel:
    return cached_kernel(*_scan_entry(call))


def _compile_repeats(
    call: DeltaRule, sequences: Sequences, plan: Plan, d_output: Tensor, d_final: Tensor | None
) -> None:
    """A launch for no sequence compiles the kernel and runs nothing."""
    nothing = sequences._replace(number=0)
    prepared, snapshots = new_prepared(call.k[:0], nothing, plan), call.v.new_empty(0)
    with on_device_of(call.v), set_wrap_triton_enabled(False):  # as in the op's own thread
        launch_repeat_gradients(call, nothing, plan, prepared, d_output, d_final, snapshots, None)


def _gains_from_threads(call: DeltaRule) -> bool:
    """During a capture, another thread must not allocate."""
    is_first = call.v.is_cuda and not is_in_memory(*_scan_entry(call))
    return is_first and not torch.cuda.is_current_stream_capturing()


def _attempt(job: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # the kernel's real launch will raise it
        job()


@contextlib.contextmanager
def compiling_later_kernels(
    call: DeltaRule, sequences: Sequences, plan: Plan, d_output: Tensor, d_final: Tensor | None
) -> Iterator[None]:
    """The scan and the repeats compile while the body compiles and launches what precedes them."""
    jobs: list[Callable[[], object]] = []
    if _gains_from_threads(call):
        repeats = partial(_compile_repeats, call, sequences, plan, d_output, d_final)
        jobs = [repeats, partial(load_scan_kernel, call)]
    with contextlib.ExitStack() as running:
        for job in jobs:
            thread = threading.Thread(target=_attempt, args=(job,))
            thread.start()
            running.callback(thread.join)
        yield
