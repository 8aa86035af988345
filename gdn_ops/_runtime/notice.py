"""Tells a person at a terminal, once, why a call is taking long."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

PATIENCE = 2.0  # seconds. Soon after, CuTe DSL takes the GIL until it is done
NOTICE = "gdn_ops: compiling kernels for a first call; they will be cached on disk"
_was_given = threading.Event()


def _give_notice() -> None:
    if not _was_given.is_set():
        _was_given.set()
        print(NOTICE, file=sys.stderr, flush=True)


@contextlib.contextmanager
def announced() -> Iterator[None]:
    """Around work that may compile."""
    timer = threading.Timer(PATIENCE, _give_notice)
    if os.isatty(2) and not _was_given.is_set():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
