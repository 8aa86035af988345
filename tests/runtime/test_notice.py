"""The notice that kernels are compiling."""

import threading
from unittest import mock

import pytest

from gdn_ops._runtime import notice


@pytest.mark.parametrize(
    ("is_terminal", "patience", "count"), [(True, 0, 1), (False, 0, 0), (True, 60, 0)]
)
def test_only_a_terminal_hears_of_a_long_compilation_and_once(is_terminal, patience, count, capsys):
    given = threading.Event()
    with (
        mock.patch("os.isatty", lambda descriptor: is_terminal),
        mock.patch.multiple(notice, PATIENCE=patience, _was_given=given),
    ):
        for _ in range(2):
            with notice.announced():
                given.wait(10 if count else 0.02)
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join(10)
            assert not thread.is_alive()
    assert capsys.readouterr().err.count(notice.NOTICE) == count
