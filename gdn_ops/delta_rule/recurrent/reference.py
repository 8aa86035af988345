"""The gated delta rule token by token in plain PyTorch: the definition, and the CPU path."""

import torch
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._pools.rounding import dither
from gdn_ops.delta_rule.gates import log_decay
from gdn_ops.delta_rule.recurrent.steps import Drafts, Options, Steps

L2NORM_EPS = 1e-6


def _token_operands(steps: Steps, options: Options) -> tuple[Tensor, ...]:
    """q, k, v, decay and beta in fp32, each `[B * T, HV, ...]`."""
    q, k, v, g, beta = (tensor.flatten(0, 1).float() for tensor in steps.per_token)
    if options.l2norm_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2NORM_EPS).rsqrt() for x in (q, k))
    softplus = (options.softplus_beta, options.softplus_threshold)
    g = log_decay(g, steps.A_log, steps.dt_bias, options.lower_bound, *softplus)
    beta = options.beta_scale * (beta.sigmoid() if options.sigmoid_beta else beta)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * options.scale, k))
    return q, k, v, g.exp(), beta


def _advance(state: Tensor, operands: tuple[Tensor, ...], span: range, o: Tensor) -> Tensor:
    """Return the state after the tokens of `span`, and write their rows of `o`."""
    q, k, v, decay, beta = operands
    # Products and sums rather than matmuls, which autocast and TF32 would round.
    for t in span:
        state = state * decay[t, :, :, None]
        correction = beta[t, :, None] * (v[t] - (state * k[t, :, :, None]).sum(1))
        state = state + k[t, :, :, None] * correction[:, None]
        o[t] = (state * q[t, :, :, None]).sum(1)
    return state


def update_reference(steps: Steps, options: Options, pool: Tensor, indices: Tensor) -> Tensor:
    operands = _token_operands(steps, options)
    o = steps.v.new_zeros(steps.v.shape)
    spans = Sequences.of(steps.v, steps.cu_seqlens).spans()
    for slot, (start, end) in zip(indices.tolist(), spans, strict=True):
        if 0 <= slot < len(pool) and start < end:
            state = _advance(pool[slot].float(), operands, range(start, end), o.flatten(0, 1))
            pool[slot] = dither(state, pool.dtype)
    return o


def verify_reference(steps: Steps, options: Options, drafts: Drafts) -> Tensor:
    operands = _token_operands(steps, options)
    o = steps.v.new_zeros(steps.v.shape)
    pool, token_pool = drafts.source_pool, drafts.token_pool
    token_slots = drafts.token_slots.tolist()
    parents = None if drafts.parents is None else drafts.parents.tolist()
    spans = Sequences.of(steps.v, steps.cu_seqlens).spans()
    for n, (source, (start, end)) in enumerate(zip(drafts.sources.tolist(), spans, strict=True)):
        if source < 0 or start == end:
            continue
        state = first = pool[source].to(torch.float32, copy=True)
        for t, slot in enumerate(token_slots[n][: end - start]):
            if parents is not None and t > 0 and (parent := parents[n][t]) != t - 1:
                state = first if parent < 0 else token_pool[token_slots[n][parent]].float()
            state = _advance(state, operands, range(start + t, start + t + 1), o.flatten(0, 1))
            if slot >= 0:
                token_pool[slot] = dither(state, token_pool.dtype)
    return o


def recurrent_reference(
    steps: Steps, options: Options, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    operands = _token_operands(steps, options)
    o = steps.v.new_zeros(steps.v.shape)
    spans = Sequences.of(steps.v, steps.cu_seqlens).spans()
    _, _, value_heads, value_dim = o.shape
    shape = (len(spans), value_heads, steps.k.shape[-1], value_dim)
    states = o.new_zeros(shape, dtype=torch.float32)
    if initial_state is not None:
        states.copy_(initial_state)
    for n, (start, end) in enumerate(spans):
        states[n] = _advance(states[n], operands, range(start, end), o.flatten(0, 1))
    return o, states
