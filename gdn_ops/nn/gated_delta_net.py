"""The Gated DeltaNet layer of Qwen3-Next, Qwen3.5 and OLMo hybrid."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gdn_ops._pools.indices import check_packing
from gdn_ops._pools.routing import Routing
from gdn_ops._pools.slots import read_slots
from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import (
    check_choice,
    check_finite,
    check_head_dim,
    check_no_grad,
    check_same_device,
    check_shape,
    check_tensors,
)
from gdn_ops.conv import causal_conv1d, causal_conv1d_prefill, causal_conv1d_update
from gdn_ops.conv.arguments import WIDTHS
from gdn_ops.core import gated_delta_core
from gdn_ops.core.arguments import Heads
from gdn_ops.core.step import (
    accept_drafts,
    decode_step,
    deferred_decode_step,
    flush_ring,
    verify_drafts,
)
from gdn_ops.core.step.ring import replace_draft_inputs
from gdn_ops.delta_rule import (
    chunk_gated_delta_rule,
    gated_delta_rule_prefill,
    gated_delta_rule_update,
    recurrent_gated_delta_rule,
)
from gdn_ops.delta_rule.pool_ops import choose_update_backend
from gdn_ops.nn.arguments import (
    check_drafts,
    check_flags,
    check_multiple,
    check_positive,
    check_ring_pool,
    check_sequences,
    check_slot_values,
    check_slots,
    check_tokens,
)
from gdn_ops.nn.conversion import convert_mixer
from gdn_ops.nn.norm import GatedRMSNorm
from gdn_ops.nn.state_pool import RingPool, StatePool, allocate_pool, check_pool
from gdn_ops.nn.unfused import convolve_with, is_plain


class GatedDeltaNet(nn.Module):
    """A token mixer with the parameter names of Qwen3.5's `linear_attn`, whose weights it loads::

        q, k, v = silu(causal_conv(in_proj_qkv(x)))
        g = -exp(A_log) * softplus(in_proj_a(x) + dt_bias)
        beta = beta_scale * sigmoid(in_proj_b(x))
        o = gated_delta_rule(l2norm(q), l2norm(k), v, g, beta)
        y = out_proj(norm(o, gate=in_proj_z(x)))

    `forward` is stateless and differentiable. `prefill` and `decode` continue sequences whose
    states lie in a `StatePool`. With a `RingPool` there are also `verify`, `accept` and `flush`.
    While `conv1d` or `norm` is hooked or wrapped, each method calls it, and so is not fused.

    Args:
        hidden_size: E, the width of the input and the output.
        num_key_heads, num_value_heads: H and HV, a multiple of H.
        key_head_dim, value_head_dim: K and V, multiples of 16 up to 256.
        conv_width: W, from 2 to 4.
        norm_eps, gate_activation: of the gated norm; "silu" or "sigmoid".
        beta_scale: the bound of beta, at most 2. OLMo uses 2, for negative eigenvalues.
        backend: handed to every op, except that "cute" binds only `decode` on a `StatePool`.
        batch_invariant: give a sequence the same bits alone and in any batch, from the input
            projections' outputs to the input of `out_proj`. See `gdn_ops.gated_delta_core`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_key_heads: int,
        num_value_heads: int,
        key_head_dim: int = 128,
        value_head_dim: int = 128,
        *,
        conv_width: int = 4,
        norm_eps: float = 1e-6,
        gate_activation: str = "silu",
        beta_scale: float = 1.0,
        backend: Backend = "auto",
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(
            hidden_size=hidden_size,
            num_key_heads=num_key_heads,
            num_value_heads=num_value_heads,
            key_head_dim=key_head_dim,
            value_head_dim=value_head_dim,
            conv_width=conv_width,
        )
        check_head_dim("key_head_dim", key_head_dim)
        check_head_dim("value_head_dim", value_head_dim)
        check_choice("conv_width", conv_width, WIDTHS)
        check_multiple("num_value_heads", num_value_heads, "num_key_heads", num_key_heads)
        check_choice("gate_activation", gate_activation, ("silu", "sigmoid"))
        check_finite("norm_eps", norm_eps, at_least=0)
        if not 0 < beta_scale <= 2:
            raise ValueError(f"beta_scale must be above 0 and at most 2, got {beta_scale}")
        check_flags(batch_invariant=batch_invariant)
        self.hidden_size, self.conv_width, self.beta_scale = hidden_size, conv_width, beta_scale
        self.num_key_heads, self.num_value_heads = num_key_heads, num_value_heads
        self.key_head_dim, self.value_head_dim = key_head_dim, value_head_dim
        value_width = num_value_heads * value_head_dim
        self.conv_channels = channels = 2 * num_key_heads * key_head_dim + value_width

        def linear(inputs: int, outputs: int) -> nn.Module:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        self.in_proj_qkv = linear(hidden_size, channels)
        self.in_proj_z = linear(hidden_size, value_width)
        self.in_proj_b = linear(hidden_size, num_value_heads)
        self.in_proj_a = linear(hidden_size, num_value_heads)
        self.conv1d = nn.Conv1d(
            channels, channels, conv_width, groups=channels, bias=False, device=device, dtype=dtype
        )
        self.A_log = nn.Parameter(torch.empty(num_value_heads, device=device, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(num_value_heads, device=device, dtype=dtype))
        self.norm = GatedRMSNorm(
            value_head_dim, eps=norm_eps, activation=gate_activation, device=device, dtype=dtype
        )
        self.out_proj = linear(value_width, hidden_size)
        self.backend, self.batch_invariant = backend, batch_invariant
        self.reset_parameters()

    @classmethod
    def from_transformers(
        cls, layer: nn.Module, *, backend: Backend = "auto", batch_invariant: bool = False
    ) -> Self:
        """The layer that equals a transformers model's `linear_attn`, patched or not.

        It shares that module's parameters and projections. Only those input projections of
        Qwen3-Next and OLMo that need rearranging are copies. If the two differ on random tokens,
        it raises ValueError.
        """
        return convert_mixer(cls, layer, backend=backend, batch_invariant=batch_invariant)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw `A_log` and `dt_bias` as Mamba-2 does: memories of about 1 to 1000 tokens.

        Submodules reset their own parameters.
        """
        draw = torch.empty_like(self.A_log, dtype=torch.float32)
        self.A_log.copy_(draw.uniform_(1, 16).log())
        step = draw.uniform_(math.log(1e-3), math.log(1e-1)).exp()
        self.dt_bias.copy_(step.expm1().log())  # the inverse of softplus

    @property
    def backend(self) -> Backend:
        return self._backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        check_choice("backend", backend, BACKENDS)
        self._backend = backend
        self._portable_backend: Backend = "triton" if backend == "cute" else backend
        self.norm.backend = self._portable_backend

    def extra_repr(self) -> str:
        return (
            f"key_heads={self.num_key_heads}x{self.key_head_dim}, "
            f"value_heads={self.num_value_heads}x{self.value_head_dim}, "
            f"beta_scale={self.beta_scale}, backend={self.backend!r}, "
            f"batch_invariant={self.batch_invariant}"
        )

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

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        """Map whole sequences `[B, T, E]` to `[B, T, E]`, each from a zero state.

        With `cu_seqlens` (`[N + 1]`), B is 1 and holds N packed sequences.
        """
        check_sequences(x, cu_seqlens, self.hidden_size, self.A_log)
        if not self._can_fuse():
            return self._forward_in_stages(x, cu_seqlens)
        norm = self.norm
        y, _, _ = gated_delta_core(
            *self._project(x),
            *self._head_parameters(),
            self._norm_weight(),
            self._heads().H,
            conv_bias=self._conv_bias(),
            cu_seqlens=cu_seqlens,
            beta_scale=self.beta_scale,
            norm_eps=norm.variance_epsilon,
            gate_activation=norm.activation,
            backend=self._rule_backend(x),
            batch_invariant=self.batch_invariant,
        )
        return self.out_proj(y)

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
            start_positions: `[N]`, how many tokens each sequence had before this call.
            checkpoints: `[M, 3]`, rows of (sequence, position, slot): also store that sequence's
                state after its first `position` tokens in `slot`. A row is skipped unless its token
                is one of this call's. It needs `start_positions`.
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
        routes: dict[str, Any] = routing.named()
        backend, stored = self._portable_backend, pool._stored()
        with torch.no_grad():
            qkv, z, a, b = self._project(x)
            called = None
            if not self._has_plain_conv():
                called = convolve_with(
                    self.conv1d, qkv, read_slots(pool.conv, routing.origins()), cu_seqlens
                )
            if isinstance(pool, RingPool):
                flush_ring(pool.conv, stored.recurrent, pool.ring, routing.slots(), backend=backend)
            weight, A_log, dt_bias = self._head_parameters()
            qkv = causal_conv1d_prefill(
                qkv, pool.conv, weight=weight, bias=self._conv_bias(), backend=backend, **routes
            )
            qkv = qkv if called is None else F.silu(called)
            inputs = (*self._heads().split(qkv), a, b, A_log, dt_bias, stored.recurrent)
            o = gated_delta_rule_prefill(
                *inputs,
                beta_scale=self.beta_scale,
                backend=self._rule_backend(x),
                batch_invariant=self.batch_invariant,
                **routes,
            )
            y = self._gate_and_project(o, z)
            return y[0] if is_flat else y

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

    def _forward_in_stages(self, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        qkv, z, a, b = self._project(x)
        if self._has_plain_conv():
            conv = (self._head_parameters()[0], self._conv_bias())
            qkv, _ = causal_conv1d(
                qkv, *conv, cu_seqlens=cu_seqlens, backend=self._portable_backend
            )
        else:
            check_packing(cu_seqlens, x, self.backend)
            qkv = F.silu(convolve_with(self.conv1d, qkv, None, cu_seqlens))
        o, _ = chunk_gated_delta_rule(
            **self._rule_arguments(qkv, a, b),
            cu_seqlens=cu_seqlens,
            backend=self._rule_backend(x),
            batch_invariant=self.batch_invariant,
        )
        return self._gate_and_project(o, z)

    def _decode_in_stages(self, x: Tensor, pool: StatePool, slots: Tensor) -> Tensor:
        """From batch 32 up this beats `decode_step`."""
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
            with _beyond_fp16(qkv) as qkv:
                inputs = (*self._heads().split(qkv), a, b, A_log, dt_bias, states, slots)
                o = gated_delta_rule_update(
                    *inputs, beta_scale=self.beta_scale, backend=self.backend
                )
            y = self._gate_and_project(o, z)
            return y.squeeze(1) if x.dim() == 2 else y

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
            with _beyond_fp16(F.silu(called)) as activated:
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
        check_no_grad(f"GatedDeltaNet.{method}", "GatedDeltaNet.forward", named, named.values())

    def _rule_backend(self, x: Tensor) -> Backend:
        """A "cute" layer may have sizes that the Hopper kernels do not take."""
        return "auto" if self.backend == "cute" and x.is_cuda else self._portable_backend

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)

    def _rule_arguments(self, qkv: Tensor, a: Tensor, b: Tensor) -> dict[str, Any]:
        """For the functional delta rule ops."""
        (q, k, v), (_, A_log, dt_bias) = self._heads().split(qkv), self._head_parameters()
        gates = {"g": a, "beta": b, "A_log": A_log, "dt_bias": dt_bias}
        options = {"l2norm_qk": True, "sigmoid_beta": True, "beta_scale": self.beta_scale}
        return {"q": q, "k": k, "v": v, **gates, **options}

    def _has_plain_conv(self) -> bool:
        return is_plain(self.conv1d, nn.Conv1d.forward)

    def _can_fuse(self) -> bool:
        return self._has_plain_conv() and is_plain(self.norm, GatedRMSNorm.forward)

    # Under `HeadParallel`, the methods below cover one rank's heads.

    def _heads(self) -> Heads:
        H, HV = self.num_key_heads, self.num_value_heads
        return Heads(H, HV, self.key_head_dim, self.value_head_dim)

    def _head_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """The conv's weight as `[C, W]`, `A_log` and `dt_bias`."""
        return self.conv1d.weight.squeeze(1), self.A_log, self.dt_bias

    def _conv_bias(self) -> Tensor | None:
        return self.conv1d.bias

    def _norm_weight(self) -> Tensor:
        return self.norm.weight

    def _gate_and_project(self, o: Tensor, z: Tensor) -> Tensor:
        y = self.norm(o, torch.unflatten(z, -1, o.shape[-2:])).flatten(-2)
        return self.out_proj(y if y.dtype == z.dtype else y.to(z.dtype))


@contextlib.contextmanager
def _beyond_fp16(qkv: Tensor) -> Iterator[Tensor]:
    """The rule's output takes this dtype, and until the norm it is as large as the state."""
    if qkv.dtype != torch.float16:
        yield qkv
        return
    with torch.autocast("cuda" if qkv.is_cuda else "cpu", enabled=False):
        yield qkv.float()
