"""An op's autograd formula, in terms of the names of its arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops._runtime.schema import Schema

Backward = Callable[..., Mapping[str, Tensor | None]]


class Formula:
    """`backward(saved, *result_gradients)` gives the arguments' gradients by name.

    `saved` is the call, or else the nested tuples that `save(call, results)` made. A result's
    gradient may be None, since autograd's own zeros are plain tensors even among DTensors. Empty
    stand-ins take no gradient, and neither do the results whose positions are in `constant`.
    """

    def __init__(
        self,
        schema: Schema,
        backward: Backward,
        save: Callable[[Any, Any], Any] | None,
        constant: Sequence[int],
    ) -> None:
        self.schema, self.differentiate, self.save, self.constant = schema, backward, save, constant

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self.remember(ctx, self.schema.bind(inputs), output)

    def remember(self, ctx: Any, call: Any, results: Any) -> None:
        tensors: list[Tensor] = []

        def set_aside(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            tensors.append(value)
            return Tensor  # marks its place

        ctx.saved = _map_leaves(set_aside, call if self.save is None else self.save(call, results))
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        if isinstance(results, tuple):
            given = [(n, x) for n, x in enumerate(results) if x is not None]
            ctx.mark_non_differentiable(
                *[x for n, x in given if n in self.constant or is_stand_in(x)]
            )

    def backward(
        self, ctx: Any, *incoming: Tensor | None, tensors: Iterator[Tensor] | None = None
    ) -> tuple[Tensor | None, ...]:
        """`tensors` stand for the saved ones."""
        gradients: Mapping[str, Tensor | None] = {}
        if any(x is not None for x in incoming):
            tensors = tensors or iter(ctx.saved_tensors)
            saved = _map_leaves(lambda x: next(tensors) if x is Tensor else x, ctx.saved)
            gradients = self.differentiate(saved, *incoming)
        wanted = zip(self.schema.names, ctx.needs_input_grad, strict=False)
        return tuple([gradients.get(name) if is_needed else None for name, is_needed in wanted])

    def apply(self, call: Any, run: Callable[[], Any]) -> Any:
        """The same autograd node around a replay, without the dispatcher."""
        return _Replayed.apply(*self.schema.given(call), (self, call, run))


class _Replayed(torch.autograd.Function):
    """It saves what the op saves, so a checkpoint may run one and recompute with the other."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.formula, call, run = arguments[-1]
        ctx.formula.remember(ctx, call, results := run())
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        return *ctx.formula.backward(ctx, *incoming), None


class Transformed(torch.autograd.Function):
    """The op's autograd node under `torch.func.grad`, which refuses the one that torch makes.

    Its last argument is the `Op`. A backward op needs it too, since `grad` records its backward.
    """

    @staticmethod
    def forward(*arguments: Any) -> Any:
        *given, op = arguments
        results = op.overload(*given)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        *given, ctx.op = inputs
        if ctx.op.formula is not None:
            ctx.op.formula.setup_context(ctx, given, output)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        if ctx.op.formula is None:
            raise NotImplementedError(f"gdn::{ctx.op.name} does not support second derivatives")
        # A `vjp` that has returned leaves wrappers, which have no address for a replay.
        tensors = map(torch_private.unwrap_if_dead, ctx.saved_tensors)
        return *ctx.op.formula.backward(ctx, *incoming, tensors=tensors), None

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        *given, op = arguments
        return op.vmap(info, dims[:-1], *given)


def new_gradients(call: Any, names: Sequence[str], launch: Launch = UNRECORDED) -> list[Tensor]:
    """Dense and uninitialised. An absent argument's is an empty stand-in."""
    arguments = (getattr(call, name) for name in names)
    return [call[0].new_empty(0) if x is None else launch.empty(x, x.shape) for x in arguments]


def is_stand_in(result: Tensor) -> bool:
    """Whether it is the empty tensor that an op gives for an absent result."""
    return result.dim() == 1 and result.shape[0] == 0


def _map_leaves(function: Callable[[Any], Any], values: Any) -> Any:
    leaves = [_map_leaves(function, x) if isinstance(x, tuple) else function(x) for x in values]
    return tuple.__new__(type(values), leaves)  # a NamedTuple keeps its class
