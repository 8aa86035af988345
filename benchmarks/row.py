"""What a family file hands to the runner: its `ROWS`."""

import dataclasses
from collections.abc import Callable

from benchmarks.timer import Call

OURS = "gdn_ops"


@dataclasses.dataclass(frozen=True)
class Row:
    suite: str
    name: str
    traffic: int  # the fewest bytes that a call must move
    # Contender -> a function that draws fresh inputs and returns the call to time. Ours have names
    # that start with OURS. A peer imports its package in that function, so it can be missing.
    contenders: dict[str, Callable[[], Call]]
    # Contender -> further figures by name, such as its error against fp64.
    extras: dict[str, Callable[[], dict[str, float]]] = dataclasses.field(default_factory=dict)
    # Too large for several processes to hold at once, so it is not run while they compile.
    large: bool = False
