"""Scales and rounds the fp32 sums of dq, which lie as suits the consumers that add to them.

They are `[B, H, 2, T, 64]`, with a half of the columns for each consumer. Within a row, piece p
of 8 columns lies at `p ^ token % 4`.
"""

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.replay import Launch

TOKENS = 32


@triton.jit(do_not_specialize=["tokens"])
def round_dq_kernel(
    sums: tl.tensor,
    d_q: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    entry = (tile // tl.cdiv(tokens, TOKENS)).to(tl.int64)
    token = tile % tl.cdiv(tokens, TOKENS) * TOKENS + tl.arange(0, TOKENS)[:, None]
    piece = tl.arange(0, 16)[None, :]
    rows = ((entry * HEADS + head) * 2 + piece // 8) * tokens + token
    pieces = rows * 8 + ((piece % 8) ^ (token % 4))
    values = tl.load(sums + pieces[:, :, None] * 8 + tl.arange(0, 8), token[:, :, None] < tokens)
    dense = ((entry * tokens + token) * HEADS + head) * 128 + tl.arange(0, 128)
    tl.store(d_q + dense, values.reshape(TOKENS, 128) * scale, token < tokens)


def round_dq(sums: Tensor, d_q: Tensor, scale: float, launch: Launch) -> None:
    batch, tokens, heads, _ = d_q.shape
    grid = (batch * cdiv(tokens, TOKENS) * heads,)
    launch.triton(round_dq_kernel, grid, sums, d_q, scale, tokens, HEADS=heads, TOKENS=TOKENS)
