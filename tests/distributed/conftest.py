import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    started = Ranks(4)
    yield started
    started.stop()
