"""Changes what one module does, and no other of its class."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.backend import Backend
from gdn_ops.nn.unfused import is_plain


class Patched(nn.Module):
    """The base of the mixins that go in front of a transformers class."""

    _mixin: type["Patched"]
    _stock: type[nn.Module]
    _part: str | None = None  # its name in `patch`'s `parts`
    _backend: Backend = "auto"

    @classmethod
    def check_support(cls, module: Any) -> None:
        """Raise if the ops cannot run this stock module."""

    def _get_name(self) -> str:
        return f"gdn_ops.{self._stock.__name__}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_module, (self._mixin, self._stock), self.__getstate__()


@functools.cache
def _subclass(mixin: Any, stock: Any) -> type[Patched]:
    # It keeps the stock name, by which transformers finds a model's recordable outputs and
    # checkpoint conversions, and writes `architectures`.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (mixin, stock), {**names, "_mixin": mixin, "_stock": stock})


def _new_module(mixin: Any, stock: Any) -> Patched:
    """Pickles of patched models name this function and the mixins, so none of them may move."""
    return object.__new__(_subclass(mixin, stock))


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether another library has put a `forward` on the instance, which would hide ours."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def only_runs(module: Any, forward: Callable[..., Any]) -> bool:
    """As `is_plain`, but accelerate may move the module's weights and inputs between devices."""
    if "forward" not in vars(module):
        return is_plain(module, forward)
    hook = vars(module).get("_hf_hook")
    hooks = () if hook is None else getattr(hook, "hooks", (hook,))
    return (
        all(type(hook).__name__ == "AlignDevicesHook" for hook in hooks)
        and type(module).forward is forward
        and not (has_foreign_forward(module) or torch_private.has_hooks(module))
    )


def forward_owner(cls: type[nn.Module]) -> type[nn.Module]:
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def parameters_of(forward: Callable[..., Any]) -> list[str]:
    """Those after `self` that may be given by position, with one name for the cache."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    return ["cache" if name in ("cache_params", "past_key_values") else name for name in names]


def mix_in(module: Any, mixin: Any) -> None:
    """Parameters, hooks and `isinstance` are as before, and copies of the module stay patched."""
    _set_class(module, _subclass(mixin, module.__class__))


def mix_out(module: Any) -> None:
    _set_class(module, _without_mixin(module.__class__))
    vars(module).pop("_backend", None)


def _without_mixin(cls: Any) -> Any:
    """FSDP2 and parametrizations may have put a subclass of their own on top of ours."""
    if not issubclass(cls, Patched):
        return cls
    if "_stock" in vars(cls):
        return cls._stock
    return type(cls.__name__, tuple(map(_without_mixin, cls.__bases__)), dict(vars(cls)))


def _set_class(module: Any, cls: Any) -> None:
    module.__class__ = cls
    # accelerate's hooks call the bound method that they found, and restore it when removed.
    name = "_old_forward" if "_hf_hook" in vars(module) else "forward"
    if name in vars(module):
        setattr(module, name, cls.forward.__get__(module))
