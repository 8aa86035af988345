"""CUDA-graph capture, and watches for what must not happen on a GPU."""

import contextlib
from unittest import mock

import torch
import triton


def capture(call, warm_ups=1):
    """The graph of `call`, and the result that each replay overwrites."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_ups):
            call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return graph, result


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def no_new_kernels():
    """Fails on any kernel that this process has not used before, even one cached on disk."""

    def refuse(*, repr, **_):
        raise AssertionError(f"compiling {repr}")

    with (
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", refuse),
        mock.patch("gdn_ops._runtime.cute_cache._entry_path", side_effect=AssertionError),
    ):
        yield
