"""The methods of a delta-rule layer that continue sequences from a pool of states."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from gdn_ops._pools.routing import Routing
from gdn_ops._pools.slots import read_slots
from gdn_ops._runtime import debug, rehearsal
from gdn_ops._runtime.checks import check_no_grad, check_same_device, check_shape, check_tensors
from gdn_ops.conv import causal_conv1d_prefill, causal_conv1d_update
from gdn_ops.core.step import flush_ring
from gdn_ops.delta_rule import gated_delta_rule_prefill, gated_delta_rule_update
from gdn_ops.delta_rule.pool_ops import choose_update_backend
from gdn_ops.nn.arguments import check_sequences, check_slot_values, check_slots, check_tokens
from gdn_ops.nn.mixer import Mixer
from gdn_ops.nn.state_pool import RingPool, StatePool, allocate_pool, check_pool
from gdn_ops.nn.unfused import convolve_with
from gdn_ops.norm import gated_rms_norm


class PooledMixer(Mixer):
    """Serves with one op for each stage."""

    _public_name: str  # the public class's, for errors
    _has_collectives = False

    def new_pool(
        self, size: int, *, state_dtype: torch.dtype = torch.float32, k_contiguous: bool = False
    ) -> StatePool:
        """Zero states for `size` sequences, on the layer's device.

        Args:
            state_dtype: of the recurrent state. 16 bits halve the traffic of `decode`, and are
                rounded without bias.
            k_contiguous: lay the recurrent state out with K contiguous, instead of V.
        """
        conv_weight, _, _ = self._head_parameters()
        return allocate_pool(size, self._heads(), conv_weight, state_dtype, k_contiguous, None)

    def prefill(
        self,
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
            x: `[B, T, E]`, or an engine's flat `[T, E]` for B = 1. The result has the same shape.
            slots: `[N]`, int32 or int64, distinct. Nothing is stored for a negative one.
            fresh: `[N]`, bool. Where true, the sequence starts from zero whatever its source holds.
            sources: `[N]`, the slots to continue from; `slots` by default. A negative one means
                zero. Sequences may share one, but may not read what another writes.
            start_positions: `[N]`, how many tokens each sequence had before this call; 0 if None.
            checkpoints: `[M, 3]`, rows of (sequence, position, slot): also store that sequence's
                state after its first `position` tokens in `slot`. A row is skipped unless its token
                is one of this call's.
        """
        if is_flat := isinstance(x, Tensor) and x.dim() == 2:
            x = x[None]
        sequences = check_sequences(x, cu_seqlens, self.hidden_size, self.A_log)
        self._check_state("prefill", pool, slots, x=x)
        check_shape("slots", slots, "N", (sequences,))
        routing = Routing(slots, cu_seqlens, sources, fresh, start_positions, checkpoints)
        routing.check_types()
        routing.check("x", x)
        if debug.is_checking(slots, self.backend):
            routing.check_values(x, pool.conv.shape[0], name="slots")
        with torch.no_grad():
            qkv, z, a, b = self._project(x)
            if not torch.compiler.is_compiling():
                rehearsal.rehearse_if_first(
                    "prefill",
                    (qkv, z, a, b, *pool._tensors().values(), *routing),
                    lambda *_: self._rehearse_prefill(qkv, z, a, b, pool, routing),
                )
            y = self._gate_and_project(self._prefill_heads(qkv, a, b, pool, routing), z)
            return y[0] if is_flat else y

    def _prefill_heads(
        self, qkv: Tensor, a: Tensor, b: Tensor, pool: StatePool, routing: Routing
    ) -> Tensor:
        """The conv and the delta rule."""
        routes: dict[str, Any] = routing.named()
        backend, stored, called = self._portable_backend, pool._stored(), None
        if not self._has_plain_conv():
            history = read_slots(pool.conv, routing.origins())
            called = convolve_with(self.conv1d, qkv, history, routing.cu_seqlens)
        if isinstance(pool, RingPool):
            flush_ring(pool.conv, stored.recurrent, pool.ring, routing.slots(), backend=backend)
        weight, A_log, dt_bias = self._head_parameters()
        qkv = causal_conv1d_prefill(
            qkv, pool.conv, weight=weight, bias=self._conv_bias(), backend=backend, **routes
        )
        qkv = qkv if called is None else F.silu(called)
        inputs = (*self._heads().split(qkv), a, b, A_log, dt_bias, stored.recurrent)
        return gated_delta_rule_prefill(
            *inputs,
            beta_scale=self.beta_scale,
            backend=self._rule_backend(qkv),
            batch_invariant=self.batch_invariant,
            lower_bound=self.lower_bound,
            **routes,
        )

    def _rehearse_prefill(
        self, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, pool: StatePool, routing: Routing
    ) -> None:
        """A user's hook or parametrization must not run twice."""
        if self._can_fuse() and not (is_parametrized(self.conv1d) or is_parametrized(self.norm)):
            o, norm = self._prefill_heads(qkv, a, b, pool, routing), self.norm
            gate, weight = z.unflatten(-1, o.shape[-2:]), self._norm_weight()
            gated_rms_norm(o, gate, weight, activation=norm.activation, backend=norm.backend)

    def decode(self, x: Tensor, pool: StatePool, slots: Tensor) -> Tensor:
        """Advance each of N sequences by one token, updating its slot in place.

        Args:
            x: `[N, E]`, `[N, 1, E]` or `[1, N, E]`. The result has the same shape.
            slots: `[N]`, int32 or int64, distinct. A negative one marks padding: nothing is
                stored, and its row of the result is zero if that of x is finite.
        """
        self._check_state("decode", pool, slots, x=x)
        check_tokens(x, slots, self.hidden_size)
        check_slot_values(pool, slots, self.backend)
        return self._decode_in_stages(x, pool, slots)

    def _decode_in_stages(self, x: Tensor, pool: StatePool, slots: Tensor) -> Tensor:
        """From batch 32 up this beats the fused `decode_step`."""
        backend, states = self._portable_backend, pool._stored().recurrent
        if self.backend == "cute" and not torch.compiler.is_compiling():
            choose_update_backend("cute", states)  # raises now, not after the conv's write
        with torch.no_grad():
            qkv, z, a, b = self._project(x.unsqueeze(1) if x.dim() == 2 else x)
            called = None
            if not self._has_plain_conv():
                by_sequence = qkv.flatten(0, 1)[:, None]
                called = convolve_with(self.conv1d, by_sequence, read_slots(pool.conv, slots), None)
            if isinstance(pool, RingPool):
                flush_ring(pool.conv, states, pool.ring, slots, backend=backend)
            weight, A_log, dt_bias = self._head_parameters()
            bias = self._conv_bias()
            qkv = causal_conv1d_update(qkv, pool.conv, slots, weight, bias, backend=backend)
            qkv = qkv if called is None else F.silu(called).reshape(qkv.shape)
            with beyond_fp16(qkv) as qkv:
                inputs = (*self._heads().split(qkv), a, b, A_log, dt_bias, states, slots)
                o = gated_delta_rule_update(
                    *inputs,
                    beta_scale=self.beta_scale,
                    backend=self.backend,
                    lower_bound=self.lower_bound,
                )
            y = self._gate_and_project(o, z)
            return y.squeeze(1) if x.dim() == 2 else y

    def _check_state(
        self, method: str, pool: StatePool, slots: Tensor | None, **inputs: Tensor
    ) -> None:
        """`inputs` are the method's other tensors. Only `flush` can do without `slots`."""
        check_tensors(**inputs)
        pooled = check_pool(pool, self._heads(), self.conv_width)
        if slots is not None or method != "flush":
            check_slots(slots)
        named = {**inputs, "slots": slots, **pooled}
        check_same_device("the layer", self.A_log, **named)
        layer = self._public_name
        check_no_grad(f"{layer}.{method}", f"{layer}.forward", named, named.values())


@contextlib.contextmanager
def beyond_fp16(qkv: Tensor) -> Iterator[Tensor]:
    """The rule's output takes this dtype, and until the norm it is as large as the state."""
    if qkv.dtype != torch.float16:
        yield qkv
        return
    with torch.autocast("cuda" if qkv.is_cuda else "cpu", enabled=False):
        yield qkv.float()
