import os

import hypothesis
import pytest
import torch

from gdn_ops._runtime import replay
from tests.harness.targets import INTERPRETER, REFERENCE, TRITON

pytest_plugins = ["tests.harness.fresh_caches"]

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


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--leave-out",
        default="",
        help="skip these targets and architectures, as in interpreter,sm_80",
    )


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
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("needs --slow")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    names = {getattr(parameters.get("target"), "name", None), f"sm_{parameters.get('arch')}"}
    if names & set(item.config.getoption("leave_out").split(",")):
        pytest.skip("named by --leave-out")


@pytest.fixture
def target(request):
    """Pass `device=target.device` to tensors and `backend=target.backend` to ops."""
    with request.param.activate():
        yield request.param


@pytest.fixture(autouse=True)
def _seeded_torch():
    """A test's parameter of the same name would silently replace this."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_recordings():
    """A test may change how a launch is planned."""
    replay.forget()
