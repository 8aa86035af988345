"""The methods of `GatedDeltaNet` that continue sequences whose states lie in a pool."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops._runtime.checks import check_shape
from gdn_ops.core.step import (
    accept_drafts,
    decode_step,
    deferred_decode_step,
    flush_ring,
    verify_drafts,
)
from gdn_ops.nn.arguments import (
    check_drafts,
    check_ring_pool,
    check_sequences,
    check_slot_values,
    check_state,
    check_tokens,
    is_debugging,
)
from gdn_ops.nn.staged import decode_in_stages
from gdn_ops.nn.state_pool import RingPool, StatePool
from gdn_ops.prefill import causal_conv1d_prefill, gated_delta_rule_prefill

if TYPE_CHECKING:
    from gdn_ops.nn.gated_delta_net import GatedDeltaNet


def prefill(
    self: "GatedDeltaNet",
    x: Tensor,
    pool: StatePool,
    slots: Tensor,
    cu_seqlens: Tensor | None = None,
    fresh: Tensor | None = None,
    *,
    sources: Tensor | None = None,
    start_positions: Tensor | None = None,
    checkpoints: Tensor | None = None,
) -> Tensor:
    """As `forward`, but sequence n continues from a slot and leaves its state in `slots[n]`.

    Args:
        slots: `[N]`, int32 or int64, distinct. Nothing is stored for a negative or too large one.
        fresh: `[N]`, bool. Where true, the sequence starts from zero whatever its source holds.
        sources: `[N]`, the slots to continue from; `slots` by default. A negative or too large one
            means zero. Sequences may share one, but may not read what another writes.
        start_positions: `[N]`, how many tokens each sequence had before this call.
        checkpoints: `[M, 3]`, rows of (sequence, position, slot): also store that sequence's state
            after its first `position` tokens in `slot`. A row is skipped unless its token is one
            of this call's. It needs `start_positions`.
    """
    sequences = check_sequences(self, x, cu_seqlens)
    check_state(self, "prefill", pool, slots, x=x)
    check_shape("slots", slots, "N", (sequences,))
    routing = Routing(slots, cu_seqlens, sources, fresh, start_positions, checkpoints)
    routing.check_types()
    routing.check("x", x)
    if is_debugging(slots):
        routing.check_values(x, pool.recurrent.shape[0], name="slots")
    routes: dict[str, Any] = routing.named()
    backend = self._portable_backend
    with torch.no_grad():
        qkv, z, a, b = self._project(x)
        if isinstance(pool, RingPool):
            flush_ring(pool.conv, pool.recurrent, pool.ring, routing.slots(), backend=backend)
        weight = self.conv1d.weight.squeeze(1)
        qkv = causal_conv1d_prefill(qkv, pool.conv, weight=weight, backend=backend, **routes)
        inputs = (*self._split_heads(qkv), a, b, self.A_log, self.dt_bias, pool.recurrent)
        o = gated_delta_rule_prefill(
            *inputs,
            beta_scale=self.beta_scale,
            backend=self._rule_backend(x),
            batch_invariant=self.batch_invariant,
            **routes,
        )
        return self._gate_and_project(o, z)


def decode(
    self: "GatedDeltaNet",
    x: Tensor,
    pool: StatePool,
    slots: Tensor,
    *,
    stochastic_rounding: bool = False,
) -> Tensor:
    """Advance each of N sequences by one token, updating its slot in place.

    A `RingPool` defers the write of the recurrent state until the slot's ring is full.

    Args:
        x: `[N, E]`, `[N, 1, E]` or `[1, N, E]`. The result has the same shape.
        slots: `[N]`, int32 or int64, distinct. A negative or too large one marks padding:
            nothing is stored, and its row of the result is zero if that of x is finite.
        stochastic_rounding: round a bf16 state up or down at random, so that slow decay does not
            stall. It draws from torch's generator.
    """
    check_state(self, "decode", pool, slots, x=x)
    check_tokens(self, x, slots)
    check_slot_values(pool, slots)
    if stochastic_rounding is False and not isinstance(pool, RingPool):
        return decode_in_stages(self, x, pool, slots)

    step = deferred_decode_step if isinstance(pool, RingPool) else decode_step
    y = _run_step(self, step, x.flatten(0, -2), pool, slots, stochastic_rounding)
    return y.view(*x.shape[:-1], y.shape[-1])


def verify(
    self: "GatedDeltaNet",
    x: Tensor,
    pool: RingPool,
    slots: Tensor,
    *,
    stochastic_rounding: bool = False,
) -> Tensor:
    """The outputs for T draft tokens of each of N sequences, without advancing any.

    The drafts wait for `accept`. Any other call on their slot drops them.

    Args:
        x: `[N, T, E]`, with T from 1 to 8 and at most the ring's size.
        slots, stochastic_rounding: as for `decode`.
    """
    check_ring_pool(pool)
    check_state(self, "verify", pool, slots, x=x)
    check_drafts(self, x, pool, slots)
    check_slot_values(pool, slots)
    return _run_step(self, verify_drafts, x, pool, slots, stochastic_rounding)


def accept(self: "GatedDeltaNet", pool: RingPool, slots: Tensor, accepted: Tensor) -> Tensor:
    """Advance sequence n by the first `accepted[n]` of its verified drafts, and drop the others.

    Returns:
        `[N]` in int32: how many were kept, which is `accepted` clamped to the drafts waiting.
    """
    check_ring_pool(pool)
    check_state(self, "accept", pool, slots, accepted=accepted)
    check_slot_values(pool, slots)
    pools = (pool.conv, pool.recurrent, pool.ring)
    return accept_drafts(*pools, slots, accepted, backend=self._portable_backend)


def flush(
    self: "GatedDeltaNet",
    pool: RingPool,
    slots: Tensor | None = None,
    *,
    stochastic_rounding: bool = False,
) -> StatePool:
    """Carry out the deferred writes of `slots`, or of every slot, and drop their waiting drafts.

    Returns:
        A `StatePool` on the same memory, in which those slots are up to date.
    """
    check_ring_pool(pool)
    check_state(self, "flush", pool, slots)
    pools, backend = (pool.conv, pool.recurrent, pool.ring), self._portable_backend
    flush_ring(*pools, slots, stochastic_rounding=stochastic_rounding, backend=backend)
    return StatePool(pool.conv, pool.recurrent)


def _run_step(
    layer: "GatedDeltaNet",
    step: Callable[..., Tensor],
    x: Tensor,
    pool: StatePool,
    slots: Tensor,
    stochastic_rounding: bool,
) -> Tensor:
    with torch.no_grad():
        y = step(
            *layer._project(x),
            layer.conv1d.weight.squeeze(1),
            layer.A_log,
            layer.dt_bias,
            layer.norm.weight,
            *pool._tensors().values(),
            slots,
            beta_scale=layer.beta_scale,
            norm_eps=layer.norm.variance_epsilon,
            gate_activation=layer.norm.activation,
            stochastic_rounding=stochastic_rounding,
            backend=layer._rule_backend(x),
        )
        return layer.out_proj(y)
