"""Turns a description of an op's independent axes into a DTensor strategy.

`register_sharding` would be the public way, but it takes no op that returns a list, and its cache
overlooks flags such as `output_final_state`, which decide what is returned.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema, OpSpec, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import generate_redistribute_costs

# A tensor's layout has a letter for each leading dimension along which the op may be cut, and a
# dot for the others: "b.h" is cut by batch along 0 and by head along 2. An input that lacks the
# letter is replicated. An output that lacks it is a sum over the ranks, as a weight's gradient is.
Layout = str
# The op's arguments by name. A tensor has only `shape` and `ndim`.
Arguments = dict[str, Any]
# The layouts of the inputs by name, and of the outputs in order; None for an empty stand-in.
Rule = Callable[[Arguments], tuple[dict[str, Layout], Sequence[Layout | None]]]
# For each dimension of the mesh, the letter that it cuts, or None.
Cuts = tuple[str | None, ...]


def register(name: str, rule: Rule) -> None:
    op = getattr(torch.ops.gdn, name).default
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        op,
        lambda call: _strategy(rule, call),
        RuntimeSchemaInfo(static_argnum=0, needs_pytree=True),
    )


def _strategy(rule: Rule, call: OpSchema) -> OpStrategy:
    schema, mesh = call.op._schema, call.get_mesh_from_args()
    arguments: Arguments = {x.name: x.default_value for x in schema.arguments}
    arguments |= dict(zip(arguments, call.args_schema, strict=False))
    tensors = {name: x for name, x in arguments.items() if isinstance(x, OpStrategy)}
    layouts, outputs = rule(arguments)
    inputs = {name: layouts.get(name, "") for name in tensors}
    pools = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    letters = sorted(set("".join(inputs.values())) - {"."})
    returns_one_tensor = len(schema.returns) == 1 and call.return_type_tensor()
    current = {name: x.strategies[0].output_spec for name, x in tensors.items()}

    choices = []
    for cuts in itertools.product([None, *letters], repeat=mesh.ndim):
        if not all(_can_cut(letter, cuts, mesh, tensors, inputs) for letter in letters):
            continue
        wanted = {
            name: DTensorSpec(mesh, _place(inputs[name], cuts, Replicate()), spec.tensor_meta)
            for name, spec in current.items()
        }
        # A redistributed pool would be a copy, and the update would be lost with it.
        if any(wanted[name].placements != current[name].placements for name in pools):
            continue
        results = tuple(
            DTensorSpec(
                mesh, _place(layout or "", cuts, Replicate() if layout is None else Partial())
            )
            for layout in outputs
        )
        choices.append(
            OpSpec(
                results[0] if returns_one_tensor else results,
                list(wanted.values()),
                [generate_redistribute_costs(tensors[name], wanted[name]) for name in tensors],
            )
        )
    if not choices and not letters:
        name = next(name for name in pools if not current[name].is_replicated())
        raise ValueError(
            f"{name} must be replicated, got {current[name].placements}: {call.op._opname} cannot "
            "be sharded. To decode by head, give it each rank's own tensors, as HeadParallel does"
        )
    if not choices:
        dims = " and ".join(str(inputs[name].index("h")) for name in pools)
        raise ValueError(
            f"{' and '.join(pools)} must be replicated, or sharded along dimension {dims} in whole "
            f"groups of heads, got {' and '.join(str(current[name].placements) for name in pools)}"
        )
    return OpStrategy(choices)


def _place(layout: Layout, cuts: Cuts, otherwise: Placement) -> tuple[Placement, ...]:
    def along(letter: str) -> Placement:
        return Shard(layout.index(letter)) if letter in layout else otherwise

    return tuple(Replicate() if letter is None else along(letter) for letter in cuts)


def _can_cut(
    letter: str,
    cuts: Cuts,
    mesh: DeviceMesh,
    tensors: dict[str, OpStrategy],
    layouts: dict[str, Layout],
) -> bool:
    """Whether every rank gets something, and value heads stay with their key head."""
    parts = math.prod(mesh.size(dim) for dim, cut in enumerate(cuts) if cut == letter)
    if parts == 1:
        return True
    sizes = [x.shape[layouts[n].index(letter)] for n, x in tensors.items() if letter in layouts[n]]
    if all(size > 0 and size % parts == 0 for size in sizes):
        return True
    # DTensor rounds the pieces up, so an uneven cut can leave the last rank none.
    size = sizes[0]
    for dim in (dim for dim, cut in enumerate(cuts) if cut == letter):
        size -= (mesh.size(dim) - 1) * -(-size // mesh.size(dim))
        if size <= 0:
            return False
    return all(size == sizes[0] for size in sizes)
