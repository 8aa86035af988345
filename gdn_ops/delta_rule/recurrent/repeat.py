"""Remembers how an update was launched, for later calls that differ only in their addresses.

Eager decoding is bound by the host: dispatch, checks and launch arguments take many times as long
as the kernel runs at a small batch. Their results depend on metadata alone, so that is the key.

Even reading that metadata from Python is half of a call. So a call that is repeated also gets a
guard, which compares the next call's tensors with its own in C++.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from gdn_ops._runtime import debug
from gdn_ops._runtime.launch import is_observed
from gdn_ops.delta_rule.pool_arguments import Settings, Update
from gdn_ops.delta_rule.recurrent.steps import VECTOR_BYTES, Relaunch

MOST_REMEMBERED = 4096  # far more than a server has batch sizes
MOST_GUARDS = 8  # for one shape of q; they are tried in turn
PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}
_relaunches: dict[tuple[object, ...], Relaunch] = {}
_guarded: dict[tuple[object, ...], list[tuple[Callable[..., bool], Relaunch]]] = {}


def _metadata(update: Update, settings: Settings, backend: str) -> tuple[object, ...]:
    q, k, v, _, _, _, _, pool, _, _ = update
    inputs_offset = (q.data_ptr() | k.data_ptr() | v.data_ptr()) % VECTOR_BYTES
    facts = [(x.shape, x.stride(), x.dtype, x.device) for x in update if x is not None]
    return *facts, inputs_offset, pool.data_ptr() % VECTOR_BYTES, settings, backend


def remember(update: Update, settings: Settings, backend: str, relaunch: Relaunch) -> None:
    """Only for arguments that passed their checks and that the kernel read where they lay."""
    if len(_relaunches) >= MOST_REMEMBERED:
        _relaunches.clear()
        _guarded.clear()
    _relaunches[_metadata(update, settings, backend)] = relaunch


def _launch(relaunch: Relaunch, v: Tensor, addresses: list[int]) -> Tensor:
    o = torch.empty_like(v, memory_format=torch.contiguous_format)
    addresses.append(o.data_ptr())
    device = o.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)  # as Triton and Inductor do
    if device == torch._C._cuda_getDevice():
        relaunch(addresses, stream)
    else:
        with torch.cuda.device(device):
            relaunch(addresses, stream)
    return o


def run(relaunch: Relaunch, update: Update) -> Tensor:
    return _launch(relaunch, update.v, [0 if x is None else x.data_ptr() for x in update])


def _recall(update: Update, settings: Settings, backend: str) -> Relaunch | None:
    if debug.enabled or not _relaunches:
        return None
    return _relaunches.get(_metadata(update, settings, backend))


def repeat(update: Update, settings: Settings, backend: str) -> Tensor | None:
    """Run the update if one with the same metadata has run before, or else return None."""
    relaunch = _recall(update, settings, backend)
    return None if relaunch is None else run(relaunch, update)


def _is_observed(q: Tensor) -> bool:
    return is_observed(q) or debug.enabled


def repeat_undispatched(update: Update, settings: Settings, backend: str) -> Tensor | None:
    """As `repeat`, in place of a call of the op, if nothing could tell the two apart.

    A mutating op crosses between Python and C++ three times, which is most of an eager call.
    """
    if _is_observed(update.q) or not PLAIN_TYPES.issuperset(map(type, update)):
        return None
    if (relaunch := _recall(update, settings, backend)) is None:
        return None
    o = run(relaunch, update)
    torch.autograd.graph.increment_version(update.pool)
    _add_guard(update, settings, backend, relaunch)
    return o


def _guard_key(tensors: tuple[Tensor, ...], settings: Settings, backend: str) -> tuple[object, ...]:
    """What a guard leaves out, and the shape of q, which keeps batch sizes apart."""
    return tensors[0].shape, len(tensors), torch.is_grad_enabled(), settings, backend


def _are_aligned(addresses: list[int]) -> bool:
    """Those of q, k, v and the pool. A guard does not look at addresses."""
    return (addresses[0] | addresses[1] | addresses[2] | addresses[7]) % VECTOR_BYTES == 0


def _add_guard(update: Update, settings: Settings, backend: str, relaunch: Relaunch) -> None:
    tensors = tuple(x for x in update if x is not None)
    guards = _guarded.setdefault(_guard_key(tensors, settings, backend), [])
    if len(guards) < MOST_GUARDS and _are_aligned([x.data_ptr() for x in tensors]):
        matches = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if matches(*tensors):  # it refuses a tensor that is given twice
            guards.append((matches, relaunch))


def repeat_guarded(
    tensors: tuple[Tensor, ...], cu_seqlens: Tensor | None, settings: Settings, backend: str
) -> Tensor | None:
    """As `repeat_undispatched`, for unchecked arguments in the order of `Update`.

    A guard compares type, dispatch keys, device, dtype, shape, strides and `requires_grad`, so
    arguments that pass it would pass every check that the guarded call did.
    """
    if _is_observed(tensors[0]) or type(tensors[0]) not in (Tensor, torch.nn.Parameter):
        return None
    if cu_seqlens is not None:
        tensors = (*tensors, cu_seqlens)
    for matches, relaunch in _guarded.get(_guard_key(tensors, settings, backend), ()):
        if matches(*tensors):
            addresses = list(map(Tensor.data_ptr, tensors))
            if not _are_aligned(addresses):
                return None
            if cu_seqlens is None:
                addresses.append(0)
            o = _launch(relaunch, tensors[2], addresses)
            torch.autograd.graph.increment_version(tensors[7])
            return o
    return None
