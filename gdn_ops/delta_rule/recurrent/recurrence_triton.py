"""The gated delta rule token by token in Triton, over a pool or from a state to a new one.

The columns of a state never mix, so a program keeps a block of them in registers, reads it once
and writes it once however many tokens its sequence has.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._device.triton.gates import log1p_exp
from gdn_ops._device.triton.sequences import assert_cu_seqlens, clamp_cu_seqlen
from gdn_ops._pools.assertions_triton import assert_slots
from gdn_ops._pools.layout import state_layout
from gdn_ops._pools.rounding_triton import dither
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY, pool_arguments
from gdn_ops.delta_rule.recurrent.steps import Options, Steps


@triton.jit
def gate_decay(
    g: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    lower_bound: tl.tensor = None,
) -> tl.tensor:
    """Of a head's gate, or of its channels' gates."""
    if dt_bias is not None:
        g += dt_bias
    if lower_bound is not None:
        g = tl.cast(lower_bound, tl.float32) * tl.sigmoid(tl.exp(A_log) * g)
    elif A_log is not None:
        sharpness = tl.cast(softplus_beta, tl.float32)
        linear = sharpness * g > tl.cast(softplus_threshold, tl.float32)
        g = -tl.exp(A_log) * tl.where(linear, g, log1p_exp(sharpness * g) / sharpness)
    return tl.exp(g)


@triton.jit
def load_gate(
    gate: tl.tensor, channel: tl.tensor, K: tl.constexpr, CHANNEL_GATES: tl.constexpr
) -> tl.tensor:
    """A head's entry of g or dt_bias, or its K entries, in fp32."""
    return (tl.load(gate + channel, channel < K, 0.0) if CHANNEL_GATES else tl.load(gate)).to(
        tl.float32
    )


@triton.jit
def recurrent_step(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    L2NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The next state and the unscaled output. `decay` is a scalar, or has an entry for each row.

    The output is formed from the old state, so that no reduction waits for another.
    """
    if len(decay.shape) == 1:
        state, decay = state * decay[:, None], 1.0
    k_state = tl.sum(state * k[:, None], 0)
    q_state = tl.sum(state * q[:, None], 0)
    q_factor, k_factor = 1.0, 1.0
    if L2NORM:
        q_factor, k_factor = tl.rsqrt(tl.sum(q * q) + 1e-6), tl.rsqrt(tl.sum(k * k) + 1e-6)
    correction = (beta * k_factor) * (v - (decay * k_factor) * k_state)
    o = q_factor * (decay * q_state + tl.sum(q * k) * correction)
    return decay * state + k[:, None] * correction[None, :], o


@triton.jit
def zero_unowned_rows(
    o: tl.tensor,
    in_value: tl.tensor,
    sequence: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    owned: tl.tensor,
    ROW: tl.constexpr,
) -> None:
    """The sequences take turns at the rows before the first of them and after the last."""
    for turn in range(sequence, length - owned, sequences):
        tl.store(o + tl.where(turn < first, turn, turn + owned) * ROW, 0.0, in_value)


INPUT_STRIDES = [
    f"{tensor}_{dim}_stride"
    for tensor in ("q", "k", "v", "g", "beta")
    for dim in ("batch", "token", "head")
]


@triton.jit(
    debug=True,
    do_not_specialize=["sequences", "length", "slots", *INPUT_STRIDES, *STATE_GEOMETRY],
    do_not_specialize_on_alignment=["g", "beta", "A_log", "dt_bias", "indices", "cu_seqlens"],
)
def _recurrence_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,  # a pool if there are indices, else the initial states or None
    indices: tl.tensor,
    cu_seqlens: tl.tensor,
    o: tl.tensor,
    final_states: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    state_offset: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    q_batch_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    g_batch_stride: tl.tensor,
    g_token_stride: tl.tensor,
    g_head_stride: tl.tensor,
    beta_batch_stride: tl.tensor,
    beta_token_stride: tl.tensor,
    beta_head_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    lower_bound: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    L2NORM: tl.constexpr,
    SIGMOID_BETA: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    armed: tl.tensor,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    if indices is not None or cu_seqlens is not None:
        if program < sequences:  # these only assert, beside the others' work
            if cu_seqlens is not None and is_armed(armed):
                assert_cu_seqlens(cu_seqlens, sequences, length, program, sequences)
            if indices is not None and is_armed(armed):
                assert_slots(indices, 1, cu_seqlens, sequences, slots)
            return
        program -= tl.cast(sequences, tl.int32)
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head = (program // BLOCKS % HV).to(tl.int64)
    key_head = (program // BLOCKS % HV // (HV // H)).to(tl.int64)
    rows = tl.arange(0, BLOCK_K)
    columns = program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key, in_value = rows < K, (columns < V) | (V % BLOCK_V == 0)
    in_state = in_key[:, None] & in_value[None, :]

    # These loads stay in the kernel's body: torch takes a tensor for written if it is passed to a
    # device function whose result reaches the address of a store.
    slot = sequence if indices is None else tl.load(indices + sequence).to(tl.int64)
    if ONE_TOKEN:
        start, seqlen = sequence, 1
    elif cu_seqlens is None:
        start, seqlen = sequence * length, length
    else:
        start = clamp_cu_seqlen(tl.load(cu_seqlens + sequence).to(tl.int64), 0, length)
        end = clamp_cu_seqlen(tl.load(cu_seqlens + sequence + 1).to(tl.int64), start, length)
        seqlen = (end - start).to(tl.int32)
        first = clamp_cu_seqlen(tl.load(cu_seqlens).to(tl.int64), 0, length)
        last = clamp_cu_seqlen(tl.load(cu_seqlens + sequences).to(tl.int64), first, length)
        owned = last - first
    live = (slot >= 0) & (slot < slots)
    if indices is not None:
        live &= seqlen > 0  # an empty sequence may name a slot that another one is writing

    if states is None:
        state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    else:
        if K_CONTIGUOUS:
            tile = rows[:, None] + columns[None, :] * K
        elif STATE_UNIT > 1:
            tile = rows[:, None] * V + columns[None, :]
        else:
            tile = rows.to(tl.int64)[:, None] * key_stride
            tile += columns.to(tl.int64)[None, :] * value_stride
        states += (slot * slot_stride + head * head_stride + state_offset) * STATE_UNIT
        state = tl.load(states + tile, in_state & live, 0.0).to(tl.float32)

    origin = sequence if cu_seqlens is None else start
    q += (origin * q_batch_stride + key_head * q_head_stride) * STRIDE_UNIT
    k += (origin * k_batch_stride + key_head * k_head_stride) * STRIDE_UNIT
    v += (origin * v_batch_stride + head * v_head_stride) * STRIDE_UNIT
    g += origin * g_batch_stride + head * g_head_stride
    beta += origin * beta_batch_stride + head * beta_head_stride
    o += head * V + columns
    if A_log is not None:
        A_log = tl.load(A_log + head).to(tl.float32)
    if dt_bias is not None:
        dt_bias = load_gate(dt_bias + head * (K if CHANNEL_GATES else 1), rows, K, CHANNEL_GATES)

    for token in range(seqlen):
        t = tl.cast(token, tl.int64)
        q_t = tl.load(q + t * q_token_stride * STRIDE_UNIT + rows, in_key, 0.0).to(tl.float32)
        k_t = tl.load(k + t * k_token_stride * STRIDE_UNIT + rows, in_key, 0.0).to(tl.float32)
        v_t = tl.load(v + t * v_token_stride * STRIDE_UNIT + columns, in_value, 0.0).to(tl.float32)
        g_t = load_gate(g + t * g_token_stride, rows, K, CHANNEL_GATES)
        beta_t = tl.load(beta + t * beta_token_stride).to(tl.float32)
        if SIGMOID_BETA:
            beta_t = tl.sigmoid(beta_t)
        beta_t *= tl.cast(beta_scale, tl.float32)
        decay = gate_decay(g_t, A_log, dt_bias, softplus_beta, softplus_threshold, lower_bound)
        state, o_t = recurrent_step(state, q_t, k_t, v_t, decay, beta_t, L2NORM)
        o_t = tl.where(live, o_t * tl.cast(scale, tl.float32), 0.0)
        tl.store(o + (start + t) * (HV * V), o_t, in_value)

    if indices is not None:
        tl.store(states + tile, dither(state, states.dtype.element_ty), in_state & live)
    if final_states is not None:
        final_states += (sequence * HV + head) * (K * V)
        tl.store(final_states + rows[:, None] * V + columns[None, :], state, in_state)
    if cu_seqlens is not None:
        zero_unowned_rows(o, in_value, sequence, sequences, length, first, owned, HV * V)


class Tiling(NamedTuple):
    columns: int
    warps: int


def choose_tiling(layout: str, element_size: int, block_k: int, pooled: bool) -> Tiling:
    """One tiling serves every batch, so that a traced graph does."""
    if layout == "K":
        return Tiling(8 if element_size >= 4 else 16, max(1, block_k // 128))
    # Wide rows suit memory. Without a pool sequences tend to be longer and fewer, and need blocks.
    columns = 64 if pooled and layout == "V" and element_size == 4 else 32
    return Tiling(columns, max(1, block_k * columns // 2048))


def input_strides(steps: Steps) -> list[int]:
    """The values of INPUT_STRIDES."""
    units = (STRIDE_UNIT.value,) * 3 + (1, 1)
    return [
        step // unit
        for tensor, unit in zip(steps.per_token, units, strict=True)
        for step in steps.sequence_strides(tensor)
    ]


def launch_recurrence(
    steps: Steps,
    options: Options,
    states: PoolView | None,
    indices: Tensor | None,
    output: Tensor,
    final_states: Tensor | None,
    launch: Launch,
) -> None:
    """With `indices` it updates `states`; without, it only reads them.

    The inputs must be readable in place and hold a sequence.
    """
    sequences, length = steps.sequences, steps.v.shape[1]
    H, K, HV, V = (int(size) for size in (*steps.k.shape[2:], *steps.v.shape[2:]))

    layout, element_size, slots = "V", 4, sequences
    geometry, addressing = [0] * len(STATE_GEOMETRY), {"K_CONTIGUOUS": 0, "STATE_UNIT": 1}
    if states is not None:
        layout, element_size = state_layout(states), states.base.element_size()
        slots, (geometry, addressing) = states.shape[0], pool_arguments(states)

    block_k = next_power_of_2(K)
    tiling = choose_tiling(layout, element_size, block_k, pooled=indices is not None)
    block_v = min(tiling.columns, next_power_of_2(V))
    one_token = indices is not None and steps.cu_seqlens is None and bool(length == 1)
    if one_token and (layout, element_size, block_k) == ("V", 2, 128):
        tiling = tiling._replace(warps=1)  # its sums, the rounding's too, then need no barrier
    asserts = indices is not None or steps.cu_seqlens is not None
    grid = (sequences * (HV * cdiv(V, block_v) + int(asserts)),)
    scalars = (options.scale, options.beta_scale, options.softplus_beta, options.softplus_threshold)
    numbers = (
        sequences,
        length,
        slots,
        *geometry,
        *input_strides(steps),
        *scalars,
        options.lower_bound,
    )
    constants = {
        "H": H,
        "HV": HV,
        "K": K,
        "V": V,
        "BLOCK_K": block_k,
        "BLOCK_V": block_v,
        **addressing,
        "ONE_TOKEN": one_token,
        "L2NORM": options.l2norm_qk,
        "SIGMOID_BETA": options.sigmoid_beta,
        "CHANNEL_GATES": steps.has_channel_gates,
    }
    buffer = None if states is None else states.base
    inputs = (*steps.per_token, steps.A_log, steps.dt_bias, buffer, indices, steps.cu_seqlens)
    arguments = (*inputs, output, final_states, *numbers)
    launch.triton(_recurrence_kernel, grid, *arguments, **constants, num_warps=tiling.warps)
