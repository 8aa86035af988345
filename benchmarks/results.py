"""One card's results as a JSON file, merged across runs."""

import contextlib
import datetime
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

import gdn_ops

# "device_us", "tb_per_s", "host_us", "peak_mib" and "extras", or "missing" or "failed" with the
# reason; and the "run" that it came from.
Entry = dict[str, Any]

DEFAULT_FOLDER = Path(__file__).parent / "results"
PACKAGES = (
    "torch",
    "triton",
    "nvidia-cutlass-dsl",
    "fla-core",
    "flashinfer-python",
    "flash-qla",
    "nvidia-cudnn-frontend",
    "attn-gym",
    "quack-kernels",
    "liger-kernel",
    "tilelang",
    "transformers",
    "vllm",
    "sglang",
)


class Results:
    def __init__(self, path: Path, card: str = "") -> None:
        self.path = path
        stored = json.loads(path.read_text()) if path.exists() else {}
        self.card: str = stored.get("card", card)
        self.runs: dict[str, dict[str, str]] = stored.get("runs", {})  # start -> package versions
        self.suites: dict[str, dict[str, dict[str, Entry]]] = stored.get("suites", {})

    @classmethod
    def of_card(cls, folder: Path, card: str) -> "Results":
        return cls(folder / f"{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json", card)

    def begin_run(self) -> str:
        run = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.runs[run] = {"gdn_ops": gdn_ops.__version__}
        for package in PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                self.runs[run][package] = importlib.metadata.version(package)
        return run

    def record(self, run: str, suite: str, row: str, contender: str, entry: Entry) -> None:
        """Save at once. A peer that is absent today keeps the figures that it had."""
        entries = self.suites.setdefault(suite, {}).setdefault(row, {})
        if "missing" not in entry or "device_us" not in entries.get(contender, {}):
            entries[contender] = {**entry, "run": run}
        self._save()

    def _save(self) -> None:
        rows = (entries for suite in self.suites.values() for entries in suite.values())
        cited = {entry["run"] for entries in rows for entry in entries.values()}
        runs = {run: versions for run, versions in self.runs.items() if run in cited}
        text = json.dumps({"card": self.card, "runs": runs, "suites": self.suites}, indent=1)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")  # a kill must not leave half a file
        partial.write_text(text + "\n")
        partial.replace(self.path)
