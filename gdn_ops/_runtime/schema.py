"""Reads an op's schema and its type checks off the NamedTuple of its arguments.

A last field that is itself a NamedTuple stands for its fields, as a forward's arguments do among
those of its backward.
"""

import inspect
import numbers
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.checks import check_choice

# What an annotation admits, and its name in a message.
_KINDS: dict[Any, tuple[tuple[type, ...], str]] = {
    Tensor: ((Tensor,), "a tensor"),
    float: ((float, int, torch.SymFloat, torch.SymInt, numbers.Real), "a number"),
    int: ((int, torch.SymInt, numbers.Integral), "an int"),
    bool: ((bool,), "a bool"),
    str: ((str,), "a string"),
    torch.dtype: ((torch.dtype,), "a dtype"),
    Sequence[int]: ((tuple, list), "a list of ints"),
    type(None): ((type(None),), "None"),
}


class Field(NamedTuple):
    name: str
    annotation: Any
    default: Any = inspect.Parameter.empty


def _fields_of(arguments: Any) -> list[Field]:
    defaults = arguments._field_defaults
    return [
        Field(name, annotation, defaults.get(name, inspect.Parameter.empty))
        for name, annotation in typing.get_type_hints(arguments).items()
    ]


class Schema:
    """`fixed` gives the values of fields that this op leaves out, where several share a tuple."""

    def __init__(self, arguments: Any, fixed: Mapping[str, Any]) -> None:
        self.arguments, self.fixed, fields = arguments, fixed, _fields_of(arguments)
        self.inner = None
        if hasattr(fields[-1].annotation, "_fields"):
            self.inner, self.outer_count = fields[-1].annotation, len(fields) - 1
            fields = fields[:-1] + _fields_of(self.inner)
        self.all_names = [field.name for field in fields]
        self.fields = [field for field in fields if field.name not in fixed]
        self.names = [field.name for field in self.fields]
        self.choices, self.kinds = [], []
        for at, (name, annotation, _) in enumerate(fields):
            members = typing.get_args(annotation)
            if typing.get_origin(annotation) is Literal:
                self.choices.append((at, name, members))
            elif name not in fixed:
                kinds = members if isinstance(annotation, types.UnionType) else [annotation]
                admitted = sum((_KINDS[kind][0] for kind in kinds), ())
                self.kinds.append((at, name, admitted, " or ".join(_KINDS[x][1] for x in kinds)))

    def flatten(self, call: Any) -> Sequence[Any]:
        """The values of `all_names`."""
        return call if self.inner is None else (*call[:-1], *call[-1])

    def given(self, values: Sequence[Any]) -> Sequence[Any]:
        """Of the values of `all_names`, those that the op takes."""
        if not self.fixed:
            return values
        return [values[at] for at, name in enumerate(self.all_names) if name not in self.fixed]

    def bind(self, given: Sequence[Any]) -> Any:
        """The dispatcher leaves out trailing arguments that have their default, and makes lists."""
        given = [tuple(x) if type(x) is list else x for x in given]
        if self.inner is not None:
            return self.arguments(
                *given[: self.outer_count], self.inner(*given[self.outer_count :])
            )
        if self.fixed:
            return self.arguments(**dict(zip(self.names, given, strict=False)), **self.fixed)
        return self.arguments(*given)

    def check_types(self, values: Sequence[Any]) -> None:
        """The dispatcher would answer a wrong type with a RuntimeError that prints the schema."""
        for at, name, admitted, expected in self.kinds:
            if not isinstance(values[at], admitted):
                raise TypeError(f"{name} must be {expected}, got {type(values[at]).__name__}")
        self.check_choices(values)

    def check_choices(self, values: Sequence[Any]) -> None:
        for at, name, choices in self.choices:
            check_choice(name, values[at], choices)


def signature_of(fields: Collection[Field], results: Any) -> inspect.Signature:
    """In the types that a schema has: a choice is a string, and every result is a tensor."""
    if typing.get_origin(results) is tuple:
        results = tuple[(Tensor,) * len(typing.get_args(results))]  # type: ignore[misc]
    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=default,
            annotation=str if typing.get_origin(annotation) is Literal else annotation,
        )
        for name, annotation, default in fields
    ]
    return inspect.Signature(parameters, return_annotation=results)
