"""Pooled prefill in plain PyTorch: the definition of correct, and the CPU path."""

from collections.abc import Callable

from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops.conv.reference import conv_reference
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.reference import reference_forward

# (the state `[1, ...]`, some of the B * T tokens) -> their outputs `[1, T, ...]`, the next state
Advance = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def _follow_routes(advance: Advance, like: Tensor, pool: Tensor, routing: Routing) -> Tensor:
    """Return the output, which is shaped and typed as `like`."""
    output = like.new_zeros(like.shape)
    for start, source, stops in routing.routes(like):
        if 0 <= source < len(pool):
            state = pool[source, None].float()
        else:
            state = pool.new_zeros(1, *pool.shape[1:]).float()
        for end, slot, _ in stops:
            rows, state = advance(state, slice(start, end))
            output.flatten(0, 1)[start:end] = rows[0]
            if 0 <= slot < len(pool):
                pool[slot] = state[0]
            start = end
    return output


def delta_rule_prefill_reference(call: DeltaRule, pool: Tensor, routing: Routing) -> Tensor:
    tokens = {name: getattr(call, name).flatten(0, 1) for name in ("q", "k", "v", "g", "beta")}

    def advance(state: Tensor, span: slice) -> tuple[Tensor, Tensor]:
        piece = {name: x[None, span] for name, x in tokens.items()}
        return reference_forward(call._replace(**piece, initial_state=state))

    return _follow_routes(advance, call.v, pool, routing)


def conv_prefill_reference(
    x: Tensor, pool: Tensor, routing: Routing, weight: Tensor, bias: Tensor | None, silu: bool
) -> Tensor:
    tokens = x.flatten(0, 1)

    def advance(state: Tensor, span: slice) -> tuple[Tensor, Tensor]:
        return conv_reference(tokens[None, span], weight, bias, state, None, silu, pool.shape[2])

    return _follow_routes(advance, x, pool, routing)
