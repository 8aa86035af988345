"""The engines' memory layouts and metadata around our half of each plugin, without the engines.

The tests that have the engines hold this metadata to the real builders'.
"""

import itertools
import math
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from gdn_ops.adapters.engines import sglang_step, vllm_step
from gdn_ops.adapters.engines.core import Core
from tests.adapters.engines.schedule import DRAFTS, GRID, SLOTS
from tests.conv.oracle import convolve
from tests.delta_rule.oracle import delta_rule, log_decay, unit_rows

LAYERS = 2
WIDTH = 4


def graph_size(rows):
    """Every decode batch is padded, and several sizes share a graph."""
    return 4 if rows < 4 else 8


def pad_rows(x, rows):
    return F.pad(x, (0, 0, 0, rows - len(x)), value=torch.nan)


def edges_of(pieces):
    return list(itertools.accumulate((piece.length for piece in pieces), initial=0))


def checkpoints_of(pieces):
    """Offsets and slots, with 0 for none."""
    return zip(*(piece.checkpoint or (0, 0) for piece in pieces), strict=True)


def slots_of(piece):
    """vLLM gives a request a slot for each token that it may verify."""
    return list(range(piece.slot, DRAFTS * SLOTS, SLOTS))


def links_of(drafts):
    """Each node's first child, and its next sibling, as SGLang gives a tree."""

    def first_child(parent, after):
        return next((t for t, x in enumerate(drafts.parents) if x == parent and t > after), -1)

    nodes = list(enumerate(drafts.parents))
    return [first_child(t, t) for t, _ in nodes], [first_child(parent, t) for t, parent in nodes]


def vllm_metadata(pieces, device="cpu"):
    def ints(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    drafted, others = [p for p in pieces if p.drafts], [p for p in pieces if not p.drafts]
    decodes = 0 if drafted else sum(p.continues_by_one for p in pieces)
    is_graph = len(pieces) in (decodes, len(drafted))
    padding = graph_size(len(pieces)) - len(pieces) if is_graph else 0
    metadata = SimpleNamespace(
        num_decodes=decodes and decodes + padding,
        num_prefills=len(others) - decodes,
        num_spec_decodes=len(drafted),
        num_actual_tokens=edges_of(pieces)[-1],
    )
    if is_graph:
        metadata.num_actual_tokens = graph_size(len(pieces)) * (DRAFTS if drafted else 1)
    if drafted:
        edges = edges_of(drafted)
        metadata.spec_query_start_loc = ints(edges + edges[-1:] * padding)
        metadata.spec_state_indices_tensor = ints(
            [*map(slots_of, drafted)] + [[0] * DRAFTS] * padding
        )
        metadata.num_accepted_tokens = ints([p.drafts.resumes for p in drafted] + [1] * padding)
    if drafted and others:
        kinds = [bool(p.drafts) for p in pieces for _ in range(p.length)]
        metadata.num_spec_decode_tokens = sum(kinds)
        metadata.spec_sequence_masks_cpu = torch.tensor([bool(p.drafts) for p in pieces])
        metadata.non_spec_token_indx, metadata.spec_token_indx = (
            ints([t for t, x in enumerate(kinds) if x == kind], torch.int64) for kind in (0, 1)
        )
    if others:
        table = ints([[p.slot, 0] for p in others] + [[0, 0]] * padding)
        metadata.non_spec_state_indices_tensor = table[:, 0].clone() if is_graph else table[:, 0]
    if not is_graph:
        offsets, targets = map(ints, checkpoints_of(others))
        checkpoint = SimpleNamespace(checkpoint_offsets=offsets, state_indices=targets)
        metadata.checkpoint = checkpoint if any(p.checkpoint for p in others) else None
        metadata.non_spec_query_start_loc = ints(edges_of(others))
        metadata.has_initial_state = ints([p.start for p in others]) > 0
    return metadata


def sglang_metadata(pieces, device="cpu", trees=False):
    """The backend's metadata, and the batch."""

    def ints(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    slots = [piece.slot for piece in pieces]
    if not any(piece.is_prompt for piece in pieces):
        padding = [-1] * (graph_size(len(slots)) - len(slots))
        metadata = SimpleNamespace(
            mamba_cache_indices=ints(slots + padding), retrieve_next_token=None
        )
        if trees and pieces[0].drafts:
            links = [links_of(p.drafts) for p in pieces] + [[[0] * DRAFTS] * 2 for _ in padding]
            metadata.retrieve_next_token, metadata.retrieve_next_sibling = map(
                ints, zip(*links, strict=True)
            )
        return metadata, None
    offsets, targets = (ints(x, torch.int64) for x in checkpoints_of(pieces))
    metadata = SimpleNamespace(
        mamba_cache_indices=ints(slots),
        query_start_loc=ints(edges_of(pieces)),
        has_mamba_track_mask=any(piece.checkpoint for piece in pieces),
        mamba_track_indices=targets,
    )
    return metadata, SimpleNamespace(
        extend_prefix_lens=ints([piece.start for piece in pieces]),
        mamba_track_mask=offsets > 0,
        mamba_track_aligned_lens=lambda: torch.where(offsets > 0, offsets, -GRID),
    )


def assert_same_fields(replica, real):
    for name, want in vars(replica).items():
        got = getattr(real, name)
        if isinstance(want, SimpleNamespace):
            assert_same_fields(want, got)
        elif isinstance(want, torch.Tensor):
            torch.testing.assert_close(got, want, rtol=0, atol=0, msg=name)
        elif not callable(want):
            assert got == want, name


class Sizes(NamedTuple):
    H: int
    HV: int
    K: int
    V: int

    @property
    def channels(self):
        return 2 * self.H * self.K + self.HV * self.V


class Replica:
    """Layers that share their input, Qwen3.5's projections `[qkv, z, b, a]`, and their metadata.

    `capture(call)` returns what replays the call. Steps without prefills go through it, on static
    tensors. `drafts` is a kind of speculation.
    """

    def __init__(self, sizes, dtype, state_dtype, device, capture, beta_scale=1.0, drafts=None):
        self.sizes, self.dtype, self.device, self.capture = sizes, dtype, device, capture
        self.graphs, self.cores, self.pools, self.drafts = {}, [], [], drafts
        for _ in range(LAYERS):
            weight = (0.5 * torch.randn(sizes.channels, WIDTH)).to(device, dtype)
            A_log = torch.linspace(-5, 0, sizes.HV, device=device)
            dt_bias = torch.randn(sizes.HV).to(device, dtype)
            self.pools += (pools := self.new_pools(state_dtype))
            self.cores.append(Core(weight, None, "silu", A_log, dt_bias, beta_scale, *pools))

    def new_embeddings(self, count):
        _, HV, _, V = self.sizes
        return torch.randn(count, self.sizes.channels + HV * V + 2 * HV).to(self.device, self.dtype)

    def projections(self, x):
        qkvz, ba = x.split([x.shape[1] - 2 * self.sizes.HV, 2 * self.sizes.HV], 1)
        return qkvz.contiguous(), ba.contiguous()

    def inputs(self, x):
        qkvz, ba = self.projections(x)
        b, a = ba.chunk(2, 1)
        return qkvz[:, : self.sizes.channels], a, b

    def oracle(self, x):
        """In fp64, but that the conv's output has the model's dtype, as it does in the engines."""
        (H, HV, K, V), outputs = self.sizes, []
        qkv, a, b = (y[None].cpu() for y in self.inputs(x))
        for core in self.cores:
            convolved = convolve(qkv, core.conv_weight.cpu())[0].to(self.dtype)
            q, k, v = convolved.split([H * K, H * K, HV * V], 2)
            q, k = (unit_rows(y.unflatten(2, (H, K))) for y in (q, k))
            g = log_decay(a, core.A_log.cpu(), core.dt_bias.cpu())
            beta = core.beta_scale * b.double().sigmoid()
            outputs.append(delta_rule(q, k, v.unflatten(2, (HV, V)), g, beta)[0])
        return torch.cat(outputs)

    def warm_up(self):
        self.cores[0].warm_up(*self.inputs(self.new_embeddings(128)))

    def replay(self, metadata, x, tokens):
        """The first call of each size makes its metadata static, as engines do."""
        wanted = {name: y.clone() for name, y in vars(metadata).items() if torch.is_tensor(y)}
        if tokens not in self.graphs:
            static_x = x.new_zeros(tokens, x.shape[1])
            for name in wanted:
                getattr(metadata, name).zero_()  # a capture's rows all have the null slot
            replay = self.capture(lambda: self.forward(metadata, static_x))
            self.graphs[tokens] = static_x, metadata, replay
        static_x, static, replay = self.graphs[tokens]
        static_x.copy_(pad_rows(x, tokens))
        for name, values in wanted.items():
            getattr(static, name).copy_(values)
        y = replay()
        assert not y[:, len(x) :].any(), "a padding row is not zero"
        return y[:, : len(x)]


class VllmReplica(Replica):
    def new_pools(self, state_dtype):
        """Both states lie in one padded page: the conv's as `[columns, C]`, then `[HV, V, K]`."""
        (_, HV, K, V), count = self.sizes, DRAFTS if self.drafts else 1
        states = [((WIDTH - 2 + count, self.sizes.channels), self.dtype), ((HV, V, K), state_dtype)]
        widths = [math.prod(shape) * dtype.itemsize for shape, dtype in states]
        pages = torch.zeros(count * SLOTS, sum(widths) + 256, dtype=torch.int8, device=self.device)
        parts = pages[:, : sum(widths)].split(widths, 1)
        return [
            part.view(dtype).unflatten(1, shape).mT
            for part, (shape, dtype) in zip(parts, states, strict=True)
        ]

    def step(self, pieces, x):
        metadata = vllm_metadata(pieces, self.device)
        if metadata.num_prefills:  # a piecewise graph pads the tokens, but not the metadata
            return self.forward(metadata, pad_rows(x, len(x) + 3))[:, : len(x)]
        return self.replay(metadata, x, metadata.num_actual_tokens)

    def forward(self, metadata, x):
        out = x.new_full((LAYERS, len(x), self.sizes.HV, self.sizes.V), torch.nan)
        for n, core in enumerate(self.cores):
            vllm_step.run_step(core, f"layers.{n}", metadata, *self.inputs(x), out[n])
        return out


class SglangReplica(Replica):
    def __init__(self, *arguments, **options):
        self.caches = []
        super().__init__(*arguments, **options)

    def new_pools(self, state_dtype):
        (_, HV, K, V), C = self.sizes, self.sizes.channels
        conv = torch.zeros(SLOTS, C, WIDTH - 1, dtype=self.dtype, device=self.device)
        states = torch.zeros(SLOTS, HV, V, K, dtype=state_dtype, device=self.device)
        windows = conv.new_zeros(SLOTS, DRAFTS, C, WIDTH - 1)
        if self.drafts == "chains":
            windows = (
                conv.new_zeros(SLOTS, C, WIDTH - 2 + DRAFTS).unfold(2, WIDTH - 1, 1).transpose(1, 2)
            )
        scratch = states.new_zeros(SLOTS, DRAFTS, HV, V, K)
        self.caches.append(
            SimpleNamespace(intermediate_conv_window=[windows], intermediate_ssm=scratch)
        )
        self.rows = torch.arange(SLOTS, dtype=torch.int32, device=self.device)
        return [conv, states.mT]

    def warm_up(self):
        super().warm_up()
        if self.drafts:
            x = self.new_embeddings(DRAFTS)
            sglang_step.warm_up_verify(
                self.cores[0], self.caches[0], self.drafts == "trees", *self.inputs(x)
            )

    def step(self, pieces, x):
        metadata, batch = sglang_metadata(pieces, self.device, self.drafts == "trees")
        if batch is not None:
            return self.forward(metadata, x, batch)
        y = self.replay(metadata, x, len(metadata.mamba_cache_indices) * pieces[0].length)
        for row, piece in enumerate(pieces):
            if piece.drafts:
                self.commit(row, piece.drafts.last, piece.slot)
        return y

    def commit(self, row, node, slot):
        for core, cache in zip(self.cores, self.caches, strict=True):
            core.conv_pool[slot] = cache.intermediate_conv_window[0][row, node]
            core.pool[slot] = cache.intermediate_ssm[row, node].mT

    def forward(self, metadata, x, batch=None):
        outputs = []
        for n, (core, cache) in enumerate(zip(self.cores, self.caches, strict=True)):
            qkv, _, a, b = sglang_step.split_projections(core, *self.projections(x))
            if batch is not None:
                outputs.append(sglang_step.run_extend(core, n, metadata, batch, qkv, a, b))
            elif len(x) == len(metadata.mamba_cache_indices):
                outputs.append(sglang_step.run_decode(core, n, metadata, qkv, a, b))
            else:
                scratch = (cache, DRAFTS, lambda: self.rows)
                outputs.append(sglang_step.run_verify(core, n, metadata, *scratch, qkv, a, b))
        return torch.cat(outputs)
