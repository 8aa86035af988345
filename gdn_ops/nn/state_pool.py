"""What a layer remembers of each sequence between calls."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_dtype,
    check_not_expanded,
    check_rank,
    check_shape,
    check_tensors,
    show_shape,
)
from gdn_ops._runtime.torch_private import mark_static_address
from gdn_ops.core.arguments import Heads
from gdn_ops.core.step import flush_ring, new_ring
from gdn_ops.core.step.layout import MAX_RING_SIZE


@dataclasses.dataclass(frozen=True, eq=False)
class StatePool:
    """One layer's conv and recurrent state for P sequences, one a slot.

    `GatedDeltaNet.new_pool` allocates one. To use memory of your own, wrap it: both tensors may
    be strided views of larger buffers, and are updated in place.

    It is a pytree and no module, so it can be the input of an exported program, its size can be
    dynamic, and casting or saving a model leaves it alone.

    Attributes:
        conv: `[P, C, W - 1]` or `[P, C, W]`, the conv's latest inputs, oldest first.
        recurrent: `[P, HV, K, V]`, fp32 or bf16, with either K or V contiguous.
    """

    conv: Tensor
    recurrent: Tensor

    def __repr__(self) -> str:
        parts = (f"{k}={show_shape(x.shape)} {x.dtype}" for k, x in self._tensors().items())
        return f"{type(self).__name__}({', '.join(parts)})"

    def _tensors(self) -> dict[str, Tensor]:
        return {"conv": self.conv, "recurrent": self.recurrent}

    def state_dict(self) -> dict[str, Tensor]:
        """The two tensors by name, not copied. Strides are no part of this format."""
        return StatePool._tensors(self)

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy saved states into this pool, which keeps its memory, dtypes and strides."""
        own = StatePool._tensors(self)
        if state_dict.keys() != own.keys():
            raise ValueError(f"state_dict must have the keys {list(own)}, got {list(state_dict)}")
        for name, layout in (("conv", "P, C, columns"), ("recurrent", "P, HV, K, V")):
            label = f"state_dict[{name!r}]"
            check_tensors(**{label: state_dict[name]})
            check_shape(label, state_dict[name], layout, own[name].shape)
        for name, tensor in own.items():
            tensor.copy_(state_dict[name].detach())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RingPool(StatePool):
    """A `StatePool` with a ring of each slot's latest tokens, for deferred writes and drafts.

    `recurrent` lags behind by the tokens in the ring, so flush a slot before you read, copy or
    overwrite it yourself. The layer's methods see to that on their own.

    Attributes:
        ring: from `gdn_ops.new_ring`.
    """

    ring: Tensor

    def _tensors(self) -> dict[str, Tensor]:
        return {"conv": self.conv, "recurrent": self.recurrent, "ring": self.ring}

    def state_dict(self) -> dict[str, Tensor]:
        """That of a `StatePool`. It first flushes every slot, which drops waiting drafts."""
        flush_ring(self.conv, self.recurrent, self.ring)
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """As a `StatePool`'s. It also empties the ring."""
        super().load_state_dict(state_dict)
        self.ring.zero_()


torch.export.register_dataclass(StatePool, serialized_type_name="gdn_ops.nn.StatePool")
torch.export.register_dataclass(RingPool, serialized_type_name="gdn_ops.nn.RingPool")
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
        mark_static_address(tensor)
    if ring_size is None:
        return pool
    return RingPool(pool.conv, recurrent, new_ring(pool.conv, recurrent, ring_size))


def check_pool(pool: StatePool, heads: Heads, conv_width: int) -> None:
    if not isinstance(pool, StatePool):
        raise TypeError(f"pool must be a StatePool, got {type(pool).__name__}")
    for name, tensor, layout in (
        ("pool.conv", pool.conv, "P, C, W - 1 or W"),
        ("pool.recurrent", pool.recurrent, "P, HV, K, V"),
    ):
        check_tensors(**{name: tensor})
        check_rank(name, tensor, layout)
        check_dtype(name, tensor)
        check_not_expanded(name, tensor)
    H, HV, K, V = heads
    size, channels = pool.recurrent.shape[0], 2 * H * K + HV * V
    columns = conv_width if pool.conv.shape[2] == conv_width else conv_width - 1
    check_shape("pool.recurrent", pool.recurrent, "P, HV, K, V", (size, HV, K, V))
    check_shape("pool.conv", pool.conv, "P, C, W - 1 or W", (size, channels, columns))
    if isinstance(pool, RingPool):  # each method's first op checks the rest
        check_tensors(**{"pool.ring": pool.ring})
