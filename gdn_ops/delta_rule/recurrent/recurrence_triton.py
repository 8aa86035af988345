"""The gated delta rule token by token in Triton, over a pool or from a state to a new one.

The columns of a state never mix, so a program keeps a block of them in registers, reads it once
and writes it once however many tokens its sequence has.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.gates import log1p_exp
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.delta_rule.recurrent.steps import VECTOR_BYTES, Options, Relaunch, Steps, state_layout


@triton.jit
def _decay(
    g: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
) -> tl.tensor:
    if dt_bias is not None:
        g += dt_bias
    if A_log is not None:
        sharpness = tl.cast(softplus_beta, tl.float32)
        linear = sharpness * g > tl.cast(softplus_threshold, tl.float32)
        g = -tl.exp(A_log) * tl.where(linear, g, log1p_exp(sharpness * g) / sharpness)
    return tl.exp(g)


@triton.jit
def _step(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    L2NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The next state and the unscaled output.

    The output is formed from the old state, so that no reduction waits for another.
    """
    recalled = tl.sum(state * k[:, None], 0)
    answered = tl.sum(state * q[:, None], 0)
    q_factor, k_factor = 1.0, 1.0
    if L2NORM:
        q_factor, k_factor = tl.rsqrt(tl.sum(q * q) + 1e-6), tl.rsqrt(tl.sum(k * k) + 1e-6)
    correction = (beta * k_factor) * (v - (decay * k_factor) * recalled)
    o = q_factor * (decay * answered + tl.sum(q * k) * correction)
    return decay * state + k[:, None] * correction[None, :], o


@triton.jit
def _clamp_edge(edge: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Wrong cu_seqlens may give wrong numbers, but never a stray access."""
    return tl.minimum(tl.maximum(edge.to(tl.int64), low), high)


_INPUT_STRIDES = [
    f"{tensor}_by_{dim}"
    for tensor in ("q", "k", "v", "g", "beta")
    for dim in ("sequence", "token", "head")
]
_STATE_GEOMETRY = ["state_offset", "state_by_slot", "state_by_head", "state_by_k", "state_by_v"]


@triton.jit(
    do_not_specialize=["sequences", "length", "slots", *_INPUT_STRIDES, *_STATE_GEOMETRY],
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
    state_by_slot: tl.tensor,
    state_by_head: tl.tensor,
    state_by_k: tl.tensor,
    state_by_v: tl.tensor,
    q_by_sequence: tl.tensor,
    q_by_token: tl.tensor,
    q_by_head: tl.tensor,
    k_by_sequence: tl.tensor,
    k_by_token: tl.tensor,
    k_by_head: tl.tensor,
    v_by_sequence: tl.tensor,
    v_by_token: tl.tensor,
    v_by_head: tl.tensor,
    g_by_sequence: tl.tensor,
    g_by_token: tl.tensor,
    g_by_head: tl.tensor,
    beta_by_sequence: tl.tensor,
    beta_by_token: tl.tensor,
    beta_by_head: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    V_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    L2NORM: tl.constexpr,
    SIGMOID_BETA: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head = (program // BLOCKS % HV).to(tl.int64)
    key_head = (program // BLOCKS % HV // (HV // H)).to(tl.int64)
    rows = tl.arange(0, BLOCK_K)
    columns = program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    row_mask, column_mask = rows < K, (columns < V) | (V % BLOCK_V == 0)
    tile_mask = row_mask[:, None] & column_mask[None, :]

    # These loads stay in the kernel's body: torch takes a tensor for written if it is passed to a
    # device function whose result reaches the address of a store.
    slot = sequence if indices is None else tl.load(indices + sequence).to(tl.int64)
    if ONE_TOKEN:
        start, size = sequence, 1
    elif cu_seqlens is None:
        start, size = sequence * length, length
    else:
        start = _clamp_edge(tl.load(cu_seqlens + sequence), 0, length)
        end = _clamp_edge(tl.load(cu_seqlens + sequence + 1), start, length)
        size = (end - start).to(tl.int32)
        first = _clamp_edge(tl.load(cu_seqlens), 0, length)
        owned = _clamp_edge(tl.load(cu_seqlens + sequences), first, length) - first
    live = (slot >= 0) & (slot < slots)
    if indices is not None:
        live &= size > 0  # an empty sequence may name a slot that another one is writing

    if states is None:
        state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    else:
        if K_CONTIGUOUS:
            tile = rows[:, None] + columns[None, :] * K
        elif V_CONTIGUOUS:
            tile = rows[:, None] * V + columns[None, :]
        else:
            tile = rows.to(tl.int64)[:, None] * state_by_k
            tile += columns.to(tl.int64)[None, :] * state_by_v
        states += (slot * state_by_slot + head * state_by_head + state_offset) * STATE_UNIT
        state = tl.load(states + tile, tile_mask & live, 0.0).to(tl.float32)

    origin = sequence if cu_seqlens is None else start
    q += (origin * q_by_sequence + key_head * q_by_head) * STRIDE_UNIT
    k += (origin * k_by_sequence + key_head * k_by_head) * STRIDE_UNIT
    v += (origin * v_by_sequence + head * v_by_head) * STRIDE_UNIT
    g += origin * g_by_sequence + head * g_by_head
    beta += origin * beta_by_sequence + head * beta_by_head
    o += head * V + columns
    if A_log is not None:
        A_log = tl.load(A_log + head).to(tl.float32)
    if dt_bias is not None:
        dt_bias = tl.load(dt_bias + head).to(tl.float32)

    for token in range(size):
        t = tl.cast(token, tl.int64)
        q_t = tl.load(q + t * q_by_token * STRIDE_UNIT + rows, row_mask, 0.0).to(tl.float32)
        k_t = tl.load(k + t * k_by_token * STRIDE_UNIT + rows, row_mask, 0.0).to(tl.float32)
        v_t = tl.load(v + t * v_by_token * STRIDE_UNIT + columns, column_mask, 0.0).to(tl.float32)
        g_t = tl.load(g + t * g_by_token).to(tl.float32)
        beta_t = tl.load(beta + t * beta_by_token).to(tl.float32)
        if SIGMOID_BETA:
            beta_t = tl.sigmoid(beta_t)
        beta_t *= tl.cast(beta_scale, tl.float32)
        decay = _decay(g_t, A_log, dt_bias, softplus_beta, softplus_threshold)
        state, o_t = _step(state, q_t, k_t, v_t, decay, beta_t, L2NORM)
        o_t = tl.where(live, o_t * tl.cast(scale, tl.float32), 0.0)
        tl.store(o + (start + t) * (HV * V), o_t, column_mask)

    if indices is not None:
        tl.store(states + tile, state, tile_mask & live)
    if final_states is not None:
        final_states += (sequence * HV + head) * (K * V)
        tl.store(final_states + rows[:, None] * V + columns[None, :], state, tile_mask)
    if cu_seqlens is not None:
        # The sequences take turns to zero the rows before the first of them and after the last.
        for turn in range(sequence, length - owned, sequences):
            tl.store(o + tl.where(turn < first, turn, turn + owned) * (HV * V), 0.0, column_mask)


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


def launch_recurrence(
    steps: Steps,
    options: Options,
    states: PoolView | None,
    indices: Tensor | None = None,
    final_states: Tensor | None = None,
) -> tuple[Tensor, Relaunch]:
    """Return the output, and the means to repeat an eager pooled launch on other tensors.

    With `indices` it updates `states`; without, it only reads them. The inputs must be readable in
    place and hold a sequence.
    """
    sequences, length = steps.sequences, steps.v.shape[1]
    o = steps.v.new_empty(steps.v.shape)
    H, K, HV, V = (int(size) for size in (*steps.k.shape[2:], *steps.v.shape[2:]))

    layout, element_size, state_unit = "V", 4, 1
    geometry = [sequences, 0, 0, 0, 0, 0]
    if states is not None:
        layout, element_size = state_layout(states), states.base.element_size()
        state_unit = 1 if layout == "strided" else VECTOR_BYTES // element_size
        outer = [step // state_unit for step in (states.offset, *states.strides[:2])]
        geometry = [states.shape[0], *outer, *states.strides[2:]]
    unit = STRIDE_UNIT.value
    strides = [step // unit for tensor in steps[:3] for step in steps.sequence_strides(tensor)]
    strides += [step for tensor in steps[3:5] for step in steps.sequence_strides(tensor)]

    block_k = next_power_of_2(K)
    tiling = choose_tiling(layout, element_size, block_k, pooled=indices is not None)
    block_v = min(tiling.columns, next_power_of_2(V))
    one_token = indices is not None and steps.cu_seqlens is None and bool(length == 1)
    grid = (sequences * HV * cdiv(V, block_v), 1, 1)
    scalars = (options.scale, options.beta_scale, options.softplus_beta, options.softplus_threshold)
    numbers = (sequences, length, *geometry, *strides, *scalars)
    constants = {
        "H": H,
        "HV": HV,
        "K": K,
        "V": V,
        "BLOCK_K": block_k,
        "BLOCK_V": block_v,
        "K_CONTIGUOUS": layout == "K",
        "V_CONTIGUOUS": layout == "V",
        "STATE_UNIT": state_unit,
        "ONE_TOKEN": one_token,
        "L2NORM": options.l2norm_qk,
        "SIGMOID_BETA": options.sigmoid_beta,
    }
    buffer = None if states is None else states.base
    tensors = (*steps[:7], buffer, indices, steps.cu_seqlens, o, final_states)
    launch = wrap_triton(_recurrence_kernel)[grid]
    compiled = launch(*tensors, *numbers, **constants, num_warps=tiling.warps)
    rest = (None, *numbers, *constants.values())
    return o, lambda addresses, stream: compiled[grid](*addresses, *rest, stream=stream)
