"""An op's rule for `torch.vmap`: one call on a larger batch if it can, else one for each sample."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.autograd import is_stand_in

Dims = Sequence[int | None]


class Batching(NamedTuple):
    """How an op takes many samples at once."""

    # Whether this call's batch is independent. Packed input has none, and a parameter's gradient
    # is a sum over it. The tensors may have a mapped dimension.
    can_fold: Callable[[Any], bool]
    parameters: Collection[str] = ()  # the tensors that have no batch dimension
    takes_any_rank: bool = False  # so the samples can stay a dimension of their own


def map_samples(op: Any, size: int, dims: Dims, given: Sequence[Any]) -> Any:
    """The results of `op`, each with the samples along dimension 0 unless it is a stand-in."""
    if size == 0:
        raise ValueError(f"vmap of {op} needs at least one sample, got a mapped size of 0")
    samples = [
        op(*[x if dim is None else x.select(dim, n) for x, dim in zip(given, dims, strict=True)])
        for n in range(size)
    ]
    if isinstance(samples[0], Tensor):
        return torch.stack(samples), 0
    results = zip(*samples, strict=True)
    return _with_dims([x[0] if is_stand_in(x[0]) else torch.stack(x) for x in results])


def fold_samples(
    op: Any, batching: Batching, names: Sequence[str], size: int, dims: Dims, given: Sequence[Any]
) -> Any:
    """As `map_samples`, in one call unless a parameter is mapped."""
    arguments = list(zip(names, given, dims, strict=False))

    def fold(name: str, x: Any, dim: int | None) -> Any:
        if not isinstance(x, Tensor) or name in batching.parameters:
            return x
        x = x.expand(size, *x.shape).contiguous() if dim is None else x.movedim(dim, 0)
        if x.dim() == 1:
            raise ValueError(f"{name} has no dimension")
        return x if batching.takes_any_rank else x.flatten(0, 1)

    def unfold(x: Tensor) -> Tensor:
        return x if batching.takes_any_rank or is_stand_in(x) else x.unflatten(0, (size, -1))

    if size != 0 and all(dim is None for name, _, dim in arguments if name in batching.parameters):
        with contextlib.suppress(ValueError):  # raised again below, in the shapes of one sample
            results = op(*[fold(*argument) for argument in arguments])
            if isinstance(results, Tensor):
                return unfold(results), 0
            return _with_dims(list(map(unfold, results)))
    return map_samples(op, size, dims, given)


def _with_dims(results: list[Tensor]) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    return tuple(results), tuple([None if is_stand_in(x) else 0 for x in results])
