"""What `ContextParallel` changes in a patched model: every rank gets the whole batch, and keeps
one piece of its tokens from the embeddings on.

A `cut` is a `gdn_ops.distributed.cut.Cut`. The plan hands us what makes one for a token count.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from gdn_ops.adapters.transformers._core import Projections
from gdn_ops.adapters.transformers._subclass import only_runs

CutMaker = Callable[[int], Any]


def cut_heads(root: nn.Module, text_model: Any, make_cut: CutMaker) -> None:
    """Have the models around `text_model` take their loss on this rank's piece."""
    heads: list[Any] = []
    for module in root.modules():
        if isinstance(module, PreTrainedModel) and text_model in module.modules():
            if hasattr(module, "lm_head") and module.loss_function is ForCausalLMLoss:
                heads.append(module)
            elif module.base_model is not module:
                raise ValueError(
                    "module must be a base model, or a language model with transformers' own "
                    f"loss, got a {type(module).__name__}, which would see a piece as the whole"
                )
    for head in heads:
        head.loss_function = functools.partial(_loss_of_piece, make_cut)
        head.generate = _refuse_to_generate


def _loss_of_piece(
    make_cut: CutMaker,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Scaled so that the ranks' mean, which FSDP2 takes of the gradients, is the batch's loss."""
    if shift_labels is None:
        shift_labels = F.pad(labels, (-1, 1), value=ignore_index)
    if num_items_in_batch is None:
        num_items_in_batch = (shift_labels != ignore_index).sum()
    cut = make_cut(shift_labels.shape[1])
    own, share = cut.own(shift_labels).contiguous(), num_items_in_batch / cut.ranks
    return ForCausalLMLoss(logits, None, vocab_size, share, ignore_index, own, **kwargs)


def _refuse_to_generate(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError("generate needs whole sequences, but this model is ContextParallel")


def cut_inputs(cut: Any, inputs: dict[str, Any], config: Any) -> dict[str, Any]:
    """This rank's piece of the stock forward's arguments, which describe the whole batch."""
    for name in ("use_cache", "output_attentions", "output_router_logits"):
        default = name != "use_cache" and getattr(config, name, False)
        if default if inputs.get(name) is None else inputs[name]:
            raise ValueError(f"{name} must be False under ContextParallel, got True")
    if inputs.get("cache") is not None or inputs.get("past_key_values") is not None:
        raise ValueError("the cache must be None under ContextParallel, got one")
    if "gdn_visibility" not in inputs:
        raise ValueError(
            "ContextParallel needs causal attention that runs on gdn_ops, with a 2-D "
            "attention_mask or none"
        )
    if cut.tokens < cut.ranks:
        raise ValueError(f"each of the {cut.ranks} ranks needs a token, got {cut.tokens} in all")
    name = "input_ids" if inputs["inputs_embeds"] is None else "inputs_embeds"
    positions, batch = inputs["position_ids"], inputs["gdn_batch"]
    if positions is None:
        positions = torch.arange(cut.tokens, device=inputs[name].device).expand(
            len(inputs[name]), -1
        )
    real = None if batch.real is None else cut.own(batch.real)
    return inputs | {
        name: cut.own(inputs[name]),
        "position_ids": cut.own(positions, -1),
        "attention_mask": inputs["attention_mask"] | {"linear_attention": real},
        "use_cache": False,
        "gdn_batch": batch._replace(real=real),
        "gdn_cut": cut,
    }


def mix_piece(mixer: Any, x: Projections, cu_seqlens: Tensor | None, cut: Any) -> Tensor:
    """A mixer's core on this rank's piece."""
    conv = mixer.conv1d
    if not only_runs(conv, nn.Conv1d.forward):
        raise ValueError(
            "conv1d must have no hook, wrapper or forward of its own under ContextParallel, which "
            f"reads its weight and cannot call it, got such a {type(conv).__name__}"
        )

    o = cut.mix(
        x.qkv,
        (conv.weight.squeeze(1), conv.bias),
        mixer._sizes().split,
        (x.a, x.b),
        cu_seqlens,
        mixer._backend,
        A_log=mixer.A_log,
        dt_bias=mixer.dt_bias,
        l2norm_qk=True,
        sigmoid_beta=True,
        beta_scale=mixer._beta_scale,
    )
    return mixer._call_norm(o, x.z)
