"""The eager fast path: record how a call launched its kernels, and do the same for later calls.

Dispatch, checks and launch arguments take the host many times as long as a decode step takes the
GPU. They depend on the arguments' metadata alone, so that is the key: the shapes, strides, dtypes,
device and alignment of the tensors, and the other arguments. Only addresses differ between replays.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import gcd, prod
from operator import add, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime import debug, rehearsal, torch_private
from gdn_ops._runtime.arming import armed_for_kernel
from gdn_ops._runtime.launch import PLAIN_TYPES, VECTOR_BYTES, is_traced

DEVICE_TYPES = () if os.environ.get("GDN_OPS_REPLAY") == "0" else ("cuda",)
MOST_RECORDINGS = 4096  # far more than a server has batch sizes
MOST_GUARDS = 8  # for one op and shape; they are tried in turn
# `debug=True` is for our assertions alone. The recurrence has a quarter more instructions without
# fusion, which Triton has announced to turn off by default.
EAGER_OPTIONS = {"sanitize_overflow": False, "enable_fp_fusion": True}

Address = Tensor | tuple[Tensor, int] | None  # a pair is a tensor and bytes beyond its start
Selector = Callable[[Sequence[Any]], Sequence[Any]]


def select(positions: Sequence[int]) -> Selector:
    """As `itemgetter`, but it gives a sequence for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Launch:
    """Allocates a call's results and scratch, launches its kernels, and records both.

    A call that launches one kernel through it must do all of its work through it. The recording
    ends if a kernel gets a tensor from elsewhere, such as the copy of an input.
    """

    def __init__(self, inputs: Sequence[Tensor] | None = None) -> None:
        self.is_recording = inputs is not None
        self.addresses = [x.data_ptr() for x in inputs or ()]  # and then the allocations'
        self.allocations: list[Tensor] = []
        self.released: list[Tensor] = []
        # Each takes the addresses of another call, a raw stream and that call's allocations.
        self.relaunches: list[Callable[[list[int], int, list[Tensor]], object]] = []

    def empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        for n, room in enumerate(self.released):
            if prod(shape) * (dtype or like.dtype).itemsize <= room.nbytes:
                return _start_of(self.released.pop(n), shape, dtype or like.dtype)
        tensor = like.new_empty(shape, dtype=dtype)
        if self.is_recording:
            self.allocations.append(tensor)
            self.addresses.append(tensor.data_ptr())
        return tensor

    def release(self, *scratch: Tensor) -> None:
        """Later scratch may have this memory, which a replay would otherwise hold to its end."""
        if self.is_recording:
            self.released += scratch

    def aten(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Calls `function(*tensors)`, which works in place on tensors that `empty` gave."""
        if not rehearsal.is_active():
            function(*tensors)
        if self.is_recording:
            starts = [x.data_ptr() for x in self.allocations]
            self.is_recording = all(x.data_ptr() in starts and x.is_contiguous() for x in tensors)
        if self.is_recording:
            places = [(starts.index(x.data_ptr()), (x.shape, x.dtype)) for x in tensors]
            self.relaunches.append(
                lambda at, stream, made: function(*[_start_of(made[n], *x) for n, x in places])
            )

    def triton(self, kernel: Any, grid: tuple[Any, ...], /, *arguments: Any, **named: Any) -> None:
        """As `wrap_triton(kernel)[grid](...)`, for a kernel that makes no tensor descriptor."""
        wrapped = wrap_triton(kernel)
        if wrapped is kernel:  # under a tracer, Inductor sets the options
            named |= EAGER_OPTIONS
        if kernel.arg_names[-1] == "armed":
            tensor = next(x for x in (*arguments, *named.values()) if isinstance(x, Tensor))
            named["armed"] = armed_for_kernel(tensor) if is_traced(tensor) else None
        if rehearsal.is_active():
            return rehearsal.compile_triton(kernel, arguments, named)
        compiled = wrapped[grid](*arguments, **named)
        self.is_recording &= compiled is not None  # Triton's interpreter returns none
        if self.is_recording:
            rest = (named[name] for name in kernel.arg_names[len(arguments) :])
            (pick, constants), run = self._locate([*arguments, *rest]), compiled[(*grid, 1, 1)[:3]]
            self.relaunches.append(lambda at, stream, _: run(*pick(at + constants), stream=stream))

    def cute(self, kernel: Any, addresses: Iterable[Address], *numbers: Any) -> None:
        """Calls `kernel(addresses, *numbers, stream)`. An absent tensor's address is 0."""
        import tvm_ffi

        if rehearsal.is_active():
            return
        pairs = (x if isinstance(x, tuple) else (x, 0) for x in addresses)
        tensors, offsets = zip(*pairs, strict=True)
        starts = [0 if x is None else x.data_ptr() for x in tensors]
        stream = torch_private.current_stream(tensors[0].get_device())
        numbers = tuple(map(tvm_ffi.convert, numbers))
        kernel(list(map(add, starts, offsets)), *numbers, stream)
        if self.is_recording:
            pick, constants = self._locate([0 if x is None else x for x in tensors])
            if any(offsets):
                pick = _shifted(pick, offsets)
            self.relaunches.append(
                lambda at, stream, _: kernel(pick(at + constants), *numbers, stream)
            )

    def _locate(self, values: list[Any]) -> tuple[Selector, list[Any]]:
        """Constants to append to a call's addresses, and what picks `values` from the two."""
        positions: list[int] = []
        constants: list[Any] = []
        for value in values:
            if not isinstance(value, Tensor):
                constants.insert(0, value)
                positions.append(-len(constants))
            elif (address := value.data_ptr()) in self.addresses:
                positions.append(self.addresses.index(address))
            else:
                self.is_recording = False
        return select(positions), constants


UNRECORDED = Launch()  # for tracing, and for calls that do some of their work elsewhere


def _shifted(pick: Selector, offsets: Sequence[int]) -> Selector:
    return lambda values: list(map(add, pick(values), offsets))


def _start_of(room: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if (room.shape, room.dtype) == (shape, dtype):
        return room
    return room.view(-1).view(torch.uint8)[: prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype


class Recording:
    """It keeps no tensor alive."""

    def __init__(self, launch: Launch, inputs: Sequence[Tensor], results: Any) -> None:
        addresses = launch.addresses[: len(inputs)]
        self.device, self.relaunches = inputs[0].get_device(), launch.relaunches
        # Inputs at one address cannot be told apart, so a replay needs them at one address too.
        firsts = enumerate(map(addresses.index, addresses))
        self.aliases = [(n, first) for n, first in firsts if n != first]
        self.allocations = list(map(_layout, launch.allocations))
        self.allocate = torch_private.allocator(inputs[0].device)

        self.container = next((x for x in (tuple, list) if isinstance(results, x)), None)
        self.results = [
            None if x is None else self._allocation_of(x, launch)
            for x in (results if self.container else [results])
        ]

    def _allocation_of(self, result: Tensor, launch: Launch) -> int:
        """A replay allocates a result in its final shape, where the launch took a view."""
        if result.numel() == 0:
            self.allocations.append(_layout(result))
            return len(self.allocations) - 1
        for at, x in enumerate(launch.allocations):
            if (x.data_ptr(), x.nbytes) == (result.data_ptr(), result.nbytes):
                launch.is_recording &= result.is_contiguous()
                self.allocations[at] = _layout(result)
                return at
        launch.is_recording = False
        return 0

    def run(self, addresses: list[int]) -> Any:
        """It takes the inputs' addresses, and appends to them."""
        device, made = self.device, []
        if device != torch_private.current_device():
            with torch.cuda.device(device):
                return self.run(addresses)
        for layout in self.allocations:
            made.append(tensor := self.allocate(*layout))
            addresses.append(tensor.data_ptr())
        stream = torch_private.current_stream(device)
        for relaunch in self.relaunches:
            relaunch(addresses, stream, made)
        if self.container is None:
            return None if (at := self.results[0]) is None else made[at]
        return self.container([None if at is None else made[at] for at in self.results])


class _Signature:
    """Where the tensors and the other arguments lie, for one op and one list of argument types."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.tensors = select([n for n, x in enumerate(values) if isinstance(x, Tensor)])
        self.options = select([n for n, x in enumerate(values) if not isinstance(x, Tensor)])

    def key(self, values: Sequence[Any]) -> Hashable:
        facts = [
            (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES)
            for x in self.tensors(values)
        ]
        return self, self.options(values), *facts


Found = tuple[Recording, list[int], bool]  # with the inputs' addresses, and if any requires grad
_signatures: dict[Hashable, _Signature] = {}
_recordings: dict[Hashable, Recording] = {}
# By op and first shape: a signature, its options, a guard, and what `Found` has but the addresses.
_guards: dict[Hashable, list[tuple[Any, ...]]] = {}


def _types_of(op: str, values: Sequence[Any]) -> Hashable:
    """The dispatcher turns an int that is given for a float into one."""
    return op, *[float if kind is int else kind for kind in map(type, values)]


def find(op: str, values: Sequence[Any]) -> Found | None:
    """The recording for a call, which may be unchecked."""
    signature = _signatures.get(_types_of(op, values))
    if signature is None or debug.enabled:
        return None
    if (recording := _recordings.get(signature.key(values))) is None:
        return None
    inputs = signature.tensors(values)
    addresses = list(map(Tensor.data_ptr, inputs))
    if any(addresses[n] != addresses[first] for n, first in recording.aliases):
        return None
    return recording, addresses, any(x.requires_grad for x in inputs)


def find_unobserved(op: str, values: Sequence[Any]) -> Found | None:
    """As `find`, in place of a call of the op: so only if nothing expects to see that.

    Half of the time of `find` goes to reading metadata, which a guard compares in C++. It does not
    see addresses, so it serves only inputs that are aligned and apart.
    """
    first = values[0]
    if type(first) not in PLAIN_TYPES or debug.enabled or torch_private.is_observed():
        return None
    if rehearsal.is_active():
        return None
    hint = op, first.shape
    for signature, options, guard, recording, requires_grad in _guards.get(hint, ()):
        inputs = signature.tensors(values)
        if guard(*inputs) and signature.options(values) == options:
            addresses = list(map(Tensor.data_ptr, inputs))
            if gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES:
                return recording, addresses, requires_grad
    if torch_private.has_dispatch_mode() or (found := find(op, values)) is None:
        return None
    recording, addresses, requires_grad = found
    if len(set(addresses)) == len(addresses) and gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES:
        signature = _signatures[_types_of(op, values)]
        guard = torch_private.tensor_guard(signature.tensors(values))
        entry = signature, signature.options(values), guard, recording, requires_grad
        _guards[hint] = [entry, *_guards.get(hint, [])[: MOST_GUARDS - 1]]
    return found


def record(op: str, values: Sequence[Any], run: Callable[[Launch], Any]) -> Any:
    """Make a call that has passed its checks, and keep its recording if it can be replayed."""
    inputs = [x for x in values if isinstance(x, Tensor)]
    if inputs[0].device.type not in DEVICE_TYPES or not PLAIN_TYPES.issuperset(map(type, inputs)):
        return run(UNRECORDED)
    results = run(launch := Launch(inputs))
    if launch.is_recording and launch.relaunches:
        recording = Recording(launch, inputs, results)
        if launch.is_recording:
            if len(_recordings) >= MOST_RECORDINGS:
                forget()
            signature = _signatures.setdefault(_types_of(op, values), _Signature(values))
            _recordings[signature.key(values)] = recording
    return results


def forget() -> None:
    _recordings.clear()
    _guards.clear()
