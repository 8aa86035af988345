"""One job's process: it compiles beside the others, waits for its turn, and then measures."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from benchmarks.autotuning import compiling_only
from benchmarks.results import Entry
from benchmarks.row import Row
from benchmarks.suites import Job, all_rows
from benchmarks.timer import device_us, host_us, input_sets, peak_mib


def work(job: Job, runner: Connection) -> None:
    """Send word when warm, wait for word to start, then send each row's entry in order."""
    sys.stdout = sys.stderr  # peers print, and the runner's stdout is the table
    rows = [all_rows()[job.suite, name] for name in job.rows]
    with compiling_only():
        entries = [{} if row.large else warm(row, job.contender) for row in rows]
    torch.cuda.empty_cache()
    runner.send("warm")
    runner.recv()
    for row, entry in zip(rows, entries, strict=True):
        if not entry:
            measure(row, job.contender, entry)
        runner.send(entry)


def warm(row: Row, contender: str) -> Entry:
    """An empty entry, or one that says why the contender cannot run."""
    entry: Entry = {}
    with recording_errors(entry, f"{row.suite} {row.name} {contender}"):
        row.contenders[contender]()()
        torch.cuda.synchronize()
    return entry


def measure(row: Row, contender: str, entry: Entry) -> None:
    with recording_errors(entry, f"{row.suite} {row.name} {contender}"):
        torch.manual_seed(0)
        calls = [row.contenders[contender]() for _ in range(input_sets(row.traffic))]
        entry["device_us"] = device_us(calls)
        entry["tb_per_s"] = row.traffic / entry["device_us"] / 1e6
        entry["host_us"] = host_us(calls[0])
        entry["peak_mib"] = peak_mib(calls[0])
        if contender in row.extras:
            entry["extras"] = row.extras[contender]()


@contextlib.contextmanager
def recording_errors(entry: Entry, label: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        entry["missing"] = str(error)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        entry["failed"] = f"{type(error).__name__}: {summary}"[:200]
        print(f"{label} failed:\n{traceback.format_exc(-12)[-4000:]}", file=sys.stderr)
