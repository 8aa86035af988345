"""Finds the rows of every family file, and divides them among worker processes."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import benchmarks
from benchmarks.row import Row


class Job(NamedTuple):
    """One process's work. Contenders never share one: a fault in one would stop the others."""

    suite: str
    contender: str
    rows: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.suite}: {self.contender} ({self.rows[0]}{', ...' * (len(self.rows) > 1)})"


@functools.cache
def all_rows() -> dict[tuple[str, str], Row]:
    """By suite and name."""
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names if name[0] != "_"]
    return {(row.suite, row.name): row for module in modules for row in getattr(module, "ROWS", ())}


def plan(
    rows: Iterable[Row], suites: Sequence[str], names: Sequence[str], contenders: Sequence[str]
) -> list[Job]:
    """The jobs for what the three lists of shell-style patterns select; an empty one takes all."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        if _matches(row.suite, suites) and _matches(row.name, names):
            for contender in row.contenders:
                if _matches(contender, contenders):
                    key = (row.suite, _compiled_for(row), contender)
                    groups.setdefault(key, []).append(row.name)
    return [Job(suite, contender, tuple(group)) for (suite, _, contender), group in groups.items()]


def _compiled_for(row: Row) -> str:
    """Peers compile for minutes: for each shape in training, and each head count in prefill."""
    words = {"train": 2, "prefill": 1, "pooled": 1}.get(row.suite, 0)
    return " ".join(row.name.split()[:words])


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
