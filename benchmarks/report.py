"""Turns results into Markdown tables and a plot. Needs no GPU."""

import math
from collections.abc import Iterable
from pathlib import Path

from benchmarks.results import Entry, Results
from benchmarks.row import OURS

FIGURES = {"device_us": "Device µs", "tb_per_s": "TB/s", "host_us": "Host µs", "peak_mib": "MiB"}
YARDSTICKS = {"plain pass", "separately"}  # contenders that are no other library
LEGEND = (
    "× peer: the fastest peer's time over ours, so above 1 we are faster; * marks two times from "
    "different runs.\nMiB: peak memory, results included."
)


def fastest_peer(entries: dict[str, Entry]) -> str | None:
    peers = [name for name in entries if not name.startswith(OURS) and "device_us" in entries[name]]
    return min(peers, key=lambda name: entries[name]["device_us"], default=None)


def tables(results: Results, suites: Iterable[str]) -> str:
    parts = [f"## {suite}\n\n{_table(results.suites[suite])}" for suite in suites]
    return "\n\n".join([f"# {results.card}", *parts, LEGEND])


def _table(rows: dict[str, dict[str, Entry]]) -> str:
    lines = [["Row", "Contender", *FIGURES.values(), "× peer", "Notes"]]
    for row, entries in rows.items():
        for position, (name, entry) in enumerate(entries.items()):
            figures = [_number(entry[key]) if key in entry else "" for key in FIGURES]
            label = "" if position else row
            lines.append([label, name, *figures, _ratio(name, entries), _notes(entry)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = len("Notes")  # one long reason should not widen every line
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _ratio(name: str, entries: dict[str, Entry]) -> str:
    peer, entry = fastest_peer(entries), entries[name]
    if peer is None or not name.startswith(OURS) or "device_us" not in entry:
        return ""
    mark = "" if entry["run"] == entries[peer]["run"] else "*"
    return f"{entries[peer]['device_us'] / entry['device_us']:.2f}{mark} ({peer})"


def _notes(entry: Entry) -> str:
    notes = [f"{name} {_number(value)}" for name, value in entry.get("extras", {}).items()]
    notes += [f"{fault}: {entry[fault]}" for fault in ("missing", "failed") if fault in entry]
    return ", ".join(notes).replace("|", "/")


def plot_summary(results: Results, path: Path) -> None:
    """A line a suite, and on it a dot for each row of the default input that has a peer."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.18 * len(results.suites)), layout="constrained")
    axes = figure.subplots()
    labels: list[str] = []
    for suite, rows in results.suites.items():
        races = [
            (peer, entries[peer]["device_us"] / entries[OURS]["device_us"])
            for row, entries in rows.items()
            if not row.startswith(tuple(f"{shape} " for shape in rows))
            and (
                peer := fastest_peer({name: entries[name] for name in entries.keys() - YARDSTICKS})
            )
            and "device_us" in entries.get(OURS, {})
        ]
        if races:
            peers, ratios = zip(*races, strict=True)
            axes.scatter(ratios, [len(labels)] * len(ratios), color="tab:blue", alpha=0.6)
            labels.append(f"{suite}, against {', '.join(sorted(set(peers)))}")
    axes.axvline(1, color="darkgray")
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 4], [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{results.card}: our speed over the fastest peer's, a dot for each row")
    figure.savefig(path, dpi=100)


def plot(results: Results, path: Path) -> None:
    """A panel a suite: each contender's speed as a share of the fastest on its row."""
    from matplotlib.figure import Figure

    heights = [sum(len(row) + 1 for row in rows.values()) + 3 for rows in results.suites.values()]
    figure = Figure(figsize=(9, 0.5 + 0.16 * sum(heights)), layout="constrained")
    figure.suptitle(f"{results.card}: speed as a share of each row's fastest")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (suite, rows) in zip(panels, results.suites.items(), strict=True):
        top, middles = 0, []
        for entries in rows.values():
            best = min(entry.get("device_us", math.inf) for entry in entries.values())
            middles.append(top + (len(entries) - 1) / 2)
            for y, (name, entry) in enumerate(entries.items(), top):
                if "device_us" in entry:
                    share, label = best / entry["device_us"], f"{_number(entry['device_us'])} µs"
                else:
                    share, label = 0, "missing" if "missing" in entry else "failed"
                axes.barh(y, share, color="tab:blue" if name.startswith(OURS) else "darkgray")
                axes.text(share + 0.01, y, f"{name}: {label}", va="center", fontsize=7)
            top += len(entries) + 1
        axes.set_yticks(middles, list(rows), fontsize=8)
        axes.set(title=suite, xlim=(0, 1.5), ylim=(top - 1, -1), xticks=[0, 0.25, 0.5, 0.75, 1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
