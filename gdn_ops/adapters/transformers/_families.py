"""Which mixin goes in front of which of a model's modules."""

import inspect
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from gdn_ops.adapters.transformers._attention import GatedAttention, OlmoAttention
from gdn_ops.adapters.transformers._channel_delta_net import KimiDeltaNet, LingDeltaNet
from gdn_ops.adapters.transformers._delta_net import OlmoDeltaNet, Qwen3NextDeltaNet, Qwen35DeltaNet
from gdn_ops.adapters.transformers._norm import PlainNorm, ZeroCenteredNorm
from gdn_ops.adapters.transformers._subclass import Patched, forward_owner, parameters_of
from gdn_ops.adapters.transformers._text_model import AnyTextModel, IndexedTextModel, TextModel

Mixin = type[Patched]


class Family(NamedTuple):
    """What we know of a model beyond its mixers, which are recognised by their structure."""

    model_type: str
    prefix: str  # of its classes' names
    text_model: str
    stack: Mixin = TextModel
    attention: Mixin | None = None
    norm: Mixin | None = None

    def mixins(self) -> dict[tuple[str, str], Mixin | None]:
        """By the module and name of the stock class."""
        module = f"transformers.models.{self.model_type}.modeling_{self.model_type}"
        by_suffix = {self.text_model: self.stack, "Attention": self.attention, "RMSNorm": self.norm}
        return {(module, self.prefix + suffix): mixin for suffix, mixin in by_suffix.items()}


FAMILIES = (
    Family("qwen3_next", "Qwen3Next", "Model", TextModel, GatedAttention, ZeroCenteredNorm),
    Family("qwen3_5", "Qwen3_5", "TextModel", TextModel, GatedAttention, ZeroCenteredNorm),
    Family("qwen3_5_moe", "Qwen3_5Moe", "TextModel", TextModel, GatedAttention, ZeroCenteredNorm),
    Family("olmo_hybrid", "OlmoHybrid", "Model", TextModel, OlmoAttention, PlainNorm),
    Family("kimi_linear", "KimiLinear", "Model", norm=PlainNorm),
    Family("bailing_hybrid", "BailingHybrid", "Model", norm=PlainNorm),
    Family("glm5_next", "Glm5NextText", "Model", IndexedTextModel, norm=PlainNorm),
    Family("lara_mini", "LaraMini", "Model"),
    Family("qwen4", "Qwen4", "TextModel", IndexedTextModel),
    Family("qwen4_moe", "Qwen4Moe", "TextModel", IndexedTextModel),
    Family("qwen4_exp", "Qwen4Exp", "TextModel", IndexedTextModel),
)
MIXINS = {name: mixin for family in FAMILIES for name, mixin in family.mixins().items()}
LAYOUTS = (Qwen35DeltaNet, Qwen3NextDeltaNet, OlmoDeltaNet, KimiDeltaNet, LingDeltaNet)


def mixin_for(module: nn.Module) -> Mixin | None:
    """That of the class whose `forward` the module runs: a user's own `forward` is kept."""
    if isinstance(module, Patched):
        return module._mixin
    owner = forward_owner(type(module))
    if mixin := MIXINS.get((owner.__module__, owner.__name__)):
        return mixin
    if is_text_model(module):
        return AnyTextModel
    if any("forward" in vars(base) for base in owner.__mro__[1:] if base is not nn.Module):
        return None
    return layout_of(module)


def layout_of(module: nn.Module) -> Mixin | None:
    if not has_decay(module):
        return None
    return next((x for x in LAYOUTS if module._modules.keys() >= x._children()), None)


def has_decay(module: nn.Module) -> bool:
    """Whether it holds `A_log`, or has a `forget_gate` that does."""
    if (gate := module._modules.get("forget_gate")) is not None:
        return any(map(has_decay, gate.modules()))
    # `hasattr` would also be true of wrappers, which pass on what they lack.
    return "A_log" in (*module._parameters, *vars(module)) or hasattr(type(module), "A_log")


def named_mixers(model: nn.Module) -> dict[str, nn.Module]:
    """Whatever has a delta rule's decay, whether or not we can patch it."""
    modules = model.named_modules()
    return {name: x for name, x in modules if has_decay(x) and "forget_gate" not in name.split(".")}


def is_text_model(module: Any) -> bool:
    """Whether it is a stack of layers with mixers, that is called as transformers' own are."""
    if not isinstance(module, PreTrainedModel) or "layers" not in module._modules:
        return False
    forward = type(module).forward
    names = parameters_of(forward)
    kinds = [x.kind for x in inspect.signature(forward).parameters.values()]
    return (
        "linear_attention" in (getattr(module.config, "layer_types", None) or ())
        and names[:6] == parameters_of(AnyTextModel.forward)
        and "labels" not in names  # trainers look for it in the signature, which ours would hide
        and inspect.Parameter.VAR_KEYWORD in kinds
        and any(map(layout_of, module.modules()))
    )
