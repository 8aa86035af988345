"""Warms jobs side by side, then lets them measure one at a time."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait

from benchmarks.autotuning import ENVIRONMENT
from benchmarks.results import Entry
from benchmarks.suites import Job
from benchmarks.worker import work

Work = Callable[[Job, Connection], None]


def run_jobs(
    jobs: Sequence[Job], workers: int, timeout: float, work: Work = work
) -> Iterator[tuple[Job, str, Entry]]:
    """Yield each row's entry as it comes. `timeout` bounds warming, and each measurement."""
    os.environ.update(ENVIRONMENT)
    # Import torch once for all. The server cannot preload a module that runs as `__main__`.
    multiprocessing.set_forkserver_preload(["benchmarks.worker", work.__module__])
    for first in range(0, len(jobs), workers):
        wave = [_Worker(job, work) for job in jobs[first : first + workers]]
        try:
            _await_warm(wave, timeout)
            for worker in wave:
                yield from worker.measure(timeout)
        finally:
            for worker in wave:
                worker.stop("stopped")


class _Worker:
    def __init__(self, job: Job, work: Work) -> None:
        context = multiprocessing.get_context("forkserver")
        self.job, self.fault = job, ""
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(job, theirs))
        self.process.start()
        theirs.close()

    def receive(self, timeout: float) -> Entry:
        if not self.fault:
            try:
                if self.pipe.poll(timeout):
                    return self.pipe.recv()
                self.stop(f"no answer within {timeout:g} s")
            except (EOFError, ConnectionError):
                self.process.join()
                self.fault = f"its process ended with status {self.process.exitcode}"
        return {"failed": self.fault}

    def measure(self, timeout: float) -> Iterator[tuple[Job, str, Entry]]:
        if not self.fault and self.process.is_alive():
            self.pipe.send("start")
        for row in self.job.rows:
            yield self.job, row, self.receive(timeout)
        self.stop("finished")

    def stop(self, reason: str) -> None:
        self.fault = self.fault or reason
        self.process.kill()
        self.process.join()


def _await_warm(wave: list[_Worker], timeout: float) -> None:
    start, cold = time.monotonic(), {worker.pipe: worker for worker in wave}
    print(f"Compiling in {len(wave)} processes; peers can take minutes", file=sys.stderr)
    while cold and (ready := wait(list(cold), max(0, start + timeout - time.monotonic()))):
        for pipe in [pipe for pipe in cold if pipe in ready]:
            worker = cold.pop(pipe)
            worker.receive(0)
            elapsed = time.monotonic() - start
            print(f"{elapsed:5.0f} s  {len(cold):2} left  {worker.job}", file=sys.stderr)
    for worker in cold.values():
        worker.stop(f"still compiling after {timeout:g} s")
