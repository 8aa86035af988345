"""Remembers how `decode_step` launched its Triton kernels, as `decode/repeat.py` does for updates.

Dispatch, checks and launch arguments take the host many times as long as a small step takes the
GPU. Their results depend on metadata alone, so that is the key.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime import debug
from gdn_ops._runtime.launch import is_observed, is_on_current_gpu
from gdn_ops.core.step.arguments import Step, Tokens, Weights
from gdn_ops.delta_rule.recurrent.repeat import MOST_REMEMBERED, PLAIN_TYPES
from gdn_ops.delta_rule.recurrent.steps import VECTOR_BYTES

# The kernels' names for the op's tensors, in its order, and then for the two that a step allocates.
_TENSORS = (*Tokens._fields, *Weights._fields[:4], "conv_pool", "pool", "indices", "conv_bias")
_ADDRESSES = (*_TENSORS, "staged", "y")
_OPTION_TYPES = {float, int, str, type(None)}

Relaunch = Callable[[list[int | None], int], None]  # takes the addresses and the stream


class Launched(NamedTuple):
    kernel: Any  # compiled, if the launch was eager
    programs: int
    arguments: dict[str, Any]

    def relauncher(self) -> Relaunch:
        """It keeps no tensor alive."""
        names, run = self.kernel.src.fn.arg_names, self.kernel[self.programs, 1, 1]
        places = [(at, _ADDRESSES.index(x)) for at, x in enumerate(names) if x in _ADDRESSES]
        fixed = [None if name in _ADDRESSES else self.arguments[name] for name in names]

        def relaunch(addresses: list[int | None], stream: int) -> None:
            arguments = fixed.copy()
            for at, source in places:
                arguments[at] = addresses[source]
            run(*arguments, stream=stream)

        return relaunch


class _Remembered(NamedTuple):
    staged_shape: torch.Size
    relaunches: list[Relaunch]


_steps: dict[tuple[object, ...], _Remembered] = {}


def _metadata(tensors: Sequence[Tensor | None], options: Sequence[object]) -> tuple[object, ...]:
    facts = [
        (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES)
        for x in tensors
        if x is not None
    ]
    return *facts, *options


def _may_repeat(tensors: Sequence[Any]) -> bool:
    return (
        not (is_observed(tensors[0]) or debug.enabled)
        and PLAIN_TYPES.issuperset(map(type, tensors))
        and is_on_current_gpu(tensors[0])
    )


def remember(step: Step, backend: str, launches: Sequence[Launched]) -> None:
    """`step` is as the op got it, and has passed its checks."""
    if step.pools.ring is not None or step.seed is not None:
        return
    *weights, conv_bias = step.weights
    tensors = (*step.tokens, *weights, *step.pools[:2], step.indices, conv_bias)
    if not _may_repeat(tensors):
        return
    given = {name: x.data_ptr() for name, x in zip(_TENSORS, tensors, strict=True) if x is not None}
    for launch in launches:
        if any(launch.arguments[x].data_ptr() != given[x] for x in given.keys() & launch.arguments):
            return  # the kernel read a copy
    if len(_steps) >= MOST_REMEMBERED:
        _steps.clear()
    _steps[_metadata(tensors, (*step.options, backend))] = _Remembered(
        launches[0].arguments["staged"].shape, [launch.relauncher() for launch in launches]
    )


def repeat_step(tensors: Sequence[Any], options: Sequence[object]) -> Tensor | None:
    """Run the step if one with the same metadata has run before, or else return None.

    `tensors` are those of `_TENSORS`, and `options` an `Options` and the backend.
    """
    if not (_may_repeat(tensors) and _OPTION_TYPES.issuperset(map(type, options))):
        return None
    if (known := _steps.get(_metadata(tensors, options))) is None:
        return None
    qkv, z = tensors[:2]
    staged, y = qkv.new_empty(known.staged_shape, dtype=torch.float32), qkv.new_empty(z.shape)
    addresses = [None if x is None else x.data_ptr() for x in (*tensors, staged, y)]
    stream = torch._C._cuda_getCurrentRawStream(qkv.get_device())
    for relaunch in known.relaunches:
        relaunch(addresses, stream)
    torch.autograd.graph.increment_version(tensors[8:10])  # the pools
    return y
