"""Device-side assertions in the interpreter and the emulator, where they end no process."""

import contextlib
from unittest import mock

_failed = None


def are_expected():
    return _failed is not None


def fail(message):
    if _failed is None:
        raise AssertionError(f"on the device: {message}")
    _failed.add(message)


@contextlib.contextmanager
def failed_assertions():
    """Yields the set of their messages. Kernels run on, as on a GPU they may for a time."""
    with mock.patch(f"{__name__}._failed", set()) as failed:
        yield failed


@contextlib.contextmanager
def asserting(*starts):
    """The kernels inside must fail an assertion that starts so, for each of `starts`."""
    with failed_assertions() as failed:
        yield
    assert all(any(x.startswith(start) for x in failed) for start in starts), failed
