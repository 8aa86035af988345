"""The first Hopper backward compiles its scan kernel in a thread."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

from gdn_ops.delta_rule.chunked.sm90.backward import compiling
from tests.delta_rule.chunk_support import draw_cotangents, make_chunk
from tests.harness.offline import wanted_kernels


@contextlib.contextmanager
def first_call(cached_kernel):
    with (
        mock.patch.multiple(
            compiling, _gains_from_a_thread=lambda call: True, cached_kernel=cached_kernel
        ),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
    ):
        yield


def backward(arguments):
    cotangents = draw_cotangents(arguments)
    torch.ops.gdn._chunk_gated_delta_rule_backward(*cotangents, **arguments, backend="cute")


def test_the_thread_compiles_what_the_call_goes_on_to_launch():
    loaders = []

    def cached_kernel(*entry):
        loaders.append((threading.current_thread(), entry))
        return lambda *_: None

    with first_call(cached_kernel), wanted_kernels():
        backward(make_chunk("cpu"))
    (helper, ahead), (caller, launched) = loaders
    assert helper is not caller and not helper.is_alive() and ahead == launched


def test_a_compiler_s_error_reaches_the_caller():
    broken = mock.Mock(side_effect=RuntimeError("no compiler"))
    with first_call(broken), wanted_kernels(), pytest.raises(RuntimeError, match="no compiler"):
        backward(make_chunk("cpu"))
