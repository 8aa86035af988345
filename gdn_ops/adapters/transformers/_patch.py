"""Which of a model's modules get which mixin."""

from typing import NamedTuple, TypeVar

from torch import nn

from gdn_ops.adapters.transformers._attention import GatedAttention, OlmoAttention
from gdn_ops.adapters.transformers._delta_net import OlmoDeltaNet, Qwen3NextDeltaNet, Qwen35DeltaNet
from gdn_ops.adapters.transformers._norm import PlainNorm, ZeroCenteredNorm
from gdn_ops.adapters.transformers._subclass import Patched, has_foreign_forward, mix_in
from gdn_ops.adapters.transformers._text_model import TextModel, mask_for_generate

Model = TypeVar("Model", bound=nn.Module)


class Family(NamedTuple):
    title: str
    model_type: str
    prefix: str  # of its classes' names
    text_model: str
    delta_net: type[Patched]
    attention: type[Patched] = GatedAttention
    norm: type[Patched] = ZeroCenteredNorm

    def mixins(self) -> dict[tuple[str, str], type[Patched]]:
        """By the module and name of the stock class."""
        module = f"transformers.models.{self.model_type}.modeling_{self.model_type}"
        by_suffix: dict[str, type[Patched]] = {
            self.text_model: TextModel,
            "GatedDeltaNet": self.delta_net,
            "Attention": self.attention,
            "RMSNorm": self.norm,
        }
        return {(module, self.prefix + suffix): mixin for suffix, mixin in by_suffix.items()}


FAMILIES = (
    Family("Qwen3-Next", "qwen3_next", "Qwen3Next", "Model", Qwen3NextDeltaNet),
    Family("Qwen3.5", "qwen3_5", "Qwen3_5", "TextModel", Qwen35DeltaNet),
    Family("Qwen3.5 MoE", "qwen3_5_moe", "Qwen3_5Moe", "TextModel", Qwen35DeltaNet),
    Family(
        "OLMo hybrid", "olmo_hybrid", "OlmoHybrid", "Model", OlmoDeltaNet, OlmoAttention, PlainNorm
    ),
)
MIXINS = {name: mixin for family in FAMILIES for name, mixin in family.mixins().items()}


def _mixin_for(module: nn.Module) -> type[Patched] | None:
    """That of the class whose `forward` the module runs: a user's own `forward` is kept."""
    if isinstance(module, Patched):
        return module._mixin
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return MIXINS.get((owner.__module__, owner.__name__))


def patch(model: Model) -> Model:
    """Move a model's Gated DeltaNet layers, norms and attention onto gdn_ops, in place.

    Its parameters and config, and every other model in the process, stay as they are. Patching it
    again does nothing.

    Args:
        model: a Qwen3-Next, Qwen3.5 (dense or MoE) or OLMo hybrid model of transformers, or any
            module that holds one: a task head, the multimodal model or a PEFT model.

    Returns:
        The same model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = [(name, module, _mixin_for(module)) for name, module in model.named_modules()]
    if not any(mixin is TextModel for _, _, mixin in found):
        supported = ", ".join(f"{family.title} ({family.model_type})" for family in FAMILIES)
        raise ValueError(
            f"model must be or hold one of these transformers models: {supported}; "
            f"got {type(model).__name__}"
        )
    changes = []
    for name, module, mixin in found:
        if mixin is None or isinstance(module, Patched):
            continue
        if has_foreign_forward(module):
            raise ValueError(
                f"{name or 'model'} must run transformers' own forward, got one that another "
                "library has replaced; load the model without that library's kernels"
            )
        mixin.check_support(module)  # type: ignore[arg-type]
        changes.append((module, mixin))

    for module, mixin in changes:
        mix_in(module, mixin)
    for module in model.modules():
        if hasattr(type(module), "prepare_inputs_for_generation") and _holds_text_model(module):
            module.create_masks_for_generate = mask_for_generate  # type: ignore[assignment]
    return model


def _holds_text_model(module: nn.Module) -> bool:
    return any(isinstance(child, TextModel) for child in module.modules())
