"""The initial state's gradient, where a sequence's first token forgets nearly all of every channel.

All its terms have that token's decay as a factor, and the records' fp16 decays lose one so small.
This sums the first chunk's terms again in fp32, with D the decay from the start to each token:

    sum(D (scale q do^T - k dv^T)) + D_last dS
"""

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences, first_chunk_index, sequence_span
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.gates_triton import activate_gates, gate_parameters
from gdn_ops.delta_rule.chunked.scan_triton import Scanned
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

STEEP_GATE = tl.constexpr(-6.0)  # fp16's normal numbers end at exp(-9.7)
_STRIDES = [f"{x}_{stride}" for x in ("q", "k", "g", "do") for stride in ("stride", "head_stride")]


@triton.jit
def _load_row(row: tl.tensor, L2NORM: tl.constexpr) -> tl.tensor:
    x = tl.load(row).to(tl.float32)
    if L2NORM:
        x *= tl.rsqrt(tl.sum(x * x) + 1e-6)
    return x


@triton.jit(
    do_not_specialize=[*_STRIDES, "length", "slots"],
    do_not_specialize_on_alignment=["A_log", "dt_bias", "cu_seqlens"],
)
def first_state_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    d_output: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    d_v: tl.tensor,
    d_states: tl.tensor,
    d_initial: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    g_stride: tl.tensor,
    g_head_stride: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    L2NORM: tl.constexpr,
    SKIPS_ZEROS: tl.constexpr,
) -> None:
    program, index = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    sequence, head = program // HV, program % HV
    start, seqlen = sequence_span(cu_seqlens, sequence, length)
    parameters = gate_parameters(A_log, dt_bias, head, index, DIM)
    q += head // (HV // H) * q_head_stride + index
    k += head // (HV // H) * k_head_stride + index
    g += head * g_head_stride + index
    d_output += head * do_head_stride + index
    raw = tl.load(g + start * g_stride, seqlen > 0, 0.0)
    gates = activate_gates(raw, parameters, lower_bound, seqlen > 0, A_log is not None)
    if tl.max(gates) < STEEP_GATE:
        logs, total = tl.zeros([DIM], tl.float32), tl.zeros([DIM, DIM], tl.float32)
        for t in range(start, start + tl.minimum(seqlen, CHUNK)):
            raw = tl.load(g + t * g_stride)
            logs += activate_gates(raw, parameters, lower_bound, seqlen > 0, A_log is not None)
            decays = tl.exp(logs)
            queries = _load_row(q + t * q_stride, L2NORM) * decays * tl.cast(scale, tl.float32)
            keys = _load_row(k + t * k_stride, L2NORM) * decays
            total += queries[:, None] * _load_row(d_output + t * do_stride, False)[None, :]
            total -= keys[:, None] * _load_row(d_v + (t * HV + head) * DIM + index, False)[None, :]

        slot, is_stored = first_chunk_index(cu_seqlens, sequence, start, length, CHUNK), seqlen > 0
        if SKIPS_ZEROS:
            slot, is_stored = start // CHUNK + 1, seqlen > CHUNK
        after = d_states + ((head * slots + slot) * DIM + index[None, :]) * DIM + index[:, None]
        total += tl.exp(logs)[:, None] * tl.load(after, is_stored, 0.0).to(tl.float32)
        tl.store(d_initial + (program * DIM + index[:, None]) * DIM + index[None, :], total)


def launch_first_state(
    call: DeltaRule,
    sequences: Sequences,
    cotangents: tuple[Tensor, Tensor | None],
    scanned: Scanned,
    d_initial: Tensor,
    launch: Launch,
) -> None:
    """It overwrites only the matrices of `d_initial` that follow such a token."""
    (d_output, d_final), heads = cotangents, call.v.shape[1]
    rows = (call.q, call.k, call.g, d_output)
    launch.triton(
        first_state_kernel,
        (sequences.number * heads,),
        *(*rows, call.A_log, call.dt_bias, scanned.d_value, scanned.d_states, d_initial),
        *(sequences.cu_seqlens, sequences.length, scanned.d_states.shape[1]),
        *(stride for x in rows for stride in x.stride()[:2]),
        *(call.query_scale, call.lower_bound),
        H=call.k.shape[1],
        HV=heads,
        DIM=DIM,
        CHUNK=CHUNK,
        L2NORM=call.l2norm_qk,
        SKIPS_ZEROS=sequences.skips_zeros(d_final),
        num_warps=8,
    )
