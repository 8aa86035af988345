"""The gated norm, in place, of the sequences that the Hopper scan leaves without it.

Those are the ones that ran in halves, where no block had a whole row, and the stepped ones. Only
the device knows which they are, so a grid that fits the card goes through the planner's tables.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from gdn_ops._pools.table_triton import MOST_STEPPED_TOKENS, STEP_FIELDS
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, pdl_options, unit_stride
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.chunked.sm90.forward.launch import OutputNorm
from gdn_ops.norm.tiles_triton import activate, load_tile, load_weight

ROWS = 16  # of a tile; a row is one head of one token
PROGRAMS_PER_SM = 8


@triton.jit
def _norm_tile(
    operands: tl.tuple,
    start: tl.tensor,
    tokens: tl.tensor,
    tile: tl.tensor,
    HV: tl.constexpr,
    V: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    output, gate, weight, gate_stride, eps = operands
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.broadcast_to(tl.arange(0, V)[None, :], (ROWS, V))
    token = (start + row // HV).to(tl.int64)
    within, mask = row % HV * V + column, row < tokens * HV
    o = load_tile(output, HV * V, token, within, mask)
    z = load_tile(gate, gate_stride, token * STRIDE_UNIT, within, mask)
    w = load_weight(weight, column, V, False)
    rstd = tl.rsqrt(tl.sum(o * o, axis=1, keep_dims=True) * (1.0 / V) + tl.cast(eps, tl.float32))
    tl.store(output + token * (HV * V) + within, o * rstd * w * activate(z, SILU)[0], mask)


@triton.jit(do_not_specialize=["sequences", "gate_stride"])
def norm_leftovers_kernel(
    output: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    halved: tl.tensor,
    steps: tl.tensor,
    sequences: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    HV: tl.constexpr,
    V: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    STEPPED_TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    operands = (output, gate, weight, gate_stride, eps)
    # The planner had ended before the scan let this kernel start.
    count, start, tokens = tl.load(halved), tl.load(halved + 2), tl.load(halved + 3)
    if PDL:
        gdc_wait()
    for n in range(count):
        for tile in range(program, tl.cdiv(tokens * HV, ROWS), programs):
            _norm_tile(operands, start, tokens, tile, HV, V, SILU, ROWS)
        start, tokens = tl.load(halved + 2 * n + 4), tl.load(halved + 2 * n + 5)
    if steps is not None:
        for work in range(program, sequences * STEPPED_TILES, programs):
            record, part = steps + work % sequences * STEP_FIELDS, work // sequences
            first, length = tl.load(record), tl.load(record + 1)
            if part * ROWS < length * HV:
                _norm_tile(operands, first, length, part, HV, V, SILU, ROWS)


def launch_norm_leftovers(
    output: Tensor, norm: OutputNorm, steps: Tensor | None, gpu: Gpu, launch: Launch
) -> None:
    batch, length, heads, width = output.shape
    programs = min(cdiv(batch * length * heads, ROWS), PROGRAMS_PER_SM * gpu.sm_count)
    launch.triton(
        norm_leftovers_kernel,
        (programs,),
        *(output, norm.gate, norm.weight, norm.halved, steps),
        *(0 if steps is None else len(steps), unit_stride(norm.gate, 0), float(norm.eps)),
        HV=heads,
        V=width,
        SILU=norm.silu,
        ROWS=ROWS,
        STEPPED_TILES=cdiv(MOST_STEPPED_TOKENS * heads, ROWS),
        **pdl_options(output),
        num_warps=4,
    )
