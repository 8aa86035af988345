"""Stands for vLLM's model runner: it builds vLLM's layers, pages and metadata, and runs a step."""

import contextlib
from unittest import mock

import torch
from vllm import distributed
from vllm.config import (
    CacheConfig,
    CompilationConfig,
    CUDAGraphMode,
    DeviceConfig,
    ModelConfig,
    SpeculativeConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn import olmo_gdn_linear_attn, qwen_gdn_linear_attn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

from tests.adapters.engines import replicas
from tests.adapters.engines.schedule import DRAFTS, GRID, SLOTS

QWEN = qwen_gdn_linear_attn.QwenGatedDeltaNetAttention
OLMO = olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention
LONGEST = 4 * GRID


@contextlib.contextmanager
def one_process(folder):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def new_config(model, folder, dtype=torch.float32, drafts=None, **cache):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    config = VllmConfig(
        ModelConfig(str(folder), dtype=dtype, max_model_len=LONGEST, skip_tokenizer_init=True),
        cache_config=CacheConfig(block_size=GRID, **{"enable_prefix_caching": True} | cache),
        device_config=DeviceConfig("cpu"),
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
    )
    # The metadata builder then stages decode batches in its static buffers, as it does on a GPU.
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    config.compilation_config.max_cudagraph_capture_size = 8 * DRAFTS
    if drafts:
        config.speculative_config = new_speculation(config, DRAFTS - 1)
    return config


def new_speculation(config, tokens):
    return SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=tokens,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


def new_layer(config, index=0, rank=0, ranks=1):
    """As vLLM's models ask for it. The ranks take turns in this process, so none reduces."""
    text, prefix = config.model_config.hf_text_config, f"rank_{rank}.layers.{index}.linear_attn"
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        mock.patch.multiple(distributed.get_tp_group(), world_size=ranks, rank_in_group=rank),
    ):
        if text.model_type == "olmo_hybrid":
            layer = OLMO(text, config, prefix)
        elif text.model_type.startswith("qwen4"):
            layer = QWEN(text, config, prefix, gqa_interleaved_layout=False, overlap_ba_proj=True)
        else:
            interleaved = text.model_type == "qwen3_next"
            layer = QWEN(text, config, prefix, gqa_interleaved_layout=interleaved)
    layer.out_proj.reduce_results = False
    return layer


def checkpoint_of(mixer):
    """vLLM's name for each of transformers' weights, and its shard of that parameter."""
    weights, parts = mixer.state_dict(), [mixer.key_dim, mixer.key_dim, mixer.value_dim]
    renamed = {
        "in_proj_z.weight": ("in_proj_qkvz.weight", 3),
        "in_proj_b.weight": ("in_proj_ba.weight", 0),
        "in_proj_a.weight": ("in_proj_ba.weight", 1),
        **{f"{x}_proj.weight": ("in_proj_qkvz.weight", n) for n, x in enumerate("qkvg")},
        **{f"{x}_proj.weight": (f"in_proj_ba.{x}_proj.weight",) for x in "ab"},
        "o_norm.weight": ("norm.weight",),
        "o_proj.weight": ("out_proj.weight",),
    }
    split = {"in_proj_qkv.weight": "in_proj_qkvz.weight"}
    split |= {"conv1d.weight": "conv1d.weight"} if "o_proj.weight" in weights else {}
    for name, weight in weights.items():
        if name in split:
            yield from ((part, split[name], n) for n, part in enumerate(weight.split(parts)))
        else:
            yield weight, *renamed.get(name, (name,))


def load(layer, mixer):
    with mock.patch.multiple(
        distributed.get_tp_group(), world_size=layer.tp_size, rank_in_group=layer.tp_rank
    ):
        for weight, name, *shard in checkpoint_of(mixer):
            parameter = layer.get_parameter(name)
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, weight, *shard)


class Runner:
    """Every layer and rank takes the same input, and shares the step's metadata."""

    def __init__(self, config, mixers, ranks=1, new_layer=new_layer, load=load):
        self.config, self.ranks, self.layers, self.pools = config, ranks, [], []
        for index, mixer in enumerate(mixers):
            for rank in range(ranks):
                self.layers.append(layer := new_layer(config, index, rank, ranks))
                load(layer, mixer)
        self.forward(None, torch.zeros(8, layer.hidden_size))  # profiling comes before the cache
        self.spec = layer.get_kv_cache_spec(config)
        for layer in self.layers:
            size, slots = self.spec.page_size_bytes, SLOTS * (1 + layer.num_spec)
            layer.bind_kv_cache(torch.zeros(slots, 1, 1, size + 256, dtype=torch.int8)[..., :size])
            self.pools += layer.kv_cache
        builder = layer.get_attn_backend().get_builder_cls()
        names = [layer.prefix for layer in self.layers]
        self.builder = builder(self.spec, names, config, torch.device("cpu"))

    def step(self, pieces, x):
        replica = replicas.vllm_metadata(pieces)
        is_graph, tokens = replica.num_prefills == 0, replica.num_actual_tokens
        rows = replicas.graph_size(len(pieces)) if is_graph else len(pieces)
        metadata = self.builder.build(0, *self._common_metadata(pieces, rows, tokens))
        self.check_replica(replica, metadata)
        padded = replicas.pad_rows(x, tokens if is_graph else tokens + 3)
        return self.forward({layer.prefix: metadata for layer in self.layers}, padded)[:, : len(x)]

    def check_replica(self, replica, metadata):
        replicas.assert_same_fields(replica, metadata)

    @torch.inference_mode()
    def forward(self, metadata, x):
        with set_forward_context(metadata, self.config):
            y = torch.stack([layer(x.to(self.config.model_config.dtype)) for layer in self.layers])
        return y.unflatten(0, (-1, self.ranks)).sum(1)

    def _common_metadata(self, pieces, rows, tokens):
        """With each row's accepted count, and its number of drafts, or -1 if it verifies none."""

        def column(values, fill=0, dtype=torch.int32):
            return torch.tensor(values + [fill] * (rows - len(pieces)), dtype=dtype)

        edges, ends = replicas.edges_of(pieces), column([piece.end for piece in pieces])
        # A request's state is in the block of its last token, and its earlier blocks are null.
        # The blocks for its drafts follow.
        table = torch.zeros(rows, LONGEST // GRID + DRAFTS, dtype=torch.int32)
        for row, piece in enumerate(pieces):
            block, count = (piece.end - 1) // self.spec.block_size, 1 + self.builder.num_spec
            table[row, block : block + count] = torch.tensor(replicas.slots_of(piece)[:count])
        common = CommonAttentionMetadata(
            query_start_loc=column(edges, edges[-1]),
            query_start_loc_cpu=column(edges, edges[-1]),
            seq_lens=ends,
            seq_lens_cpu_upper_bound=ends,
            num_reqs=rows,
            num_actual_tokens=tokens,
            max_query_len=max(piece.length for piece in pieces),
            max_seq_len=int(ends.max()),
            block_table_tensor=table,
            slot_mapping=torch.zeros(tokens, dtype=torch.int64),
            is_prefilling=column([piece.is_prompt for piece in pieces], False, torch.bool),
            mamba_prefill_checkpoints={
                n: p.checkpoint for n, p in enumerate(pieces) if p.checkpoint
            },
        )
        accepted = column([p.drafts.resumes if p.drafts else 1 for p in pieces], 1)
        return common, accepted, column([p.length - 1 if p.drafts else -1 for p in pieces], -1)
