"""The chunked delta rule in plain PyTorch: the definition of correct, and the CPU path."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from gdn_ops._device.triton.gates import LOWEST_GATE
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._pools.routing import Routing
from gdn_ops.delta_rule.arguments import DIFFERENTIABLE, DeltaRule
from gdn_ops.delta_rule.gates import log_decay

CHUNK = 64
CHANNEL_CHUNK = 16  # its decays take memory for each pair of tokens and each channel


def _l2norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _activate(call: DeltaRule, rows: Tensor) -> list[Tensor]:
    """The given tokens' q, k, v, g and beta as the recurrence sees them: fp32, `[HV, T, ...]`."""
    q, k, v, g, beta = (x.flatten(0, 1)[rows].float() for x in call.per_token)
    if call.l2norm_qk:
        q, k = _l2norm(q), _l2norm(k)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * call.query_scale, k))
    g = log_decay(g, call.A_log, call.dt_bias, call.lower_bound)
    g = g if call.has_channel_gates else g[..., 0]
    beta = call.beta_scale * (beta.sigmoid() if call.sigmoid_beta else beta)
    return [x.transpose(0, 1) for x in (q, k, v, g.clamp(min=LOWEST_GATE.value), beta)]


def _advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk of every head: its output, and the state after it."""
    # Each span of gates is summed on its own. A difference of cumsums would cancel, in the
    # values and in the gradient.
    spans = g[:, :, None].expand(-1, -1, g.shape[1]).tril(-1).cumsum(1)
    decay = spans.exp().tril()
    from_start, to_end = g.cumsum(1).exp()[:, :, None], decay[:, -1, :, None]
    lower = beta[:, :, None] * (k @ k.mT) * decay
    residual = beta[:, :, None] * (v - from_start * (k @ state))
    correction = torch.linalg.solve_triangular(lower, residual, upper=False, unitriangular=True)
    output = from_start * (q @ state) + ((q @ k.mT) * decay) @ correction
    return output, from_start[:, -1:] * state + k.mT @ (to_end * correction)


def _advance_by_channel(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """As `_advance`, with the decays inside the sums over channels."""
    pairs = g.mT[..., None].expand(-1, -1, -1, g.shape[1])
    decayed_keys = pairs.tril(-1).cumsum(2).exp().tril() * k.mT[:, :, None]  # [HV, K, T, T]
    scores, lower = ((x.mT[..., None] * decayed_keys).sum(1) for x in (q, k * beta[:, :, None]))
    from_start = g.cumsum(1).exp()
    residual = beta[:, :, None] * (v - (from_start * k) @ state)
    correction = torch.linalg.solve_triangular(lower, residual, upper=False, unitriangular=True)
    output = (from_start * q) @ state + scores @ correction
    return output, from_start[:, -1, :, None] * state + decayed_keys[:, :, -1] @ correction


def reference_forward(call: DeltaRule) -> tuple[Tensor, Tensor]:
    """The output and the final state. Differentiable."""
    v = call.v
    spans = Sequences.of(v, call.cu_seqlens).spans()
    rows = torch.tensor([t for span in spans for t in range(*span)], dtype=torch.long)
    rows = rows.to(v.device)
    states = call.initial_state
    states = v.new_zeros(call.state_shape) if states is None else states
    by_channel = call.has_channel_gates
    advance, chunk = (_advance_by_channel, CHANNEL_CHUNK) if by_channel else (_advance, CHUNK)
    chunk_sizes = [[min(chunk, end - t) for t in range(start, end, chunk)] for start, end in spans]
    outputs, finals = [], []
    with torch.autocast(v.device.type, enabled=False):
        sizes = [size for sequence in chunk_sizes for size in sequence] or [0]
        chunks = zip(*(x.split(sizes, 1) for x in _activate(call, rows)), strict=True)
        for state, sequence in zip(states.float(), chunk_sizes, strict=True):
            for _ in sequence:
                output, state = advance(state, *next(chunks))
                outputs.append(output.transpose(0, 1).to(v.dtype))
            finals.append(state)
    o = v.new_zeros(v.shape).flatten(0, 1)
    o = o.index_put((rows,), torch.cat(outputs)) if outputs else o
    final_state = torch.stack(finals).contiguous() if finals else states.float().clone()
    return o.view(v.shape), final_state


def reference_backward(call: DeltaRule, d_output: Tensor, d_final: Tensor | None) -> list[Tensor]:
    """The gradients of the arguments in DIFFERENTIABLE; an absent one's is an empty stand-in."""

    def differentiate() -> list[Tensor]:
        given = {name: x for name in DIFFERENTIABLE if (x := getattr(call, name)) is not None}
        leaves = {name: x.detach().clone().requires_grad_() for name, x in given.items()}
        output, final_state = reference_forward(call._replace(**leaves))
        loss = (output.float() * d_output).sum()
        if d_final is not None:
            loss = loss + (final_state * d_final).sum()
        if loss.requires_grad:
            loss.backward()
        gradients = call.new_gradients()
        for name, gradient in zip(DIFFERENTIABLE, gradients, strict=True):
            found = leaves[name].grad if name in leaves else None
            gradient.zero_() if found is None else gradient.copy_(found)
        return gradients

    def on_callers_stream() -> list[Tensor]:
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            return differentiate()

    # Autograd is switched off inside an op, by state that belongs to the calling thread.
    stream = torch.cuda.current_stream(call.v.device) if call.v.is_cuda else None
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate if stream is None else on_callers_stream).result()


def prefill_reference(call: DeltaRule, pool: Tensor, routing: Routing) -> Tensor:
    tokens = {name: getattr(call, name).flatten(0, 1) for name in ("q", "k", "v", "g", "beta")}

    def advance(state: Tensor, span: slice) -> tuple[Tensor, Tensor]:
        piece = {name: x[None, span] for name, x in tokens.items()}
        return reference_forward(call._replace(**piece, initial_state=state))

    return routing.follow(advance, call.v, pool, decays=True)
