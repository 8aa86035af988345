"""The delta rule's prefill from and into an fp32 pool, as a server calls it.

Ours takes raw gates and normalises q and k. FlashInfer is spared both, and the pool's indices.
"""

import functools
from typing import Any

import torch

import gdn_ops
from benchmarks.inputs import Shape, draw_inputs, other_kinds, raw_gates
from benchmarks.prefill import flashinfer, traffic_of
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

CHECKPOINT_EVERY = 1024  # tokens


def _interval(shape: Shape) -> int:
    """A shorter sequence gets one checkpoint, after its last whole chunk if it has any."""
    return max(64, min(CHECKPOINT_EVERY, min(shape.lengths) // 64 * 64))


def _integers(values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def pooled(shape: Shape, checkpoints: bool, **options: Any) -> Call:
    x, count, every = draw_inputs(shape), len(shape.lengths), _interval(shape)
    (gates, beta_scale), pool = raw_gates(x.g, x.beta), x.state
    if checkpoints:
        ends = [range(every, max(every, length) + 1, every) for length in shape.lengths]
        places = [(n, position) for n, positions in enumerate(ends) for position in positions]
        rows = [[*place, count + m] for m, place in enumerate(places)]
        options |= {"start_positions": _integers([0] * count), "checkpoints": _integers(rows)}
        pool = torch.cat([pool, pool.new_zeros(len(rows), *pool.shape[1:])])
    indices = torch.randperm(count, device="cuda").int()
    options |= {"cu_seqlens": x.cu_seqlens, "beta_scale": beta_scale}
    inputs = (x.q, x.k, x.v, *gates, pool, indices)
    return functools.partial(gdn_ops.gated_delta_rule_prefill, *inputs, **options)


def functional(shape: Shape, checkpoints: bool) -> Call:
    """The same work in the kernel, but no pool and no checkpoints."""
    x = draw_inputs(shape)
    (a, b, A_log, dt_bias), beta_scale = raw_gates(x.g, x.beta)
    return functools.partial(
        gdn_ops.chunk_gated_delta_rule,
        *(x.q, x.k, x.v, a, b),
        initial_state=x.state,
        cu_seqlens=x.cu_seqlens,
        A_log=A_log,
        dt_bias=dt_bias,
        output_final_state=True,
        l2norm_qk=True,
        sigmoid_beta=True,
        beta_scale=beta_scale,
    )


def peer(shape: Shape, checkpoints: bool) -> Call:
    x, every = draw_inputs(shape), _interval(shape)
    counts = _integers([0, *(length // every for length in shape.lengths)]).cumsum(0)
    if not checkpoints or counts[-1] == 0:
        return flashinfer(x)
    states = x.state.new_empty(int(counts[-1]), *x.state.shape[1:])
    options = {"checkpoint_cu_starts": counts, "checkpoint_every_n_tokens": every}
    return flashinfer(x, state_checkpoints=states, **options)


def _row(shape: Shape, checkpoints: bool = False) -> Row:
    contenders: dict[str, Any] = {OURS: pooled, "FlashInfer": peer}
    if not checkpoints:
        contenders[f"{OURS} functional"] = functional
        contenders[f"{OURS} invariant"] = functools.partial(pooled, batch_invariant=True)
        contenders[f"{OURS} Triton"] = functools.partial(pooled, backend="triton")
    return Row(
        "pooled",
        shape.name + ", checkpoints" * checkpoints,
        traffic_of(shape),
        {name: functools.partial(f, shape, checkpoints) for name, f in contenders.items()},
    )


LENGTHS = [(128,), (512,), (2048,), (8192,), (4096,) * 8, (200,) * 64, (32,) * 256]
SHAPES = [
    *(Shape(16, 32, lengths) for lengths in LENGTHS),
    *(Shape(*heads, (8192,)) for heads in [(16, 16), (16, 48), (4, 16), (2, 8)]),
]
ROWS = [
    *(_row(shape, checkpoints) for checkpoints in (False, True) for shape in SHAPES),
    *map(_row, other_kinds(Shape(16, 32, (8192,)))),
]
