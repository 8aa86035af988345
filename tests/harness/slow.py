"""A pytest plugin: which tests wait for `--slow`.

Those marked `slow` do, and those that a rule here finds, unless they are marked `quick`. No rule
applies to a GPU test. What is left must fit `.ci/run`'s 12 minutes on two cores.
"""

import collections

import hypothesis
import pytest

# Whole transformers models.
MODEL_FILES = {"test_transformers", "test_transformers_tracing", "test_model_benchmark"}
# Both passes of the chunked kernels take up to half a minute a test in the interpreter.
CHUNKED_FILES = {"test_chunk", "test_chunk_hazards", "test_channel_gates", "test_channel_hazards"}


def parameter(item, name, default=None):
    return item.callspec.params.get(name, default) if hasattr(item, "callspec") else default


def is_simulated(item):
    target = parameter(item, "target")
    return target is not None and target.name in ("interpreter", "emulator")


def is_slow_by_rule(item):
    file = item.path.stem
    compiles_kernels = file.endswith(("_codegen", "_architectures"))
    draws_many_examples = hypothesis.is_hypothesis_test(item.function)
    return (
        file in MODEL_FILES
        or "ranks" in item.fixturenames  # gloo
        or (compiles_kernels and parameter(item, "arch", 90) != 90)
        or (is_simulated(item) and (file in CHUNKED_FILES or draws_many_examples))
    )


def extra_shapes(items):
    """A test runs only its first and its last parameters in the interpreter or the emulator."""
    variants = collections.defaultdict(list)
    for item in filter(is_simulated, items):
        variants[item.function, parameter(item, "target")].append(item)
    return [item for group in variants.values() for item in group[1:-1]]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    on_cpu = [item for item in items if not item.get_closest_marker("gpu")]
    found = [x for x in on_cpu if is_slow_by_rule(x) and not x.get_closest_marker("quick")]
    for item in found + extra_shapes(on_cpu):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("needs --slow")
