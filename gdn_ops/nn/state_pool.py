"""What a layer remembers of each sequence between calls."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

from gdn_ops._pools import indices
from gdn_ops._pools.slots import read_slots, write_slots
from gdn_ops._runtime import debug, torch_private
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_dtype,
    check_no_overlap,
    check_rank,
    check_same_device,
    check_shape,
    check_tensors,
    show_shape,
)
from gdn_ops.core.arguments import Heads
from gdn_ops.core.step import new_ring
from gdn_ops.core.step.layout import MAX_RING_SIZE
from gdn_ops.core.step.ring import (
    DRAFT_LAYOUTS,
    entry_parts,
    flush_keeping_drafts,
    load_drafts,
    save_drafts,
)

Slots = Tensor | Sequence[int] | int


@dataclasses.dataclass(frozen=True, eq=False)
class StatePool:
    """One layer's conv and recurrent state for P sequences, one a slot.

    `GatedDeltaNet.new_pool` allocates one. To use memory of your own, wrap it: both tensors may
    be strided views of larger buffers, and are updated in place.

    It is a pytree and no module, so it can be the input of an exported program, its size can be
    dynamic, and casting or saving a model leaves it alone.

    Attributes:
        conv: `[P, C, W - 1]` or `[P, C, W]`, the conv's latest inputs, oldest first.
        recurrent: `[P, HV, K, V]`, fp32, bf16 or fp16. It is fastest with K or V contiguous.
    """

    conv: Tensor
    recurrent: Tensor

    def __repr__(self) -> str:
        parts = (f"{k}={show_shape(x.shape)} {x.dtype}" for k, x in self._tensors().items())
        return f"{type(self).__name__}({', '.join(parts)})"

    def reset(self, slots: Slots) -> None:
        """Give `slots` a zero state. Negative ones are padding."""
        slots = self._as_slots("slots", slots)
        if debug.is_checking(slots):
            indices.check_accesses(len(self.conv), [], indices.accesses("slots", slots))
        with _writing():
            for tensor in self._tensors().values():
                zeros = tensor.new_zeros(()).expand(slots.shape[0], *tensor.shape[1:])
                write_slots(tensor, slots, zeros)

    def copy(self, slots: Slots, *, sources: Slots) -> None:
        """Give `slots[n]` all that `sources[n]` held before this call, waiting drafts included.

        A negative slot is padding, and a negative source a zero state. Slots must be distinct.
        """
        slots, sources = self._as_slots("slots", slots), self._as_slots("sources", sources)
        check_shape("sources", sources, "N", (slots.shape[0],))
        if debug.is_checking(slots):
            indices.check_slots(slots, len(self.conv), name="slots")
            indices.check_accesses(len(self.conv), [], indices.accesses("sources", sources))
        with _writing():
            for tensor in self._tensors().values():
                write_slots(tensor, slots, read_slots(tensor, sources))

    def state_dict(self) -> dict[str, Tensor]:
        """The two tensors by name, not copied. Strides are no part of this format."""
        return {"conv": self.conv, "recurrent": self.recurrent}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy saved states into this pool, which keeps its memory, dtypes and strides."""
        self._check_saved(state_dict)
        with _writing():
            for name, tensor in self._stored()._tensors().items():
                tensor.copy_(state_dict[name].detach())

    def _stored(self) -> "StatePool":
        """The two tensors as they lie in memory, with no deferred write carried out."""
        return self

    def _tensors(self) -> dict[str, Tensor]:
        return {"conv": self.conv, "recurrent": self.recurrent}

    def _as_slots(self, name: str, slots: Slots) -> Tensor:
        if isinstance(slots, Tensor):
            tensor = slots[None] if slots.dim() == 0 else slots
        else:
            listed = slots if isinstance(slots, Sequence) else [slots]
            if not all(type(slot) is int for slot in listed):
                raise TypeError(f"{name} must be a tensor, an int or a list of ints, got {slots!r}")
            tensor = torch.tensor(listed, dtype=torch.int64, device=self.conv.device)
        check_rank(name, tensor, "N")
        check_dtype(name, tensor, INDEX_DTYPES)
        check_same_device("the pool", self.conv, **{name: tensor})
        return tensor

    def _check_saved(self, state_dict: Mapping[str, Tensor]) -> None:
        own = self._stored()._tensors()
        if state_dict.keys() not in (own.keys(), own.keys() | DRAFT_LAYOUTS.keys()):
            raise ValueError(f"state_dict must have the keys {list(own)}, got {list(state_dict)}")
        check_tensors(**{f"state_dict[{name!r}]": x for name, x in state_dict.items()})
        for name, layout in (("conv", "P, C, columns"), ("recurrent", "P, HV, K, V")):
            check_shape(f"state_dict[{name!r}]", state_dict[name], layout, own[name].shape)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class RingPool(StatePool):
    """A `StatePool` with a ring of each slot's latest tokens, for deferred writes and drafts.

    Taking the attribute `recurrent` first carries out every deferred write, so what you read from
    it is current and what you write to it is final. Take it anew after each decode.

    Attributes:
        ring: from `gdn_ops.new_ring`.
    """

    ring: Tensor
    _recurrent: ClassVar[Tensor]  # set on each instance, but no field

    def __init__(self, conv: Tensor, recurrent: Tensor, ring: Tensor) -> None:
        for name, tensor in (("conv", conv), ("_recurrent", recurrent), ("ring", ring)):
            object.__setattr__(self, name, tensor)

    @property  # type: ignore[misc]
    def recurrent(self) -> Tensor:
        with _writing():
            flush_keeping_drafts(*self._tensors().values())
        return self._recurrent

    def __getstate__(self) -> dict[str, Tensor]:
        return self._tensors()

    def __setstate__(self, tensors: dict[str, Tensor]) -> None:
        RingPool.__init__(self, **tensors)

    def state_dict(self) -> dict[str, Tensor]:
        """That of a `StatePool`, and copies of any drafts that await `accept`."""
        return super().state_dict() | save_drafts(*self._tensors().values())

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """As a `StatePool`'s. The saved drafts, or none, replace all that the ring held."""
        super().load_state_dict(state_dict)
        with _writing():
            self.ring.zero_()
            if "draft_counts" in state_dict:
                drafts = {name: state_dict[name].detach() for name in DRAFT_LAYOUTS}
                load_drafts(self.conv, self._recurrent, self.ring, drafts)

    def _stored(self) -> StatePool:
        return StatePool(self.conv, self._recurrent)

    def _tensors(self) -> dict[str, Tensor]:
        return {"conv": self.conv, "recurrent": self._recurrent, "ring": self.ring}

    def _check_saved(self, state_dict: Mapping[str, Tensor]) -> None:
        super()._check_saved(state_dict)
        if (gates := state_dict.get("draft_gates")) is None:
            return
        check_rank("state_dict['draft_gates']", gates, DRAFT_LAYOUTS["draft_gates"])
        (size, room, _), drafts = self.ring.shape, gates.shape[1]
        if drafts > room:
            raise ValueError(
                f"state_dict must hold at most {room} drafts a slot for this pool's ring, "
                f"got {drafts}"
            )
        parts = entry_parts(*self._tensors().values())
        for name, layout in DRAFT_LAYOUTS.items():
            shape = (size, drafts, *parts[name].shape[2:]) if name in parts else (size,)
            check_shape(f"state_dict[{name!r}]", state_dict[name], layout, shape)


def _writing() -> AbstractContextManager[Any]:
    """A pool may have been made under inference mode, outside which torch refuses to write it."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode()


torch.export.register_dataclass(StatePool, serialized_type_name="gdn_ops.nn.StatePool")
torch_private.register_pytree(RingPool, "gdn_ops.nn.RingPool", RingPool._tensors)
# A saved program holds its example inputs.
torch.serialization.add_safe_globals([StatePool, RingPool])


def allocate_pool(
    size: int,
    heads: Heads,
    conv_weight: Tensor,
    state_dtype: torch.dtype,
    k_contiguous: bool,
    ring_size: int | None,
) -> StatePool:
    if not isinstance(size, int):
        raise TypeError(f"size must be an int, got {type(size).__name__}")
    if size < 0:
        raise ValueError(f"size must not be negative, got {size}")
    check_choice("state_dtype", state_dtype, FLOAT_DTYPES)
    if ring_size is not None and not isinstance(ring_size, int):
        raise TypeError(f"ring_size must be an int or None, got {type(ring_size).__name__}")
    if ring_size is not None and not 1 <= ring_size <= MAX_RING_SIZE:
        raise ValueError(f"ring_size must be from 1 to {MAX_RING_SIZE}, got {ring_size}")
    (_, HV, K, V), (channels, conv_width) = heads, conv_weight.shape
    strides = (HV * K * V, K * V, *((1, K) if k_contiguous else (V, 1)))
    recurrent = conv_weight.new_empty_strided((size, HV, K, V), strides, dtype=state_dtype).zero_()
    pool = StatePool(conv_weight.new_zeros(size, channels, conv_width - 1), recurrent)
    for tensor in (pool.conv, pool.recurrent):
        torch_private.mark_static_address(tensor)
    if ring_size is None:
        return pool
    return RingPool(pool.conv, recurrent, new_ring(pool.conv, recurrent, ring_size))


def check_pool(pool: StatePool, heads: Heads, conv_width: int) -> dict[str, Tensor]:
    """Return its tensors, by the names that errors give them."""
    if not isinstance(pool, StatePool):
        raise TypeError(f"pool must be a StatePool, got {type(pool).__name__}")
    named = {f"pool.{name}": tensor for name, tensor in pool._tensors().items()}
    check_tensors(**named)  # of a ring, each method's first op checks the rest
    conv, states = named["pool.conv"], named["pool.recurrent"]
    for name, tensor, layout in (
        ("pool.conv", conv, "P, C, W - 1 or W"),
        ("pool.recurrent", states, "P, HV, K, V"),
    ):
        check_rank(name, tensor, layout)
        check_dtype(name, tensor)
        check_no_overlap(name, tensor)
    H, HV, K, V = heads
    size, channels = states.shape[0], 2 * H * K + HV * V
    columns = conv_width if conv.shape[2] == conv_width else conv_width - 1
    check_shape("pool.recurrent", states, "P, HV, K, V", (size, HV, K, V))
    check_shape("pool.conv", conv, "P, C, W - 1 or W", (size, channels, columns))
    return named
