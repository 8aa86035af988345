"""Logs the launches of eager calls on CPU tensors, in place of running them."""

import contextlib
import inspect
from typing import NamedTuple
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from gdn_ops._runtime import cute_cache, replay
from gdn_ops._runtime.device import simulate
from gdn_ops._runtime.ops import Op

LOWEST_ADDRESS = 2**36  # no size, stride or offset of a test is as large


class Entry(NamedTuple):
    kernel: object
    grid: tuple
    arguments: list  # with addresses for tensors


class Log:
    def __init__(self):
        self.entries, self.allocations, self.planned = [], [], 0

    def call(self, function, *args, **kwargs):
        """Whether it was a replay, its results, and all that it did in terms of its own memory."""
        self.entries, self.allocations, self.planned = [], [], 0
        results = function(*args, **kwargs)
        order = {}

        def place(value):
            for x in self.allocations if type(value) is int and value > LOWEST_ADDRESS else ():
                if 0 <= (offset := value - x.data_ptr()) <= x.nbytes:
                    return order.setdefault(id(x), len(order)), x.nbytes, offset
            return value

        launches = [x._replace(arguments=list(map(place, x.arguments))) for x in self.entries]
        given = results if isinstance(results, tuple | list) else [results]
        made = [x for x in given if x is not None and x.numel()]
        outputs = [(place(x.data_ptr()), x.shape, x.stride(), x.dtype) for x in made]
        return self.planned == 0, results, (launches, outputs)


@contextlib.contextmanager
def logged_launches():
    log, check = Log(), Op._check_and_choose

    def logging_allocations(owner, name):
        allocate = getattr(owner, name)

        def logged(*args, **kwargs):
            log.allocations.append(allocate(*args, **kwargs))
            return log.allocations[-1]

        return mock.patch.object(owner, name, logged)

    def plan(op, call):
        log.planned += 1
        return check(op, call)

    class Compiled(NamedTuple):
        kernel: JITFunction

        def __getitem__(self, grid):
            return lambda *args, stream: log.entries.append(Entry(self.kernel.fn, grid, args))

    def run_triton(kernel, *args, grid, warmup, **named):
        named = {name: x for name, x in named.items() if name in kernel.arg_names}
        values = inspect.signature(kernel.fn).bind(*args, **named).args
        values = [x.data_ptr() if torch.is_tensor(x) else x for x in values]
        Compiled(kernel)[(*grid, 1, 1)[:3]](*values, stream=0)
        return Compiled(kernel)

    def plain(value):
        return value if isinstance(value, int | float) else [plain(x) for x in value]

    class CuteKernels:
        def __contains__(self, key):
            return True

        def __getitem__(self, key):
            return lambda at, *rest: log.entries.append(Entry(key, (), [*at, *plain(rest)]))

    with (
        simulate(90),
        mock.patch.object(replay, "DEVICE_TYPES", ("cpu",)),
        mock.patch.object(Op, "_check_and_choose", plan),
        mock.patch.object(JITFunction, "run", run_triton),
        mock.patch.object(cute_cache, "_kernels", CuteKernels()),
        logging_allocations(torch.Tensor, "new_empty"),
        logging_allocations(torch, "empty_strided"),
        mock.patch("gdn_ops.delta_rule.pool_ops.unsupported_reason", lambda pool: None),
        mock.patch.multiple(
            torch._C, create=True, _cuda_getDevice=lambda: -1, _cuda_getCurrentRawStream=lambda _: 0
        ),
    ):
        yield log
