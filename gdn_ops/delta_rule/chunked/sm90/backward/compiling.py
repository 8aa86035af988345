"""Loads the backward's scan kernel, and lets a first call compile it beside the Triton ones."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gdn_ops._runtime.cute_cache import Kernel, cached_kernel, is_in_memory
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Variant


def _scan_entry(call: DeltaRule) -> tuple[Callable[[Variant, str], Any], Variant, int]:
    from gdn_ops.delta_rule.chunked.sm90.backward.kernel_cute import compile_backward

    return compile_backward, Variant(call.q.dtype, call.l2norm_qk), 90


def load_scan_kernel(call: DeltaRule) -> Kernel:
    return cached_kernel(*_scan_entry(call))


def _gains_from_a_thread(call: DeltaRule) -> bool:
    """During a capture, another thread must not allocate."""
    is_first = call.v.is_cuda and not is_in_memory(*_scan_entry(call))
    return is_first and not torch.cuda.is_current_stream_capturing()


def _attempt_to_load(call: DeltaRule) -> None:
    with contextlib.suppress(Exception):  # the kernel's real launch will raise it
        load_scan_kernel(call)


@contextlib.contextmanager
def compiling_scan_kernel(call: DeltaRule) -> Iterator[None]:
    """The scan compiles while the body compiles and launches what precedes it."""
    with contextlib.ExitStack() as running:
        if _gains_from_a_thread(call):
            thread = threading.Thread(target=_attempt_to_load, args=(call,))
            thread.start()
            running.callback(thread.join)
        yield
