"""Pooled prefill of a mixed batch, beside its prompt and its single tokens run separately."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

import gdn_ops
from benchmarks.decode import HV, D, H, draw_inputs
from benchmarks.inputs import Shape, draw_tokens, raw_gates
from benchmarks.row import OURS, Row
from benchmarks.timer import Call

CHANNELS = (2 * H + HV) * D


def _integers(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _routing(lengths: tuple[int, ...], checkpoints: int) -> dict[str, Any]:
    """The checkpoints divide the longest sequence evenly, and take the slots after the others."""
    count, prompt = len(lengths), max(lengths)
    routing = {
        "indices": torch.randperm(count, device="cuda").int(),
        "cu_seqlens": _integers([0, *itertools.accumulate(lengths)]),
    }
    if checkpoints:
        owner, step = lengths.index(prompt), prompt // checkpoints
        rows = [[owner, step * (m + 1), count + m] for m in range(checkpoints)]
        routing |= {"start_positions": _integers([0] * count), "checkpoints": _integers(rows)}
    return routing


def _rule_inputs(tokens: int, slots: int) -> tuple[Tensor, ...]:
    """q, k, v, a, b, A_log, dt_bias and a pool."""
    q, k, v, g, beta = draw_tokens(Shape(H, HV, (tokens,)))
    return q, k, v, *raw_gates(g, beta)[0], torch.randn(slots, HV, D, D, device="cuda")


def _conv_inputs(tokens: int, slots: int) -> tuple[Tensor, ...]:
    """x, a pool and the weight."""
    shapes = (1, tokens, CHANNELS), (slots, CHANNELS, 3), (CHANNELS, 4)
    return tuple(torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)


def rule_together(lengths: tuple[int, ...], checkpoints: int) -> Call:
    inputs = _rule_inputs(sum(lengths), len(lengths) + checkpoints)
    routing = _routing(lengths, checkpoints)
    return functools.partial(gdn_ops.gated_delta_rule_prefill, *inputs, **routing)


def rule_separately(prompt: int, singles: int) -> Call:
    *tokens, A_log, dt_bias, state = _rule_inputs(prompt, 1)
    steps = draw_inputs(singles, torch.float32)
    chunked = functools.partial(
        gdn_ops.chunk_gated_delta_rule,
        *tokens,
        initial_state=state,
        cu_seqlens=_integers([0, prompt]),
        A_log=A_log,
        dt_bias=dt_bias,
        output_final_state=True,
        l2norm_qk=True,
        sigmoid_beta=True,
    )
    return lambda: (chunked(), gdn_ops.gated_delta_rule_update(*steps))


def conv_together(lengths: tuple[int, ...], checkpoints: int) -> Call:
    x, pool, weight = _conv_inputs(sum(lengths), len(lengths) + checkpoints)
    routing = _routing(lengths, checkpoints)
    return functools.partial(gdn_ops.causal_conv1d_prefill, x, pool, weight=weight, **routing)


def conv_separately(prompt: int, singles: int) -> Call:
    (x, state, weight), (step, pool, _) = _conv_inputs(prompt, 1), _conv_inputs(singles, singles)
    indices = torch.randperm(singles, device="cuda").int()
    return lambda: (
        gdn_ops.causal_conv1d(x, weight, initial_state=state, output_final_state=True),
        gdn_ops.causal_conv1d_update(step, pool, indices, weight),
    )


def _rows(name: str, lengths: tuple[int, ...], checkpoints: int = 0) -> list[Row]:
    tokens, states = sum(lengths), 2 * len(lengths) + checkpoints
    rule_bytes = tokens * (2 * H + 2 * HV) * D * 2 + states * HV * D * D * 4
    conv_bytes = (2 * tokens + 3 * states) * CHANNELS * 2
    rows = []
    for op, traffic, together, separately in [
        ("delta rule", rule_bytes, rule_together, rule_separately),
        ("conv", conv_bytes, conv_together, conv_separately),
    ]:
        contenders = {
            OURS: functools.partial(together, lengths, checkpoints),
            "separately": functools.partial(separately, max(lengths), lengths.count(1)),
        }
        rows.append(Row("mixed", f"{op}, {name}", traffic, dict(contenders)))
    return rows


ROWS = [
    *_rows("4096 + 128x1", (4096, *[1] * 128)),
    *_rows("128x1 + 4096", (*[1] * 128, 4096)),
    *_rows("4096 + 128x1, 4 checkpoints", (4096, *[1] * 128), 4),
]
