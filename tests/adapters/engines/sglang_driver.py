"""Stands for SGLang's model runner: it builds SGLang's backend and pools, and runs a step."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from sglang.srt import plugins, runtime_context
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from tests.adapters.engines import replicas
from tests.adapters.engines.schedule import DRAFTS, GRID, SLOTS
from tests.harness.interpreter import interpreted

LARGEST_GRAPH = 8


@contextlib.contextmanager
def server(**arguments):
    plugins.load_plugins()
    triton = LinearAttnKernelBackend.TRITON
    with (
        runtime_context.get_context().override_server_args(
            _mamba_cache_chunk_size=GRID, **arguments
        ),
        runtime_context.get_parallel().override(attn_tp_size=1),
        runtime_context.get_model().override(
            linear_attn_backends=LinearAttnBackends(triton, triton, triton)
        ),
    ):
        yield


def new_backend(mixers, state_dtype=torch.float32, config=None, **pool_options):
    mixer, layers = mixers[0], list(range(len(mixers)))
    HV, V, H, K = mixer.num_v_heads, mixer.head_v_dim, mixer.num_k_heads, mixer.head_k_dim
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=HV * V,
        n_groups=H,
        num_heads=HV,
        head_dim=V,
        state_size=K,
        conv_kernel=mixer.conv_kernel_size,
    )
    dtypes = Mamba2StateDType(conv=torch.float32, temporal=state_dtype)
    placement = {"device": "cpu", "enable_memory_saver": False}
    requests = HybridReqToTokenPool(
        size=SLOTS - 1,
        mamba_size=SLOTS - 1,
        mamba_spec_state_size=SLOTS - 1,
        row_width=1,
        cache_params=Mamba2CacheParams(shape=shape, layers=layers, dtype=dtypes),
        mamba_layer_ids=layers,
        enable_mamba_extra_buffer=True,
        **placement | pool_options,
    )
    keys = MHATokenToKVPool(1, 1, torch.float32, 1, 16, 1, enable_alt_stream=False, **placement)
    requests.state.bind_routes(keys.layer_router)
    config = config or SimpleNamespace()
    runner = SimpleNamespace(
        device="cpu",
        dtype=torch.float32,
        page_size=1,
        is_draft_worker=False,
        server_args=runtime_context.get_server_args(),
        spec_algorithm=SpeculativeAlgorithm.NONE,
        model_config=SimpleNamespace(hf_config=config, hf_text_config=config),
        req_to_token_pool=requests,
        token_to_kv_pool=keys,
        token_to_kv_pool_allocator=SimpleNamespace(
            hands_out_virtual_ids=False, state_id_spaces=dict, request_id_spaces=dict
        ),
    )
    ModelRunner.init_runner_ids(runner)
    return gdn_backend.GDNAttnBackend(runner)


def speculation(kind):
    """The server's arguments, which are also the pool's."""
    topk = {"chains": 1, "trees": 4}[kind]
    return {"speculative_num_draft_tokens": DRAFTS, "speculative_eagle_topk": topk}


def new_layer(mixer, index):
    (H, HV), (K, V) = (mixer.num_k_heads, mixer.num_v_heads), (mixer.head_k_dim, mixer.head_v_dim)
    weights = {"A_log": mixer.A_log, "dt_bias": mixer.dt_bias}
    return RadixLinearAttention(index, H, H, HV, K, K, V, mixer.conv1d.weight[:, 0], **weights)


def tracked_length(piece):
    """The scheduler gives the piece's end for its last chunk boundary, or else a boundary + 1."""
    if piece.checkpoint is None:
        return -1
    offset = piece.checkpoint[0]
    return piece.end if piece.length - offset < GRID else piece.start + offset + 1


class Runner:
    """SGLang's attention layers between transformers' Qwen3.5 projections, all on one input.

    With `graphs`, decode steps take the metadata of a graph's replay, padded with slot -1, and the
    projections whole. Without, they are padded with the null request, as for data parallelism.
    """

    def __init__(self, mixers, graphs, **options):
        self.mixers, self.graphs, self.backend = mixers, graphs, new_backend(mixers, **options)
        self.layers = torch.nn.ModuleList(new_layer(x, n) for n, x in enumerate(mixers))
        self.hybrid = HybridLinearAttnBackend(mock.MagicMock(), self.backend, full_attn_layers=[])
        self.hybrid.init_cuda_graph_state(LARGEST_GRAPH, LARGEST_GRAPH * DRAFTS)
        # SGLang copies a decode step's tracked states with a Triton kernel of its own.
        track = self.backend._track_mamba_state_decode
        self.backend._track_mamba_state_decode = interpreted()(track)
        caches = [self.backend.state_layer_cache(n) for n in range(len(mixers))]
        self.pools = [pool for cache in caches for pool in (cache.conv[0], cache.temporal)]
        gdn_backend.prewarm_gdn_prefill_kernels(attn_backend=self.hybrid, model=self.layers)

    def step(self, pieces, x):
        batch, has_prompts = self.new_batch(pieces), any(piece.is_prompt for piece in pieces)
        is_graph = self.graphs and not has_prompts
        if is_graph:
            batch.num_padding = batch.batch_size - len(pieces)
            self.hybrid.init_forward_metadata_out_graph(batch)
            self.hybrid.init_forward_metadata_in_graph(batch)
        else:
            self.hybrid.init_forward_metadata(batch)
        if is_graph or has_prompts:
            self._check_replica(pieces, batch)
        padded = replicas.pad_rows(x, len(batch.input_ids))
        with forward_context(ForwardContext(self.hybrid)):
            pairs = zip(self.mixers, self.layers, strict=True)
            whole = is_graph and batch.forward_mode.is_decode()
            y = torch.stack([self._mix(*pair, batch, padded, whole)[: len(x)] for pair in pairs])
        if pieces[0].drafts:
            self._commit(pieces, batch)
        return y

    def _commit(self, pieces, batch):
        """With SGLang's own Triton kernels, whose launchers ask for a GPU."""
        accepted = torch.tensor([piece.drafts.last for piece in pieces])
        tracked = torch.tensor(
            [p.kept[p.checkpoint[0] - 1] if p.checkpoint else -1 for p in pieces]
        )
        with interpreted(), mock.patch.object(torch.Tensor, "is_xpu", True):
            self.hybrid.update_mamba_state_after_mtp_verify(
                accepted, batch.mamba_track_indices, tracked, None, batch.req_pool_indices
            )

    def new_batch(self, pieces):
        prompts = sum(piece.is_prompt for piece in pieces)
        rows = len(pieces) if prompts else replicas.graph_size(len(pieces))
        mode = {0: ForwardMode.DECODE, len(pieces): ForwardMode.EXTEND}.get(
            prompts, ForwardMode.MIXED
        )

        def column(values, fill=0, dtype=torch.int64):
            return torch.tensor([*values, *[fill] * (rows - len(pieces))], dtype=dtype)

        requests, edges = column(range(1, len(pieces) + 1)), replicas.edges_of(pieces)
        slots = column([piece.slot for piece in pieces], dtype=torch.int32)
        self.backend.req_to_token_pool.req_index_to_mamba_index_mapping[requests] = slots
        ends = column([piece.end for piece in pieces], 1)
        tokens = torch.zeros(
            edges[-1] + 3 if prompts else rows * pieces[0].length, dtype=torch.int64
        )
        batch = ForwardBatch(
            mode, rows, tokens, requests, ends, tokens, seq_lens_sum=int(ends.sum())
        )
        offsets, targets = map(column, replicas.checkpoints_of(pieces))
        batch.mamba_track_mask, batch.mamba_track_indices = offsets > 0, targets
        if pieces[0].drafts:
            links = torch.tensor([replicas.links_of(piece.drafts) for piece in pieces])
            batch.forward_mode = ForwardMode.TARGET_VERIFY
            batch.spec_info = SimpleNamespace(
                draft_token_num=DRAFTS,
                retrieve_next_token=links[:, 0],
                retrieve_next_sibling=links[:, 1],
            )
        if prompts:
            batch.global_num_token_non_padded_cpu = edges[-1]
            batch.extend_start_loc = column(edges[:-1], dtype=torch.int32)
            batch.mamba_prefill_track_mask_cpu = batch.mamba_track_mask.tolist()
            for name, values, dtype in [
                ("extend_seq_lens", [piece.length for piece in pieces], torch.int32),
                ("extend_prefix_lens", [piece.start for piece in pieces], torch.int32),
                ("mamba_track_seqlens", list(map(tracked_length, pieces)), torch.int64),
            ]:
                setattr(batch, name, column(values, dtype=dtype))
                setattr(batch, f"{name}_cpu", values)
        return batch

    def _check_replica(self, pieces, batch):
        metadata, extend = replicas.sglang_metadata(pieces, trees=self.backend.topk > 1)
        real = copy.copy(self.backend.forward_metadata)
        if real.retrieve_next_token is not None:  # the padding keeps the trees of earlier steps
            for name in ("retrieve_next_token", "retrieve_next_sibling"):
                setattr(
                    real,
                    name,
                    F.pad(getattr(real, name)[: len(pieces)], (0, 0, 0, batch.num_padding)),
                )
        replicas.assert_same_fields(metadata, real)
        if extend is not None:
            replicas.assert_same_fields(extend, batch)
            lengths = [
                x.mamba_track_aligned_lens()[batch.mamba_track_mask] for x in (extend, batch)
            ]
            assert torch.equal(*lengths)

    @staticmethod
    def _mix(mixer, layer, batch, x, whole):
        qkv, z, b, a = (getattr(mixer, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a"))
        if whole:
            ba = torch.cat([b, a], 1)
            o, z = layer(batch, (torch.cat([qkv, z], 1), ba), ba, ba)
        else:
            o = layer(batch, qkv, a, b)
        assert o.shape == (1, len(x), mixer.num_v_heads, mixer.head_v_dim)
        y = mixer.norm(o.reshape(-1, mixer.head_v_dim), z.reshape(-1, mixer.head_v_dim))
        return mixer.out_proj(y.view(len(x), -1))
