import os

import hypothesis
import pytest
import torch

from gdn_ops._runtime import replay
from tests.harness.assertions import failed_assertions
from tests.harness.targets import INTERPRETER, REFERENCE, TRITON

pytest_plugins = ["tests.harness.fresh_caches", "tests.harness.slow"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# Workers inherit this before they load numpy, whose idle threads would spin on each other's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_generate_tests(metafunc):
    chosen = any(
        mark.args[0] == "target" for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "target" in metafunc.fixturenames and not chosen:
        targets = [REFERENCE, INTERPRETER, TRITON, *getattr(metafunc.module, "MORE_TARGETS", ())]
        metafunc.parametrize("target", targets, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def target(request):
    """Pass `device=target.device` to tensors and `backend=target.backend` to ops."""
    with request.param.activate():
        yield request.param


@pytest.fixture
def past_assertions():
    """An assertion must fail, and kernels run on. On a GPU it would end the CUDA context."""
    with failed_assertions() as failed:
        yield
    assert failed


@pytest.fixture(autouse=True)
def _seeded_torch():
    """A test's parameter of the same name would silently replace this."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_recordings():
    """A test may change how a launch is planned."""
    replay.forget()
