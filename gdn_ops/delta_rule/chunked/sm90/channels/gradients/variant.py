"""What the kernel is compiled for and what it is called with."""

import dataclasses
from typing import Any, NamedTuple

import torch

from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

GROUP_SUMS = 2 * CHUNK * DIM  # of dq and dk, for each block


@dataclasses.dataclass(frozen=True)
class Variant:
    g: torch.dtype
    beta: torch.dtype
    A_log: torch.dtype | None
    dt_bias: torch.dtype | None
    is_bounded: bool
    l2norm_qk: bool
    sigmoid_beta: bool
    is_grouped: bool  # whether a key head has several value heads


class Addresses(NamedTuple):
    """In bytes, and 0 for a tensor that is absent. All but the first five are dense."""

    q: Any
    k: Any
    g: Any
    d_output: Any
    beta: Any
    A_log: Any
    dt_bias: Any
    residuals: Any  # these four are `Scanned`
    d_value: Any
    states: Any
    d_states: Any
    inverses: Any  # see `launch_gradients`
    table: Any  # see `table_triton`
    group_sums: Any  # fp32 [blocks, GROUP_SUMS]
    d_parameters: Any  # fp32 [chunks, HV, 2, K]: the terms of A_log's and of dt_bias's gradient
    d_q: Any
    d_k: Any
    d_g: Any
    d_beta: Any


class Sizes(NamedTuple):
    blocks: Any
    chunk_step: Any  # the blocks divided by the key heads
    head_step: Any  # and the remainder
    max_chunks: Any
    slots: Any  # of the states, as in `Sequences.state_slots`
    d_slots: Any
    key_heads: Any
    value_heads: Any
    group: Any


class Strides(NamedTuple):
    """In elements, by token and head."""

    q: Any
    k: Any
    g: Any
    d_output: Any
    beta: Any


class Call(NamedTuple):
    at: Addresses
    sizes: Sizes
    strides: Strides
    scale: Any
    beta_scale: Any
    lower_bound: Any
