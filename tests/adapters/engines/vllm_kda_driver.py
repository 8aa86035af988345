"""The runner of `vllm_driver` for vLLM's KDA layers.

The engine's config is that of another model, since the layers take only its dtypes and cache.
"""

import functools
import importlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.adapters.engines import vllm_driver
from tests.adapters.transformers_models import stock_model

GDN = "model_executor.layers.mamba.gdn"
CLASSES = {
    "kimi_linear": f"{GDN}.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention",
    "kimi_k3": "models.kimi_k3.nvidia.kda.KimiK3DeltaAttention",
    "glm5_next": "models.glm5next.common.kda.Glm5NextLinearAttention",
}
HEADS, HEAD_DIM, HIDDEN, EPS = 2, 32, 32, 1e-5


def stock_class(family):
    module, _, name = CLASSES[family].rpartition(".")
    return getattr(importlib.import_module(f"vllm.{module}"), name)


def new_mixers(family):
    """transformers has no Kimi K3. GLM's mixer is one whose output gate has a low rank."""
    family = "glm5_next" if family == "kimi_k3" else family
    model = stock_model(family, linear_head_dim=HEAD_DIM, rms_norm_eps=EPS).requires_grad_(False)
    return [module for module in model.modules() if "forget_gate" in module._modules]


def tensor_parallel(ranks, rank):
    return mock.patch.multiple(distributed.get_tp_group(), world_size=ranks, rank_in_group=rank)


def new_layer(family, config, index=0, rank=0, ranks=1, conv_width=4):
    sizes = {"num_heads": HEADS, "head_dim": HEAD_DIM, "short_conv_kernel_size": conv_width}
    if family == "kimi_k3":
        sizes |= {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
    text = SimpleNamespace(
        hidden_size=HIDDEN,
        hidden_act="silu",
        rms_norm_eps=EPS,
        linear_attn_config=sizes,
        linear_num_heads=HEADS,
        linear_head_dim=HEAD_DIM,
        linear_conv_kernel_dim=conv_width,
        linear_lower_bound=-5.0,
    )
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        tensor_parallel(ranks, rank),
    ):
        prefix = f"rank_{rank}.layers.{index}.self_attn"
        layer = stock_class(family)(config=text, vllm_config=config, prefix=prefix)
    layer.o_proj.reduce_results = False
    layer.forward = functools.partial(layer.forward, positions=None)
    return layer


def load(family, layer, mixer):
    weights = {name.removeprefix("forget_gate."): x for name, x in mixer.state_dict().items()}
    merged, shards = "in_proj_qkvgfab", ["q", "k", "v", "b", "f_a"]
    if family == "glm5_next":
        merged, shards = "in_proj_qkvbfg_a", [*shards, "g_a"]
    if family == "kimi_k3":
        weights["g_proj.weight"] = weights.pop("g_b_proj.weight") @ weights.pop("g_a_proj.weight")
        shards = ["q", "k", "v", "g", "f_a", "b"]
    loads = [(f"{merged}.weight", weights.pop(f"{x}_proj.weight"), n) for n, x in enumerate(shards)]
    loads += [("conv1d.weight", x, n) for n, x in enumerate(weights.pop("conv1d.weight").chunk(3))]
    with tensor_parallel(layer.tp_size, layer.tp_rank):
        for name, *arguments in (*loads, *weights.items()):
            parameter = layer.get_parameter(name)
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, *arguments)


def stage_drafts(*, num_spec_decodes, **tensors):
    """In place of the Triton kernel with which K3's builder fills a graph's static buffers."""
    end = tensors["query_start_loc"][-1]
    for name, padding in (
        ("state_indices", 0),
        ("query_start_loc", end),
        ("num_accepted_tokens", 1),
    ):
        tensors[f"staged_{name}"].fill_(padding)[: len(tensors[name])] = tensors[name]


class Runner(vllm_driver.Runner):
    def __init__(self, family, config, mixers, ranks=1):
        self.is_k3, self.mixtures = family == "kimi_k3", set()
        builders = (functools.partial(x, family) for x in (new_layer, load))
        super().__init__(config, mixers, ranks, *builders)

    def step(self, pieces, x):
        if not self.is_k3:
            return super().step(pieces, x)
        module = importlib.import_module(type(self.builder).__module__)
        with mock.patch.object(module, "stage_spec_decode_metadata", stage_drafts):
            return super().step(pieces, x)

    def check_replica(self, replica, metadata):
        if not (self.is_k3 and replica.num_spec_decodes and replica.num_prefills):
            return super().check_replica(replica, metadata)
        self.mixtures.add((metadata.num_prefills > 0, metadata.spec_token_start is None))

    def _common_metadata(self, pieces, rows, tokens):
        common, *counts = super()._common_metadata(pieces, rows, tokens)
        if self.is_k3:  # its model runner looks the slots up beforehand
            first = ((common.seq_lens - 1) // self.spec.block_size).clamp(min=0)
            columns = first[:, None].long() + torch.arange(1 + self.builder.num_spec)
            self.builder.mamba_aligned_state_indices = common.block_table_tensor.gather(1, columns)
        return common, *counts
