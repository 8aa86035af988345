"""Remembers how an update was launched, for later calls that differ only in their addresses.

Eager decoding is bound by the host: dispatch, checks and launch arguments take many times as long
as the kernel runs at a small batch. Their results depend on metadata alone, so that is the key.
"""

import torch
from torch import Tensor

from gdn_ops.decode.arguments import Settings, Update
from gdn_ops.decode.steps import VECTOR_BYTES, Relaunch

MOST_REMEMBERED = 4096  # far more than a server has batch sizes
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}
_ROUTINE_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()
_relaunches: dict[tuple[object, ...], Relaunch] = {}


def _metadata(update: Update, settings: Settings, backend: str) -> tuple[object, ...]:
    q, k, v, _, _, _, _, pool, _, _ = update
    inputs_offset = (q.data_ptr() | k.data_ptr() | v.data_ptr()) % VECTOR_BYTES
    facts = [(x.shape, x.stride(), x.dtype, x.device) for x in update if x is not None]
    return *facts, inputs_offset, pool.data_ptr() % VECTOR_BYTES, settings, backend


def remember(update: Update, settings: Settings, backend: str, relaunch: Relaunch) -> None:
    """Only for arguments that passed their checks and that the kernel read where they lay."""
    if len(_relaunches) >= MOST_REMEMBERED:
        _relaunches.clear()
    _relaunches[_metadata(update, settings, backend)] = relaunch


def run(relaunch: Relaunch, update: Update) -> Tensor:
    o = torch.empty_like(update.v, memory_format=torch.contiguous_format)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*update, o)]
    device = o.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)  # as Triton and Inductor do
    if device == torch._C._cuda_getDevice():
        relaunch(addresses, stream)
    else:
        with torch.cuda.device(device):
            relaunch(addresses, stream)
    return o


def repeat(update: Update, settings: Settings, backend: str) -> Tensor | None:
    """Run the update if one with the same metadata has run before, or else return None."""
    relaunch = _relaunches.get(_metadata(update, settings, backend)) if _relaunches else None
    return None if relaunch is None else run(relaunch, update)


def repeat_undispatched(update: Update, settings: Settings, backend: str) -> Tensor | None:
    """As `repeat`, in place of a call of the op, if nothing could tell the two apart.

    A mutating op crosses between Python and C++ three times, which is most of an eager call.
    """
    if (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, update))
        or torch.overrides.has_torch_function_unary(update.q)  # true in any function mode
        or torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ROUTINE_KEYS  # other modes
        or torch.autograd._profiler_enabled()
    ):
        return None
    o = repeat(update, settings, backend)
    if o is not None:
        torch.autograd.graph.increment_version(update.pool)
    return o
