"""Whole decode steps at 16/32 heads of 128 with an fp32 state: fused, deferred and speculative.

Ours always include the conv and the gated norm. The peers do only in the "step" rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

import gdn_ops
from benchmarks import conv, decode
from benchmarks.conv import CHANNELS, WIDTH, random
from benchmarks.decode import BATCHES, HV, D, H
from benchmarks.row import OURS, Row
from benchmarks.timer import Call
from gdn_ops._runtime.backend import Backend

RING_SIZE, DRAFTS = 8, 4


def draw_arguments(contiguous: str, batch: int, *drafts: int) -> dict[str, Any]:
    *_, A_log, dt_bias, pool, indices = decode.draw_inputs(batch, torch.float32)
    widths = {"qkv": CHANNELS, "z": HV * D, "a": HV, "b": HV}
    return {name: random(batch, *drafts, width) for name, width in widths.items()} | {
        "conv_weight": random(CHANNELS, WIDTH),
        "A_log": A_log,
        "dt_bias": dt_bias,
        "norm_weight": random(D),
        "conv_pool": random(batch, CHANNELS, WIDTH - 1),
        "pool": pool.mT if contiguous == "K" else pool,
        "indices": indices,
    }


def fused(batch: int, contiguous: str, backend: Backend = "auto") -> Call:
    arguments = draw_arguments(contiguous, batch)
    return functools.partial(gdn_ops.decode_step, **arguments, backend=backend)


def unfused(batch: int, contiguous: str) -> Call:
    qkv, z, a, b, taps, A_log, dt_bias, weight, windows, pool, indices = draw_arguments(
        contiguous, batch
    ).values()

    def step() -> object:
        mixed = gdn_ops.causal_conv1d_update(qkv, windows, indices, taps)
        q, k, v = mixed.view(batch, 1, -1, D).split([H, H, HV], 2)
        o = gdn_ops.gated_delta_rule_update(q, k, v, a, b, A_log, dt_bias, pool, indices)
        return gdn_ops.gated_rms_norm(o, z.view(o.shape), weight)

    return step


def fla_step(batch: int, contiguous: str) -> Call:
    """Its three kernels on inputs of their own, which spares it copies of the conv's slices."""
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    convolve, recur = conv.update_call("fla", batch), decode.fla(batch, contiguous, torch.float32)
    z, weight = random(batch, 1, HV, D), random(D)

    def step() -> object:
        convolve()
        return rms_norm_gated(recur()[0], z, weight, None)  # type: ignore[index]

    return step


def with_staggered_ring(arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    """Spreads the slots evenly over the ring's cycle, so that every call costs its average."""
    ring = gdn_ops.new_ring(arguments["conv_pool"], arguments["pool"], RING_SIZE)
    indices = arguments["indices"]
    lead = indices % (RING_SIZE // tokens) * tokens + tokens
    first = {n: arguments[n].view(len(indices), tokens, -1)[:, 0] for n in ("qkv", "z", "a", "b")}
    for step in range(RING_SIZE):
        behind = {"indices": indices.where(step < lead, -1), "ring": ring}
        gdn_ops.deferred_decode_step(**arguments | first | behind)
    return arguments | {"ring": ring}


def deferred(batch: int, contiguous: str) -> Call:
    arguments = with_staggered_ring(draw_arguments(contiguous, batch), 1)
    return functools.partial(gdn_ops.deferred_decode_step, **arguments)


def verify_and_accept(batch: int, contiguous: str) -> Call:
    """Every draft is accepted, which fills the ring fastest."""
    arguments = with_staggered_ring(draw_arguments(contiguous, batch, DRAFTS), DRAFTS)
    conv_pool, pool, ring = (arguments[name] for name in ("conv_pool", "pool", "ring"))
    accepted = torch.full_like(arguments["indices"], DRAFTS)

    def step() -> object:
        y = gdn_ops.verify_drafts(**arguments)
        return y, gdn_ops.accept_drafts(conv_pool, pool, ring, arguments["indices"], accepted)

    return step


def flashinfer_verify(batch: int, contiguous: str) -> Call:
    """It is K-contiguous only. It keeps no snapshots here, so it could not reject a draft."""
    from flashinfer.gdn_decode import gated_delta_rule_mtp

    *_, A_log, dt_bias, pool, indices = decode.draw_inputs(batch, torch.float32)
    q, k, v, o = (random(batch, DRAFTS, heads, D) for heads in (H, H, HV, HV))
    a, b = random(batch, DRAFTS, HV), random(batch, DRAFTS, HV)
    return lambda: gated_delta_rule_mtp(
        q, k, v, pool, indices, A_log, a, dt_bias, b, output=o, disable_state_update=False
    )


def _rows(
    suite: str, batches: tuple[int, ...], writes: float, contenders: dict[str, Callable[..., Call]]
) -> list[Row]:
    """`writes` is the share of calls that write the state."""
    return [
        Row(
            suite,
            f"{contiguous}-contiguous, batch {batch}",
            int((1 + writes) * batch * HV * D * D * 4),
            {name: functools.partial(make, batch, contiguous) for name, make in contenders.items()},
        )
        for contiguous in ("K", "V")
        for batch in batches
    ]


_RECURRENCES: dict[str, Callable[..., Call]] = {
    "fla": functools.partial(decode.fla, pool_dtype=torch.float32),
    "FlashInfer": functools.partial(decode.flashinfer, pool_dtype=torch.float32),
}
_STEPS: dict[str, Callable[..., Call]] = {
    OURS: fused,
    f"{OURS} Triton": functools.partial(fused, backend="triton"),
    f"{OURS} unfused": unfused,
    "fla": fla_step,
}
ROWS = [
    *_rows("step", BATCHES, 1, _STEPS),
    *_rows("deferred", BATCHES[1:], 1 / RING_SIZE, {OURS: deferred, **_RECURRENCES}),
    *_rows(
        "verify",
        BATCHES[1:],
        DRAFTS / RING_SIZE,
        {OURS: verify_and_accept, "FlashInfer": flashinfer_verify},
    ),
]
