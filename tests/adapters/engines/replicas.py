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
from tests.adapters.engines.schedule import GRID, SLOTS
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


def vllm_metadata(pieces, device="cpu"):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    decodes, slots = sum(p.continues_by_one for p in pieces), [p.slot for p in pieces]
    if decodes == len(pieces):
        rows = graph_size(decodes)
        return SimpleNamespace(
            num_decodes=rows,
            num_prefills=0,
            num_actual_tokens=rows,
            non_spec_state_indices_tensor=ints(slots + [0] * (rows - decodes)),
        )
    offsets, targets = map(ints, checkpoints_of(pieces))
    checkpoint = SimpleNamespace(checkpoint_offsets=offsets, state_indices=targets)
    return SimpleNamespace(
        num_decodes=decodes,
        num_prefills=len(pieces) - decodes,
        num_actual_tokens=edges_of(pieces)[-1],
        non_spec_state_indices_tensor=ints([[slot, 0] for slot in slots])[:, 0],  # a table's column
        non_spec_query_start_loc=ints(edges_of(pieces)),
        has_initial_state=ints([p.start for p in pieces]) > 0,
        checkpoint=checkpoint if any(p.checkpoint for p in pieces) else None,
    )


def sglang_metadata(pieces, device="cpu"):
    """The backend's metadata, and the batch."""

    def ints(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    slots = [piece.slot for piece in pieces]
    if not any(piece.is_prompt for piece in pieces):
        padding = [-1] * (graph_size(len(slots)) - len(slots))
        return SimpleNamespace(mamba_cache_indices=ints(slots + padding)), None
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

    `capture(call)` returns what replays the call. Decode steps go through it, on static tensors.
    """

    def __init__(self, sizes, dtype, state_dtype, device, capture, beta_scale=1.0):
        self.sizes, self.dtype, self.device, self.capture = sizes, dtype, device, capture
        self.graphs, self.cores, self.pools = {}, [], []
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

    def replay(self, x, slots, run):
        """`run(x)` reads `slots`, which the first call of each size makes static, as engines do."""
        if len(slots) not in self.graphs:
            static_x, wanted = x.new_zeros(len(slots), x.shape[1]), slots.clone()
            slots.zero_()  # a capture's rows all have the null slot
            self.graphs[len(slots)] = static_x, slots, self.capture(lambda: run(static_x))
            slots = wanted
        static_x, static_slots, replay = self.graphs[len(slots)]
        static_x.copy_(pad_rows(x, len(slots)))
        static_slots.copy_(slots)
        y = replay()
        assert not y[:, len(x) :].any(), "a padding row is not zero"
        return y[:, : len(x)]


class VllmReplica(Replica):
    def new_pools(self, state_dtype):
        """Both states lie in one padded page: the conv's as `[W - 1, C]`, then `[HV, V, K]`."""
        _, HV, K, V = self.sizes
        states = [((WIDTH - 1, self.sizes.channels), self.dtype), ((HV, V, K), state_dtype)]
        widths = [math.prod(shape) * dtype.itemsize for shape, dtype in states]
        pages = torch.zeros(SLOTS, sum(widths) + 256, dtype=torch.int8, device=self.device)
        parts = pages[:, : sum(widths)].split(widths, 1)
        return [
            part.view(dtype).unflatten(1, shape).mT
            for part, (shape, dtype) in zip(parts, states, strict=True)
        ]

    def step(self, pieces, x):
        metadata = vllm_metadata(pieces, self.device)
        if metadata.num_prefills:  # a piecewise graph pads the tokens, but not the metadata
            return self.forward(metadata, pad_rows(x, len(x) + 3))[:, : len(x)]
        slots = metadata.non_spec_state_indices_tensor
        return self.replay(x, slots, lambda x: self.forward(metadata, x))

    def forward(self, metadata, x):
        out = x.new_full((LAYERS, len(x), self.sizes.HV, self.sizes.V), torch.nan)
        for n, core in enumerate(self.cores):
            vllm_step.run_step(core, f"layers.{n}", metadata, *self.inputs(x), out[n])
        return out


class SglangReplica(Replica):
    def new_pools(self, state_dtype):
        _, HV, K, V = self.sizes
        conv = torch.zeros(SLOTS, self.sizes.channels, WIDTH - 1, dtype=self.dtype)
        states = torch.zeros(SLOTS, HV, V, K, dtype=state_dtype)
        return [conv.to(self.device), states.to(self.device).mT]

    def step(self, pieces, x):
        metadata, batch = sglang_metadata(pieces, self.device)
        if batch is None:
            slots = metadata.mamba_cache_indices
            return self.replay(x, slots, lambda x: self.forward(metadata, x))
        return self.forward(metadata, x, batch)

    def forward(self, metadata, x, batch=None):
        outputs = []
        for n, core in enumerate(self.cores):
            qkv, _, a, b = sglang_step.split_projections(core, *self.projections(x))
            if batch is None:
                outputs.append(sglang_step.run_decode(core, n, metadata, qkv, a, b))
            else:
                outputs.append(sglang_step.run_extend(core, n, metadata, batch, qkv, a, b))
        return torch.cat(outputs)
