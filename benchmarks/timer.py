"""The one timer behind every figure."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
ROTATED_BYTES = 400_000_000  # several times the L2 cache of any card


def input_sets(traffic: int) -> int:
    """How many independent inputs keep a call that moves `traffic` bytes out of the cache."""
    return min(100, max(2, ROTATED_BYTES // traffic))


def device_us(calls: Sequence[Call], replays: int = 25) -> float:
    """The median time of one call, from replays of a CUDA graph that holds them all."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        torch.cuda.synchronize()
        # Not `torch.cuda.graph`, whose garbage collection takes longer than the measurement.
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the card busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


def host_us(call: Call, rounds: int = 7, repeats: int = 20) -> float:
    """The median time that an eager call takes to return."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - start) / repeats * 1e6)
    return statistics.median(times)


def peak_mib(call: Call) -> float:
    """The most memory that a call holds at once, its results included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
