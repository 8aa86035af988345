"""Runs the real Triton kernels on CPU tensors, in this process and through the public ops.

`TRITON_INTERPRET=1` is read at import and rules out tracing and compiling in the same process, so
`interpreted()` reroutes launches instead. It also mends the interpreter's comparisons, and its
bf16, which multiplies raw bits and truncates. All of this leans on Triton's private names.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from gdn_ops._runtime.device import simulate
from tests.harness import assertions

Builder = interpreter.InterpreterBuilder
_running = []


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    values = (np.asarray(handle.data).astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(values, tl.float32)


def _narrow(values):
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _type_repairs():
    dot, cast, binary = Builder.create_dot, Builder.cast_impl, Builder.binary_op

    def binary_op(self, left, right, op):
        result = binary(self, _widen(left), _widen(right), op)
        if result.data.dtype == bool:
            # The interpreter labels a comparison with its operands' type. A broadcast then widens
            # it to that type, and Triton 3.9 refuses it as a mask.
            return interpreter.TensorHandle(result.data, tl.int1)
        return _narrow(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def cast_impl(self, value, dtype):
        if dtype.scalar == tl.bfloat16:
            return _narrow(_widen(value).data)
        return cast(self, _widen(value), dtype)

    return mock.patch.multiple(
        Builder,
        create=True,
        binary_op=binary_op,
        cast_impl=cast_impl,
        create_dot=lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest),
        create_fneg=lambda self, value: binary_op(self, value, value, lambda x, _: -x),
        get_bf16=lambda self, value: _narrow([value]),
    )


def _loop_bound_repair():
    """numpy 2.4 no longer turns a one-element array into an int."""
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return mock.patch.object(interpreter, "_patch_lang_tensor", patched)


def _constant_operand_repair():
    """`CONSTANT * x` gives a constexpr that holds a tensor, which Triton 3.8 cannot compare."""
    to_tensor = TritonSemantic.to_tensor

    def patched(self, x, *args, **kwargs):
        if isinstance(x, tl.constexpr) and isinstance(x.value, tl.tensor):
            return x.value
        return to_tensor(self, x, *args, **kwargs)

    return mock.patch.object(TritonSemantic, "to_tensor", patched)


def _device_assert(self, condition, message, mask):
    assert mask is None and _running[-1].debug, "a GPU would not check this assertion"
    if not condition.handle.data.all():
        assertions.fail(message)


@functools.cache
def _twin(function):
    return interpreter.InterpretedFunction(function)


def _launch(kernel, *args, **kwargs):
    # Triton's own device functions, such as tl.sum, reach the builtins through `core`.
    scope = interpreter._patch_lang(tl.standard.cdiv.fn)
    _running.append(kernel)
    try:
        with np.errstate(all="ignore"):
            return _twin(kernel.fn).run(*args, **kwargs)
    finally:
        _running.pop()
        scope.restore()


def _call(function, *args, **kwargs):
    return _twin(function.fn).rewrite()(*args, **kwargs)


@contextlib.contextmanager
def interpreted(arch=90):
    with (
        simulate(arch),
        _type_repairs(),
        _loop_bound_repair(),
        _constant_operand_repair(),
        mock.patch.object(TritonSemantic, "device_assert", _device_assert),
        # A third of the interpreter's time, for a check whose result it throws away.
        mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None),
        # The interpreter takes this wrapper of a while loop's test for always true.
        mock.patch.object(tl, "condition", lambda test, disable_licm=False: test),
        mock.patch.multiple(JITFunction, run=_launch, __call__=_call),
    ):
        yield
