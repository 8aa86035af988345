"""Verifying 4 drafts at 16/32 heads of 128 as SGLang does, with each one's state put in scratch."""

import functools

import torch
from torch import Tensor

import gdn_ops
from benchmarks.decode import BATCHES, HV, D, draw_inputs
from benchmarks.row import OURS, Row
from benchmarks.timer import Call
from gdn_ops._runtime.backend import Backend

DRAFTS = 4


def _scratch(pool: Tensor) -> Tensor:
    return pool.new_empty(len(pool), DRAFTS, HV, D, D)


def ours(backend: Backend, batch: int) -> Call:
    *inputs, pool, sources = draw_inputs(batch, torch.float32, DRAFTS)
    slots = torch.arange(batch * DRAFTS, device="cuda").int().view(batch, DRAFTS)
    pool, scratch = pool.mT, _scratch(pool).flatten(0, 1).mT
    arguments = (*inputs, pool, sources, slots)
    verify = gdn_ops.gated_delta_rule_verify
    return functools.partial(verify, *arguments, token_pool=scratch, backend=backend)


def flashinfer(batch: int) -> Call:
    from flashinfer.gdn_decode import gated_delta_rule_mtp

    q, k, v, a, b, A_log, dt_bias, pool, sources = draw_inputs(batch, torch.float32, DRAFTS)
    buffers = {"output": torch.empty_like(v), "intermediate_states_buffer": _scratch(pool)}
    return lambda: gated_delta_rule_mtp(
        q, k, v, pool, sources, A_log, a, dt_bias, b, **buffers, disable_state_update=True
    )


ROWS = [
    Row(
        "drafts",
        f"batch {batch}",
        (1 + DRAFTS) * batch * HV * D * D * 4,
        {
            OURS: functools.partial(ours, "auto", batch),
            f"{OURS} Triton": functools.partial(ours, "triton", batch),
            "FlashInfer": functools.partial(flashinfer, batch),
        },
    )
    for batch in BATCHES
]
