"""Puts the mixins on a model, takes them off, and says which it has."""

import logging
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, TypeVar

from torch import nn

from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import check_choice
from gdn_ops.adapters.transformers._attention import Attention
from gdn_ops.adapters.transformers._delta_net import DeltaNet
from gdn_ops.adapters.transformers._families import FAMILIES, Mixin, mixin_for, named_mixers
from gdn_ops.adapters.transformers._probe import check_against_stock, fingerprint
from gdn_ops.adapters.transformers._subclass import Patched, has_foreign_forward, mix_in, mix_out
from gdn_ops.adapters.transformers._text_model import TextModel, mask_for_generate

Model = TypeVar("Model", bound=nn.Module)
Part = Literal["mixers", "attention", "norms"]
PARTS = ("mixers", "attention", "norms")
logger = logging.getLogger("gdn_ops")


class Report(NamedTuple):
    """The names of a model's modules that run on gdn_ops, and of the mixers that do not."""

    mixers: list[str]
    attention: list[str]
    norms: list[str]
    unpatched_mixers: list[str]

    def __str__(self) -> str:
        counts = ", ".join(f"{part}: {len(getattr(self, part))}" for part in PARTS)
        left = ", ".join(self.unpatched_mixers)
        return f"On gdn_ops are {counts}" + (f"; not patched are {left}" if left else "")


def patch(
    model: Model, *, parts: Collection[Part] | None = None, backend: Backend = "auto"
) -> Model:
    """Move a model's Gated DeltaNet or KDA layers, norms and attention onto gdn_ops, in place.

    Its parameters and config, and every other model in the process, stay as they are. Patching it
    again replaces the earlier choice of parts and backend.

    Args:
        model: a transformers model with such layers, or any module that holds one: a task head, a
            multimodal model or a PEFT model.
        parts: some of "mixers", "attention" and "norms". By default, all that we know in the model.
        backend: handed to every op, except that "cute" means Triton for the norms.

    Returns:
        The same model. `report` lists what now runs on gdn_ops.
    """
    _check_model(model)
    check_choice("backend", backend, BACKENDS)
    found = {name: (x, mixin) for name, x in model.named_modules() if (mixin := mixin_for(x))}
    if not any(issubclass(mixin, DeltaNet | TextModel) for _, mixin in found.values()):
        raise ValueError(_why_unsupported(model))
    known = [part for part in PARTS if any(mixin._part == part for _, mixin in found.values())]
    if isinstance(parts, str):
        raise TypeError(f"parts must be a collection of names, such as [{parts!r}], got a str")
    if parts is not None and not (parts and set(parts) <= set(known)):
        raise ValueError(f"parts must be one or more of {known} for this model, got {list(parts)}")

    chosen = (None, *(known if parts is None else parts))  # the text model serves every part
    wanted = {
        name: (x, mixin if mixin._part in chosen else None) for name, (x, mixin) in found.items()
    }
    _change(model, wanted)
    for module, mixin in wanted.values():
        if mixin is not None:
            vars(module)["_backend"] = backend
    logger.info("%s", report(model))
    return model


def unpatch(model: Model) -> Model:
    """Give a patched model transformers' own classes back, in place, and return it."""
    _check_model(model)
    _change(model, {name: (x, None) for name, x in model.named_modules() if isinstance(x, Patched)})
    return model


def report(model: nn.Module) -> Report:
    """What `patch` has changed in a model."""
    _check_model(model)
    names: dict[str | None, list[str]] = {part: [] for part in (*PARTS, None)}
    for name, module in model.named_modules():
        if isinstance(module, Patched):
            names[module._part].append(name)
    unpatched = [name for name, x in named_mixers(model).items() if not isinstance(x, Patched)]
    return Report(names["mixers"], names["attention"], names["norms"], unpatched)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _why_unsupported(model: nn.Module) -> str:
    types = ", ".join(family.model_type for family in FAMILIES)
    message = f"model must hold a delta-rule layer, as do {types}; got {type(model).__name__}"
    for name, module in named_mixers(model).items():
        return (
            f"{message}, whose {name} ({type(module).__name__}) overrides such a layer's "
            f"forward or has other parts: {list(module._modules)}"
        )
    return message


def _change(model: nn.Module, wanted: dict[str, tuple[Any, Mixin | None]]) -> None:
    """Every check comes first, so that a refused model is as it was."""
    changes, checked = [], set()
    for name, (module, mixin) in wanted.items():
        if isinstance(module, Patched) == (mixin is not None):
            continue
        if mixin is None and any(getattr(x, "_make_cut", None) for x in model.modules()):
            raise ValueError("model must stay patched, since it is ContextParallel")
        if has_foreign_forward(module):
            raise ValueError(
                f"{name or 'model'} must run transformers' own forward, got one that another "
                "library has replaced; load the model without that library's kernels"
            )
        changes.append((module, mixin))
        if mixin is None:
            continue
        try:
            mixin.check_support(module)
            if issubclass(mixin, DeltaNet) and (key := fingerprint(module)) not in checked:
                check_against_stock(module, mixin)
                checked.add(key)
        except ValueError as error:
            title = f"{name or 'model'} ({type(module).__name__})"
            raise ValueError(f"{title} cannot be patched: {error}") from error

    for module, mixin in changes:
        if mixin is None:
            mix_out(module)
        else:
            mix_in(module, mixin)
    for module in model.modules():
        cls = type(module)  # one that makes its own masks for `generate` keeps them
        if hasattr(cls, "generate") and not hasattr(cls, "create_masks_for_generate"):
            if any(isinstance(child, Attention) for child in module.modules()):
                vars(module)["create_masks_for_generate"] = mask_for_generate
            elif vars(module).get("create_masks_for_generate") is mask_for_generate:
                del module.create_masks_for_generate
