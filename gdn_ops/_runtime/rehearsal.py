"""Finds the kernels of a first call before it is made, and compiles them side by side.

In a rehearsal, ops allocate as usual but launch nothing, and so return uninitialised results.
Triton's kernels compile in threads. One CuTe DSL kernel compiles in the caller's thread, and others
in processes. A rehearsal only saves time: what it misses or fails at is left to the call itself.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from gdn_ops._runtime import cute_cache, torch_private
from gdn_ops._runtime.launch import PLAIN_TYPES
from gdn_ops._runtime.notice import announced
from gdn_ops._runtime.triton_launchers import make_loading_thread_safe

DEVICE_TYPES = ("cuda",)
# Seconds. Compiling threads give up the GIL at every system call, and wait this long for it.
SWITCH_INTERVAL = 2e-4
_rehearsed: set[Hashable] = set()
_switching = threading.Lock()
_threads: ContextVar[ThreadPoolExecutor | None] = ContextVar("threads", default=None)


def is_active() -> bool:
    return cute_cache.wanted.get() is not None


def is_first(name: str, values: Sequence[Any]) -> bool:
    """True once for each kind of call. The kinds are coarse, since every call pays for the test."""
    like = values[0]
    if like.device.type not in DEVICE_TYPES or is_active():
        return False
    trains = torch.is_grad_enabled(), like.requires_grad
    key = name, like.device, like.dtype, like.shape[-1:], trains, *map(type, values)
    if key in _rehearsed or like.numel() == 0:
        return False
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # other threads must not load kernels now
    _rehearsed.add(key)
    return True


def rehearse_if_first(name: str, values: Sequence[Any], run: Callable[..., Any]) -> None:
    """Rehearses `run(*values)`, which calls ops, and the backward of its first result, if any.

    Where something could see that, each op is left to rehearse itself, below the dispatcher.
    """
    if torch_private.is_observed() or torch_private.has_dispatch_mode():
        return
    if torch_private.is_in_backward():  # a nested one may run others' nodes, which must launch
        return
    if type(values[0]) not in PLAIN_TYPES or not is_first(name, values):
        return
    if all(type(x) in PLAIN_TYPES for x in values if isinstance(x, Tensor)):
        _rehearse_on_new_leaves(values, run)


@torch.compiler.disable  # a frame that Dynamo compiled would launch its kernels
def _rehearse_on_new_leaves(values: Sequence[Any], run: Callable[..., Any]) -> None:
    """The caller's tensors keep their gradients, and their hooks are not called."""

    def trains(x: Any) -> bool:
        return torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad

    # A checkpoint counts the tensors that are saved under its hooks.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with announced(), contextlib.suppress(RuntimeError), own_hooks:  # hooks may be disabled
        values = [x.detach().requires_grad_() if trains(x) else x for x in values]
        rehearse(lambda: run(*values), list(filter(trains, values)))


def rehearse(run: Callable[[], Any], leaves: Sequence[Tensor] = ()) -> None:
    """It does not wait for CuTe DSL kernels of the backward to `leaves`, which may never run."""
    with _compiling_triton(), contextlib.suppress(Exception):  # the call itself will raise it
        with finding_cute_kernels() as wanted:
            results, needed_now = run(), list(wanted)
            if leaves and not torch.is_anomaly_enabled():  # which would report uninitialised NaNs
                result = results if isinstance(results, Tensor) else results[0]
                if result.requires_grad:
                    torch.autograd.grad(result, leaves, result, allow_unused=True)
        # A process starts by importing torch, so the caller has the kernel that it needs first.
        own = next((x for x in needed_now if not cute_cache.is_at_hand(x)), None)
        for entry in wanted:
            if entry is not own:
                cute_cache.compile_elsewhere(entry)
        if own is not None:
            cute_cache.cached_kernel(*own)


@contextlib.contextmanager
def finding_cute_kernels() -> Iterator[list[cute_cache.Entry]]:
    """Ops are rehearsed inside. Yields the kernels that they ask for and are not in memory."""
    wanted: list[cute_cache.Entry] = []
    token = cute_cache.wanted.set(wanted)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # the mode belongs to this thread
            yield wanted
    finally:
        cute_cache.wanted.reset(token)


@contextlib.contextmanager
def _compiling_triton() -> Iterator[None]:
    """No thread outlives this, since the caller may go on to capture a CUDA graph or to fork."""
    make_loading_thread_safe()
    with contextlib.ExitStack() as stack:
        if _switching.acquire(blocking=False):
            stack.callback(_switching.release)
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_INTERVAL)
            if gc.isenabled():  # the compilers' objects would start many full collections
                stack.callback(gc.enable)
                gc.disable()
        threads = stack.enter_context(ThreadPoolExecutor(len(os.sched_getaffinity(0))))
        stack.callback(_threads.reset, _threads.set(threads))
        yield


class _Pointer:
    """What Triton reads of a tensor to compile. A waiting job must not keep scratch alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.address = tensor.dtype, tensor.data_ptr()

    def data_ptr(self) -> int:
        return self.address


def compile_triton(kernel: Any, arguments: Sequence[Any], named: dict[str, Any]) -> None:
    """In place of a launch."""

    def stand_in(x: Any) -> Any:
        return _Pointer(x) if isinstance(x, Tensor) else x

    if (threads := _threads.get()) is not None:
        device = next(x.get_device() for x in (*arguments, *named.values()) if torch.is_tensor(x))
        named = {name: stand_in(x) for name, x in named.items()}
        threads.submit(_load_triton, kernel, device, list(map(stand_in, arguments)), named)


def _load_triton(kernel: Any, device: int, arguments: list[Any], named: dict[str, Any]) -> None:
    with torch.cuda.device(device):
        compiled = kernel.run(*arguments, grid=None, warmup=True, **named)
        compiled[1, 1, 1]  # builds its launcher, with a C compiler
