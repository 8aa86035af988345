"""One decode step at 16/32 heads of 128, with the gates and the l2norm inside the kernel."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import gdn_ops
from benchmarks.row import OURS, Row
from benchmarks.timer import Call
from gdn_ops._runtime.backend import Backend

H, HV, D = 16, 32, 128
BATCHES = (1, 8, 32, 128, 256)


def _draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def draw_inputs(batch: int, pool_dtype: torch.dtype, tokens: int = 1) -> tuple[Tensor, ...]:
    """q, k, v, a, b, A_log, dt_bias, a dense pool and its shuffled indices."""
    q, k, v = (_draw(batch, tokens, heads, D) for heads in (H, H, HV))
    a, b = _draw(batch, tokens, HV), _draw(batch, tokens, HV)
    A_log, dt_bias = _draw(HV, dtype=torch.float32), _draw(HV)
    pool = _draw(batch, HV, D, D, dtype=pool_dtype)
    return q, k, v, a, b, A_log, dt_bias, pool, torch.randperm(batch, device="cuda").int()


def ours(
    backend: Backend, batch: int, contiguous: str, pool_dtype: torch.dtype, by_channel: bool = False
) -> Call:
    q, k, v, a, b, A_log, dt_bias, pool, indices = draw_inputs(batch, pool_dtype)
    if by_channel:
        a, dt_bias = _draw(batch, 1, HV, D), _draw(HV * D)
    pool = pool.mT if contiguous == "K" else pool
    return lambda: gdn_ops.gated_delta_rule_update(
        q, k, v, a, b, A_log, dt_bias, pool, indices, backend=backend
    )


def fla(batch: int, contiguous: str, pool_dtype: torch.dtype) -> Call:
    """It has no pool: it reads one dense state and writes another."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    q, k, v, a, b, A_log, dt_bias, state, _ = draw_inputs(batch, pool_dtype)
    return lambda: fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g=a,
        beta=b,
        A_log=A_log,
        dt_bias=dt_bias,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=contiguous == "K",
    )


def flashinfer(batch: int, contiguous: str, pool_dtype: torch.dtype) -> Call:
    """Its V-contiguous kernel has no pool. Both write into an output that the caller made."""
    from flashinfer.gdn_decode import gated_delta_rule_decode, gated_delta_rule_decode_pretranspose

    q, k, v, a, b, A_log, dt_bias, pool, indices = draw_inputs(batch, pool_dtype)
    o = torch.empty_like(v)
    if contiguous == "V":
        return lambda: gated_delta_rule_decode(q, k, v, pool, A_log, a, dt_bias, b, output=o)
    return lambda: gated_delta_rule_decode_pretranspose(
        q,
        k,
        v,
        None,
        A_log,
        a,
        dt_bias,
        b,
        output=o,
        initial_state=pool,
        initial_state_indices=indices,
    )


def sglang(batch: int, contiguous: str, pool_dtype: torch.dtype) -> Call:
    from sglang.kernels.ops.attention import cutedsl_gdn

    q, k, v, a, b, A_log, dt_bias, pool, indices = draw_inputs(batch, pool_dtype)
    update = cutedsl_gdn.cutedsl_fused_sigmoid_gating_delta_rule_update
    return lambda: update(A_log, dt_bias, q, k, v, a, b, pool, indices)


def _row(batch: int, contiguous: str, pool_dtype: torch.dtype) -> Row:
    contenders: dict[str, Callable[..., Call]] = {
        OURS: functools.partial(ours, "auto"),
        f"{OURS} Triton": functools.partial(ours, "triton"),
        f"{OURS} per-channel": functools.partial(ours, "auto", by_channel=True),
    }
    if pool_dtype == torch.bfloat16:  # the only peer with a 16-bit state, which is K-contiguous
        contenders["FlashInfer"] = lambda batch, _, dtype: flashinfer(batch, "K", dtype)
    else:
        contenders |= {"fla": fla, "FlashInfer": flashinfer}
        if contiguous == "K":
            contenders["SGLang"] = sglang
    precision = "bf16" if pool_dtype == torch.bfloat16 else "fp32"
    return Row(
        "decode",
        f"{precision} {contiguous}-contiguous, batch {batch}",
        2 * batch * HV * D * D * pool_dtype.itemsize,
        {
            name: functools.partial(make, batch, contiguous, pool_dtype)
            for name, make in contenders.items()
        },
    )


ROWS = [
    _row(batch, contiguous, pool_dtype)
    for pool_dtype in (torch.float32, torch.bfloat16)
    for contiguous in ("K", "V")
    for batch in BATCHES
]
