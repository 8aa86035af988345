"""The methods of a delta-rule layer that run the fused steps: deferred writes and drafts."""

from collections.abc import Callable
from typing import Any, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops._pools.slots import read_slots
from gdn_ops.core.step import (
    accept_drafts,
    decode_step,
    deferred_decode_step,
    flush_ring,
    verify_drafts,
)
from gdn_ops.core.step.ring import replace_draft_inputs
from gdn_ops.delta_rule import recurrent_gated_delta_rule
from gdn_ops.nn.arguments import check_drafts, check_ring_pool, check_slot_values, check_tokens
from gdn_ops.nn.pooled_mixer import PooledMixer, beyond_fp16
from gdn_ops.nn.state_pool import RingPool, StatePool, allocate_pool
from gdn_ops.nn.unfused import convolve_with


class RingMixer(PooledMixer):
    """The fused steps take only one decay for each head."""

    @overload
    def new_pool(
        self,
        size: int,
        *,
        state_dtype: torch.dtype = ...,
        k_contiguous: bool = ...,
        ring_size: int,
    ) -> RingPool: ...

    @overload
    def new_pool(
        self,
        size: int,
        *,
        state_dtype: torch.dtype = ...,
        k_contiguous: bool = ...,
        ring_size: int | None = ...,
    ) -> StatePool: ...

    def new_pool(
        self,
        size: int,
        *,
        state_dtype: torch.dtype = torch.float32,
        k_contiguous: bool = False,
        ring_size: int | None = None,
    ) -> StatePool:
        """Zero states for `size` sequences, on the layer's device.

        Args:
            state_dtype: of the recurrent state. 16 bits halve the traffic of `decode`, and are
                rounded without bias.
            k_contiguous: lay the recurrent state out with K contiguous, instead of V.
            ring_size: from 1 to 16. With one, the pool is a `RingPool` with room for that many
                deferred or draft tokens a slot.
        """
        conv_weight, _, _ = self._head_parameters()
        return allocate_pool(size, self._heads(), conv_weight, state_dtype, k_contiguous, ring_size)

    def decode(
        self, x: Tensor, pool: StatePool, slots: Tensor, *, stochastic_rounding: bool = False
    ) -> Tensor:
        """Advance each of N sequences by one token, updating its slot in place.

        A `RingPool` defers the write of the recurrent state until the slot's ring is full.

        Args:
            x: `[N, E]`, `[N, 1, E]` or `[1, N, E]`. The result has the same shape.
            slots: `[N]`, int32 or int64, distinct. A negative one marks padding: nothing is
                stored, and its row of the result is zero if that of x is finite.
            stochastic_rounding: round a bf16 state with noise from torch's generator, where by
                default the noise is a hash of the state.
        """
        self._check_state("decode", pool, slots, x=x)
        check_tokens(x, slots, self.hidden_size)
        check_slot_values(pool, slots, self.backend)
        wants_fused = stochastic_rounding is not False or isinstance(pool, RingPool)
        if not (wants_fused and self._can_fuse()):
            if stochastic_rounding is False:
                return self._decode_in_stages(x, pool, slots)
            raise ValueError(
                "stochastic_rounding must be False while conv1d or norm is hooked or wrapped, "
                f"since only the fused step has it, got {stochastic_rounding!r}"
            )
        step = deferred_decode_step if isinstance(pool, RingPool) else decode_step
        y = self._run_step(step, x.flatten(0, -2), pool, slots, stochastic_rounding)
        return y.view(*x.shape[:-1], y.shape[-1])

    def verify(
        self, x: Tensor, pool: RingPool, slots: Tensor, *, stochastic_rounding: bool = False
    ) -> Tensor:
        """The outputs for T draft tokens of each of N sequences, without advancing any.

        The drafts wait for `accept`. Any other call on their slot drops them.

        Args:
            x: `[N, T, E]`, with T from 1 to 8 and at most the ring's size.
            slots, stochastic_rounding: as for `decode`.
        """
        check_ring_pool(pool)
        self._check_state("verify", pool, slots, x=x)
        check_drafts(x, pool, slots, self.hidden_size)
        check_slot_values(pool, slots, self.backend)
        if not self._can_fuse():
            return self._verify_in_stages(x, pool, slots, stochastic_rounding)
        return self._run_step(verify_drafts, x, pool, slots, stochastic_rounding)

    def accept(self, pool: RingPool, slots: Tensor, accepted: Tensor) -> Tensor:
        """Advance sequence n by the first `accepted[n]` of its verified drafts, and drop the rest.

        Returns:
            `[N]` in int32: how many were kept, which is `accepted` clamped to the drafts waiting.
        """
        check_ring_pool(pool)
        self._check_state("accept", pool, slots, accepted=accepted)
        check_slot_values(pool, slots, self.backend)
        pools = (pool.conv, pool._stored().recurrent, pool.ring)
        return accept_drafts(*pools, slots, accepted, backend=self._portable_backend)

    def flush(
        self, pool: RingPool, slots: Tensor | None = None, *, stochastic_rounding: bool = False
    ) -> StatePool:
        """Carry out the deferred writes of `slots`, or of every slot, and drop waiting drafts.

        Returns:
            A `StatePool` on the same memory, in which those slots are up to date.
        """
        check_ring_pool(pool)
        self._check_state("flush", pool, slots)
        pools = (pool.conv, pool._stored().recurrent, pool.ring)
        backend = self._portable_backend
        flush_ring(*pools, slots, stochastic_rounding=stochastic_rounding, backend=backend)
        return pool._stored()

    def _verify_in_stages(
        self, x: Tensor, pool: RingPool, slots: Tensor, stochastic_rounding: bool
    ) -> Tensor:
        """The modules give the outputs. The fused op only fills the ring, and skips its conv."""
        conv, states, ring = pool._tensors().values()
        options: dict[str, Any] = {"backend": self._portable_backend}
        with torch.no_grad():
            qkv, z, a, b = self._project(x)
            called = convolve_with(self.conv1d, qkv, read_slots(conv, slots), None)
            flush_ring(
                conv, states, ring, slots, stochastic_rounding=stochastic_rounding, **options
            )
            with beyond_fp16(F.silu(called)) as activated:
                rule, initial = self._rule_arguments(activated, a, b), read_slots(states, slots)
                o, _ = recurrent_gated_delta_rule(**rule, initial_state=initial, **options)
            y = self._gate_and_project(o.where(slots[:, None, None, None] >= 0, 0), z)
            taps = F.pad(called.new_ones(called.shape[2], 1), (self.conv_width - 1, 0))
            weights = (taps, rule["A_log"], rule["dt_bias"], taps.new_ones(self.value_head_dim))
            options["beta_scale"] = self.beta_scale
            verify_drafts(called, z, a, b, *weights, conv, states, ring, slots, **options)
            replace_draft_inputs(conv, states, ring, slots, qkv)
            return y

    def _run_step(
        self,
        step: Callable[..., Tensor],
        x: Tensor,
        pool: StatePool,
        slots: Tensor,
        stochastic_rounding: bool,
    ) -> Tensor:
        norm = self.norm
        with torch.no_grad():
            y = step(
                *self._project(x),
                *self._head_parameters(),
                self._norm_weight(),
                *pool._tensors().values(),
                slots,
                conv_bias=self._conv_bias(),
                beta_scale=self.beta_scale,
                norm_eps=norm.variance_epsilon,
                gate_activation=norm.activation,
                stochastic_rounding=stochastic_rounding,
                backend=self._rule_backend(x),
            )
            return self.out_proj(y)
