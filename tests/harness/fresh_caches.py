"""A pytest plugin: no test may be served a graph that an earlier run or another test compiled."""

import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def fresh_inductor_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        # Inductor would move Triton's cache into its own. That one is keyed on source, and shared.
        shared = os.environ.get("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))
        patch.setenv("TRITON_CACHE_DIR", shared)
        # A pool of compile processes in every pytest worker would only fight for the cores.
        with torch._inductor.config.patch(compile_threads=1):
            yield


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    if torch._dynamo.convert_frame.input_codes.seen:
        torch.compiler.reset()
