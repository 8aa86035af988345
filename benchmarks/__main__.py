"""Times gdn_ops beside its peers, and prints a table and draws a plot of the results."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from benchmarks.report import plot, plot_summary, tables
from benchmarks.results import DEFAULT_FOLDER, Results
from benchmarks.runner import run_jobs
from benchmarks.suites import all_rows, plan


def main(argv: Sequence[str] | None = None) -> None:
    known = sorted({suite for suite, _ in all_rows()})
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(known)}; all by default")
    add("--rows", nargs="+", default=[], metavar="PATTERN", help="such as '16/32*'")
    add("--contenders", nargs="+", default=[], metavar="PATTERN", help="such as 'gdn_ops*' fla")
    add("--results", type=Path, default=DEFAULT_FOLDER, metavar="FOLDER", help="where files go")
    add("--workers", type=int, default=os.cpu_count() or 1, help="processes that compile at once")
    add("--timeout", type=float, default=900, help="seconds for compiling, and for each row")
    add("--render", action="store_true", help="only show the stored results; needs no GPU")
    options = parser.parse_args(argv)
    if unknown := set(options.suites) - set(known):
        parser.error(f"suites must be among {known}, got {sorted(unknown)}")
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")

    if options.render:
        if not (paths := sorted(options.results.glob("*.json"))):
            parser.error(f"there are no results in {options.results}")
        for path in paths:
            show(Results(path), options.suites or known)
        return
    if not (jobs := plan(all_rows().values(), options.suites, options.rows, options.contenders)):
        parser.error("--rows and --contenders select nothing")
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device; --render shows the stored results")
    results = Results.of_card(options.results, torch.cuda.get_device_name())
    run = results.begin_run()
    for job, row, entry in run_jobs(jobs, options.workers, options.timeout):
        results.record(run, job.suite, row, job.contender, entry)
        if row == job.rows[-1]:
            print(f"measured {job}", file=sys.stderr)
    show(results, {job.suite for job in jobs})


def show(results: Results, suites: Collection[str]) -> None:
    print(tables(results, [suite for suite in results.suites if suite in suites]))
    print(f"\nResults: {results.path}")
    if importlib.util.find_spec("matplotlib") is None:
        print("No plot: matplotlib is not installed")
        return
    plot(results, picture := results.path.with_suffix(".png"))
    plot_summary(results, summary := picture.with_stem(f"{picture.stem}-summary"))
    print(f"Plots: {picture}, {summary}")


if __name__ == "__main__":
    main()
