"""The step ops in plain PyTorch: the definition of correct, and the CPU path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gdn_ops._pools.rounding import dither
from gdn_ops.conv.arguments import ConvUpdate
from gdn_ops.conv.reference import conv_update_reference
from gdn_ops.core.step.arguments import Accept, Flush, Step
from gdn_ops.core.step.layout import Sizes
from gdn_ops.delta_rule.recurrent.reference import L2NORM_EPS
from gdn_ops.norm.reference import WORD, philox


class _SlotRing:
    """Views of one slot's entries. Cursors that hold garbage are clamped as the kernels do."""

    def __init__(self, entries: Tensor, sizes: Sizes) -> None:
        self.size = len(entries)
        self.corrections = entries[:, : sizes.keys_at].unflatten(1, (sizes.HV, sizes.V))
        self.keys = entries[:, sizes.keys_at : sizes.gates_at].unflatten(1, (sizes.H, sizes.K))
        self.gates = entries[:, sizes.gates_at : sizes.pending_at]
        self.cursors = entries[0, sizes.pending_at : sizes.drafted_at + sizes.HV].view(2, -1)
        pending, drafted = self.cursors[:, 0].nan_to_num().clamp(0, self.size).int().tolist()
        self.pending, self.drafted = pending, min(drafted, self.size - pending)
        self._inputs, self._channels = entries[:, sizes.inputs_at :], sizes.channels

    def inputs(self, dtype: torch.dtype) -> Tensor:
        return self._inputs.view(dtype)[:, : self._channels]

    def set_cursors(self, pending: int, drafted: int) -> None:
        self.cursors[0], self.cursors[1] = pending, drafted

    def apply_pending(self, state: Tensor) -> Tensor:
        for entry in range(self.pending):
            state = _apply(state, self.gates[entry], self.keys[entry], self.corrections[entry])
        return state


def _by_value_head(vectors: Tensor, state: Tensor) -> Tensor:
    """`[H, K]` as `[HV, K, 1]`."""
    return vectors.repeat_interleave(len(state) // len(vectors), 0)[:, :, None]


def _apply(state: Tensor, gate: Tensor, key: Tensor, correction: Tensor) -> Tensor:
    return gate.exp()[:, None, None] * state + _by_value_head(key, state) * correction[:, None]


def _read_state(state: Tensor, vectors: Tensor) -> Tensor:
    """Products and sums rather than a matmul, which autocast and TF32 would round."""
    return (state * _by_value_head(vectors, state)).sum(1)


def _store_state(pool: Tensor, slot: int, state: Tensor, seed: Tensor | None) -> None:
    """With a seed, it adds the kernels' noise bit for bit."""
    if seed is not None:
        HV, K, V = state.shape
        heads = torch.arange(HV, device=state.device)
        counter = (heads, torch.full_like(heads, slot & WORD), *[torch.zeros_like(heads)] * 2)
        words = philox(seed.reshape(()), counter)[:, :, None, None]
        positions = torch.arange(K * V, device=state.device).view(K, V)
        noise = ((words[:, 0] * positions + words[:, 1]) & WORD) >> 16
        rounded = ((state.view(torch.int32) + noise.int()) & -0x10000).view(torch.float32)
        state = torch.where(state.isnan(), state, rounded)
    else:
        state = dither(state, pool.dtype)
    pool[slot] = state


def _live_rows(indices: Tensor, slots: int) -> list[tuple[int, int]]:
    return [(row, slot) for row, slot in enumerate(indices.tolist()) if 0 <= slot < slots]


def _operands(step: Step, sizes: Sizes, row: int, slot: int) -> tuple[Tensor, ...]:
    """q, k, v, the log decay and beta of one sequence, in fp32. A step moves its conv window."""
    qkv, a, b = (x[row].float() for x in (step.qkv, step.a, step.b))
    window = step.conv_pool[slot][None]
    window, first = window.clone() if step.drafts else window, step.indices.new_zeros(1)
    update = ConvUpdate(qkv[None], window, first, step.conv_weight, step.conv_bias)
    conv_out = conv_update_reference(update)[0]
    q, k, v = conv_out.split([sizes.H * sizes.K, sizes.H * sizes.K, sizes.HV * sizes.V], 1)
    q, k = (x.unflatten(1, (sizes.H, sizes.K)) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + L2NORM_EPS).rsqrt() for x in (q, k))
    gates = -step.A_log.float().exp() * F.softplus(a + step.dt_bias.float())
    betas = step.beta_scale * b.sigmoid()
    return q * step.query_scale, k, v.unflatten(1, (sizes.HV, sizes.V)), gates, betas


def _gated_norm(step: Step, o: Tensor, z: Tensor) -> Tensor:
    gate = F.silu(z) if step.gate_activation == "silu" else z.sigmoid()
    normed = o * (o.square().mean(-1, keepdim=True) + step.norm_eps).rsqrt()
    return (normed * step.norm_weight.float()).flatten() * gate


def step_reference(step: Step) -> Tensor:
    """Tokens and the result are `[N, T, ...]`."""
    conv_pool, pool, rings = step.conv_pool, step.pool, step.ring
    sizes, qkv, z = step.sizes, step.qkv, step.z
    y, count = qkv.new_zeros(z.shape), qkv.shape[1]
    for row, slot in _live_rows(step.indices, len(pool)):
        state = pool[slot].float()
        ring = None if rings is None else _SlotRing(rings[slot], sizes)
        if ring is not None:
            state, first = ring.apply_pending(state), ring.pending
            if first + count > ring.size:
                _store_state(pool, slot, state, step.seed)
                first = 0
        operands = zip(*_operands(step, sizes, row, slot), strict=True)
        for t, (q, k, v, gate, beta) in enumerate(operands):
            correction = beta[:, None] * (v - gate.exp()[:, None] * _read_state(state, k))
            state = _apply(state, gate, k, correction)
            y[row, t] = _gated_norm(step, _read_state(state, q), z[row, t].float())
            if ring is not None:
                entry = first + t
                ring.gates[entry], ring.keys[entry], ring.corrections[entry] = gate, k, correction
        if ring is None:
            _store_state(pool, slot, state, step.seed)
        elif step.drafts:
            ring.inputs(conv_pool.dtype)[first : first + count] = qkv[row]
            ring.set_cursors(first, count)
        else:
            ring.set_cursors(first + count, 0)
    return y


def accept_reference(call: Accept) -> Tensor:
    conv_pool, rings, indices, accepted = call.conv_pool, call.ring, call.indices, call.accepted
    sizes, taken = Sizes.of(conv_pool, call.pool), call.new_output().zero_()
    for row, slot in _live_rows(indices, len(conv_pool)):
        ring, window = _SlotRing(rings[slot], sizes), conv_pool[slot]
        taken[row] = count = min(max(int(accepted[row]), 0), ring.drafted)
        inputs = ring.inputs(window.dtype)[ring.pending : ring.pending + count]
        window.copy_(torch.cat([window, inputs.T], 1)[:, count:])
        ring.set_cursors(ring.pending + count, 0)
    return taken


def flush_reference(call: Flush) -> Tensor:
    pool, rings, seed = call.pool, call.ring, call.seed
    sizes, flushed = Sizes.of(call.conv_pool, pool), call.new_output().zero_()
    indices = torch.arange(len(pool)) if call.indices is None else call.indices
    for row, slot in _live_rows(indices, len(pool)):
        ring = _SlotRing(rings[slot], sizes)
        if ring.pending:
            _store_state(pool, slot, ring.apply_pending(pool[slot].float()), seed)
        flushed[row] = ring.pending
        ring.set_cursors(0, 0)
    return flushed
